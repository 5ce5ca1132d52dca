"""Liger Kernel's losses. Those fused with the head take one token axis, and only the first of them is sharded."""

import contextlib
import sys
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from conformance.adapters import UP_TO_FP32
from conformance.core.declaration import Shard
from conformance.losses.declaration import REDUCTIONS
from conformance.losses.decorator import adapter


# The vocab-parallel loss, with the defaults of its nn.Module.
@adapter(
    supports={"ignore_index", "label_smoothing"},
    dtypes=UP_TO_FP32,
    cpu_env={"TRITON_INTERPRET": "1"},
    imports="liger_kernel.ops.vocab_parallel_cross_entropy",
)
def liger(
    logits: Tensor, target: Tensor, shard: Shard, ignore_index: int = -100, label_smoothing: float = 0.0
) -> Tensor:
    from liger_kernel.ops.vocab_parallel_cross_entropy import LigerVocabParallelCEFunction

    return LigerVocabParallelCEFunction.apply(
        logits, target, shard.group, ignore_index, label_smoothing, "pytorch", "global"
    )


SCALED, FUNCTIONAL = "liger_kernel.ops.fused_linear_scaled_cross_entropy", "liger_kernel.transformers.functional"
ONE_RANK: dict[str, Any] = {
    "layout": "linear",
    "dtypes": UP_TO_FP32,
    "world_sizes": {1},
    "cpu_env": {"TRITON_INTERPRET": "1"},
    "imports": FUNCTIONAL,
}


def _rows(hidden: Tensor) -> Tensor:
    return hidden.reshape(hidden.shape[:-1].numel(), hidden.shape[-1])


class _SaidToBeOnCuda(Tensor):
    is_cuda = True


def _on_any_device(shard: Shard) -> contextlib.AbstractContextManager[Any]:
    validate = sys.modules[SCALED]._validate_tp_inputs

    @torch.compiler.disable
    def lenient(hidden: Tensor, *others: Tensor) -> None:
        validate(hidden.detach().as_subclass(_SaidToBeOnCuda), *others)

    return mock.patch.object(sys.modules[SCALED], "_validate_tp_inputs", lenient)


@adapter(
    "linear",
    supports={"ignore_index", "temperature"},
    returns=("loss", "entropy"),
    dtypes=UP_TO_FP32,
    context=_on_any_device,
    imports=SCALED,
    note="bridge on a CPU: its test of is_cuda is passed, and its PyTorch fallback runs; its native path needs "
    "CUTLASS, NVSHMEM and a Hopper or Blackwell GPU",
)
def liger_linear_tp(
    hidden: Tensor, weight: Tensor, target: Tensor, shard: Shard, **options: Any
) -> tuple[Tensor, Tensor]:
    losses, entropy = sys.modules[SCALED].LigerFusedLinearScaledCrossEntropyTPFunction.apply(
        _rows(hidden), weight, target.reshape(-1), shard.group, return_entropy=True, **options
    )
    return losses.view(target.shape), entropy.view(target.shape)


@adapter(
    supports={"bias", "softcap", "label_smoothing", "ignore_index", "z_loss"},
    reductions=REDUCTIONS,
    conventions={"all_ignored": "zero"},
    note="class weights are left out: with them its mean divides the z-loss by the count of tokens, "
    "and the suite's by their total weight",
    **ONE_RANK,
)
def liger_linear(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    shard: Shard,
    reduction: str = "none",
    z_loss: float = 0.0,
    **options: Any,
) -> Tensor:
    loss = sys.modules[FUNCTIONAL].liger_fused_linear_cross_entropy(
        _rows(hidden), weight, target.reshape(-1), lse_square_scale=z_loss, reduction=reduction, **options
    )
    return loss.view(target.shape) if reduction == "none" else loss


@adapter(
    operation="distillation",
    supports={"temperature", "mask", "beta"},
    reductions={"mean"},
    conventions={"divergence": "jsd", "all_ignored": "zero"},
    **ONE_RANK,
)
def liger_linear_jsd(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    shard: Shard,
    reduction: str,
    mask: Tensor | None = None,
    beta: float = 0.5,
    temperature: float = 1.0,
) -> Tensor:
    # It reads the labels only to find those that are -100.
    labels = None if mask is None else torch.where(mask, 0, -100).reshape(-1)
    return sys.modules[FUNCTIONAL].liger_fused_linear_jsd(
        _rows(hidden), weight, _rows(teacher_hidden), teacher_weight, labels, beta, temperature=temperature
    )
