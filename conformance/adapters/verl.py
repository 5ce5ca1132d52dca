"""verl's fused linear log-probabilities and entropy. It is not sharded."""

from torch import Tensor

from conformance.adapters import UP_TO_FP32
from conformance.declaration import Shard
from conformance.declaring import adapter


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
