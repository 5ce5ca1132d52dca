"""Nanotron's vocab-parallel loss."""

import importlib
import sys
from types import SimpleNamespace

from torch import Tensor

from conformance.core.declaration import Shard
from conformance.losses.decorator import adapter

MODULE = "nanotron.parallel.tensor_parallel.functional"


def _load(shard: Shard) -> None:
    sys.modules["nanotron.parallel.tied_parameters"] = SimpleNamespace(get_tied_id_to_param=None)  # type: ignore[assignment]
    importlib.import_module(MODULE)


@adapter(setup=_load, note="bridge: tied_parameters, which the loss does not use, is stubbed to break an import cycle")
def nanotron(logits: Tensor, target: Tensor, shard: Shard) -> Tensor:
    return sys.modules[MODULE].sharded_cross_entropy(logits, target, shard.group)
