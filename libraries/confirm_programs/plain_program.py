"""The helpers of the trainers' scripts, for a model that returns its logits."""

import sys
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor, nn

sys.path.append(str(Path(__file__).parent.parent / "confirm_trainers"))
from plain_step import IDS, LABELS, ROWS, confirm, weights_of

__all__ = ["IDS", "LABELS", "ROWS", "confirm", "row_losses", "weights_of"]


def row_losses(model: nn.Module) -> list[Tensor]:
    """Return the sum of each row's token losses, for a model that returns its logits."""
    return list(F.cross_entropy(model(IDS)[:, :-1].transpose(1, 2), LABELS[:, 1:], reduction="none").sum(1))
