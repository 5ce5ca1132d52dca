"""A way to set Megatron's global tensor-parallel group, which several libraries read."""

import contextlib
from collections.abc import Iterator
from unittest import mock

from conformance.core.declaration import Shard

NOTE = "bridge: Megatron's global group is set directly"


@contextlib.contextmanager
def lent(shard: Shard) -> Iterator[None]:
    """Make ``shard.group`` Megatron's global tensor-parallel group for the duration of the block.

    Unlike ``initialize_model_parallel``, this accepts any group, and needs no new processes for the next one.
    """
    from megatron.core import parallel_state

    with mock.patch.object(parallel_state, "_TENSOR_MODEL_PARALLEL_GROUP", shard.group):
        yield
