"""An adapter for each layout: ``conformance check examples/adapters.py --level quick``."""

from torch import Tensor
from torch.distributed.tensor import DTensor

import conformance
import impls
from conformance import Shard


@conformance.adapter(layout="vocab", supports={"uneven"})
def vocab(logits: Tensor, target: Tensor, shard: Shard) -> Tensor:
    return impls.vocab_parallel_cross_entropy(logits, target, group=shard.group, vocab_start=shard.start)


@conformance.adapter(layout="sequence")
def sequence(logits: Tensor, target: Tensor, shard: Shard) -> Tensor:
    return impls.vocab_sequence_parallel_cross_entropy(logits, target, shard.group)


@conformance.adapter(layout="linear", supports={"temperature"}, returns=("log_probs", "entropy"))
def linear(
    hidden: Tensor, weight: Tensor, target: Tensor, shard: Shard, temperature: float = 1.0
) -> tuple[Tensor, Tensor]:
    return impls.FusedLinearForPPO(group=shard.group)(hidden, weight, target, temperature)


@conformance.adapter(layout="mesh", mesh_dims={"dp", "sp", "tp"}, reductions={"none", "mean"})
def mesh(logits: DTensor, target: DTensor, shard: Shard, reduction: str = "none") -> DTensor:
    return impls.mesh_cross_entropy(logits, target, reduction=reduction)
