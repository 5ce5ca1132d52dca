"""The libraries' losses that are fused with the head, called directly with inputs that give the wanted logits."""

import loading
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


def trl(logits: Tensor, target: Tensor, kept: list[int] | None = None) -> tuple[Tensor, Tensor]:
    """The log-probability and the entropy of one token, whose logits ``[1, 1, V]`` go in as the bias."""
    bias, support = logits.flatten(), kept and torch.tensor([kept])
    function = loading.whole("trl.kernels").ChunkedLogProbFunction
    inputs = torch.zeros(1, 1), torch.zeros(len(bias), 1), bias, target.flatten()
    return function.apply(*inputs, 1.0, 1024, None, 1.0, ("entropy",), support, None)[:2]


def liger(logits: Tensor, target: Tensor) -> Tensor:
    """The summed loss. An ignored token follows, so that a read beyond a row stays in memory that we own."""
    function = loading.whole("liger_kernel.transformers.functional").liger_fused_linear_cross_entropy
    hidden, labels = F.pad(logits[0], (0, 0, 0, 1)), F.pad(target[0], (0, 1), value=-100)
    return function(hidden, torch.eye(logits.shape[-1]), labels, reduction="sum")


def liger_sharded(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """Each token's loss, from the function that its public one calls where it has no native kernel."""
    function = loading.whole("liger_kernel.ops.fused_linear_scaled_cross_entropy")._apply_tp_fallback
    return function(hidden, weight, target, 1.0, -100, False, dist.group.WORLD)


def fla(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """The summed loss."""
    function = loading.whole("fla.modules.fused_linear_cross_entropy").fused_linear_cross_entropy_loss
    return function(hidden, target, weight, reduction="sum", process_group=dist.group.WORLD)


def one_token(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Hidden states and a weight whose product is ``logits[1, 1, width]``."""
    return logits.new_ones(1, 1), logits.reshape(-1, 1)
