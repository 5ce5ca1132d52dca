"""NeMo Automodel's distillation loss, which returns only a scalar."""

import sys

import torch
from torch import Tensor

from conformance.adapters import UP_TO_FP32
from conformance.core.declaration import Shard
from conformance.losses.decorator import adapter

MODULE = "nemo_automodel.components.loss.kd_loss"


@adapter(
    operation="distillation",
    supports={"temperature", "mask"},
    reductions={"mean", "sum"},
    conventions={"temperature_scale": "squared", "all_ignored": "zero"},
    dtypes=UP_TO_FP32,
    imports=MODULE,
)
def automodel(
    student: Tensor, teacher: Tensor, shard: Shard, reduction: str, temperature: float = 1.0, mask: Tensor | None = None
) -> Tensor:
    # KDLoss reads the labels only to find those that are -100.
    labels = student.new_zeros(student.shape[:-1], dtype=torch.long) if mask is None else torch.where(mask, 0, -100)
    loss = sys.modules[MODULE].KDLoss(temperature=temperature, tp_group=shard.group)
    return loss(student, teacher, labels, num_batch_labels=1 if reduction == "sum" else None)
