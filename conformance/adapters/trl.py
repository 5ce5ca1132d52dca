"""TRL's log-probabilities and its divergence from logits. Neither is sharded."""

import sys

import torch
from torch import Tensor

from conformance.core.declaration import Shard
from conformance.losses.decorator import adapter

UTILS, GKD = "trl.trainer.utils", "trl.experimental.gkd"
TORCH_PATH = "on a CPU it takes its own PyTorch path, so its Triton kernels do not run"


@adapter(supports={"temperature"}, returns=("log_probs",), world_sizes={1}, imports=UTILS, note=TORCH_PATH)
def trl_selective(logits: Tensor, target: Tensor, shard: Shard, temperature: float = 1.0) -> Tensor:
    return sys.modules[UTILS].selective_log_softmax(logits, target, temperature)


@adapter(
    operation="distillation",
    supports={"temperature", "mask", "beta"},
    reductions={"mean", "sum"},
    conventions={"divergence": "jsd", "all_ignored": "zero"},
    world_sizes={1},
    env={"TRL_EXPERIMENTAL_SILENCE": "1"},
    imports=GKD,
)
def trl_jsd(
    student: Tensor, teacher: Tensor, shard: Shard, reduction: str, mask: Tensor | None = None, **options: float
) -> Tensor:
    # It reads the labels only to find those that are -100, and its "batchmean" is then the mean over tokens.
    labels = student.new_zeros(student.shape[:-1], dtype=torch.long) if mask is None else torch.where(mask, 0, -100)
    return sys.modules[GKD].GKDTrainer.generalized_jsd_loss(
        student, teacher, labels, reduction="batchmean" if reduction == "mean" else reduction, **options
    )
