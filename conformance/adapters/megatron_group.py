"""Megatron's global tensor-parallel group, from which several libraries take theirs."""

import contextlib
from collections.abc import Iterator
from unittest import mock

from conformance.core.declaration import Shard

NOTE = "bridge: Megatron's global group is set directly"


@contextlib.contextmanager
def lent(shard: Shard) -> Iterator[None]:
    """Unlike ``initialize_model_parallel``, this takes any group, and needs no new processes for the next."""
    from megatron.core import parallel_state

    with mock.patch.object(parallel_state, "_TENSOR_MODEL_PARALLEL_GROUP", shard.group):
        yield
