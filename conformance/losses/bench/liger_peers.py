"""Liger Kernel's chunked losses, for the benchmark to compare with. They need no Triton, and so run on a CPU too."""

import torch
from torch import Tensor

from conformance.core.declaration import Shard
from conformance.losses.decorator import adapter


@adapter(
    "linear",
    operation="distillation",
    reductions={"mean"},
    dtypes=("fp32", "bf16", "fp16"),
    world_sizes={1},
    imports="liger_kernel.chunked_loss",
    name="liger-chunked-kl",
)
def chunked_kl(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, shard: Shard, reduction: str
) -> Tensor:
    """Compute the forward KL as Liger's JSD with beta 0. Liger requires labels, so their loss gets weight 0."""
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    loss = LigerFusedLinearJSDLoss(weight_hard_loss=0.0, weight_soft_loss=1.0, beta=0.0)
    labels = hidden.new_zeros(hidden.shape[:-1].numel(), dtype=torch.int64)
    return loss(hidden.flatten(0, 1), weight, teacher_hidden.flatten(0, 1), teacher_weight, labels)


@adapter(
    "linear",
    returns=("log_probs", "entropy"),
    dtypes=("fp32", "bf16", "fp16"),
    world_sizes={1},
    imports="liger_kernel.ops.fused_linear_scaled_cross_entropy",
    name="liger-chunked-entropy",
)
def chunked_entropy(hidden: Tensor, weight: Tensor, target: Tensor, shard: Shard) -> tuple[Tensor, Tensor]:
    from liger_kernel.ops.fused_linear_scaled_cross_entropy import LigerFusedLinearScaledCrossEntropyFunction as Fused

    losses, entropy = Fused.apply(hidden.flatten(0, 1), weight, target.flatten(), return_entropy=True)
    return -losses.view(target.shape), entropy.view(target.shape)
