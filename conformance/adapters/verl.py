"""verl's fused linear log-probabilities and entropy, which is not sharded, and its vocab-parallel entropy."""

from torch import Tensor

from conformance.adapters import UP_TO_FP32, megatron_group
from conformance.core.declaration import Shard
from conformance.losses.decorator import adapter


@adapter(
    "linear",
    supports={"temperature"},
    returns=("log_probs", "entropy"),
    dtypes=UP_TO_FP32,
    world_sizes={1},
    imports="verl.utils.experimental.torch_functional",
)
def verl(
    hidden: Tensor, weight: Tensor, target: Tensor, shard: Shard, temperature: float = 1.0
) -> tuple[Tensor, Tensor]:
    from verl.utils.experimental.torch_functional import FusedLinearForPPO

    return FusedLinearForPPO()(hidden, weight, target, temperature)


@adapter(
    returns=("entropy",),
    context=megatron_group.lent,
    imports="verl.utils.megatron.tensor_parallel",
    note=megatron_group.NOTE,
)
def verl_entropy(logits: Tensor, target: Tensor, shard: Shard) -> Tensor:
    from verl.utils.megatron.tensor_parallel import vocab_parallel_entropy

    return vocab_parallel_entropy(logits)
