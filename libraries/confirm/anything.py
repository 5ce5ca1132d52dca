"""For faults that any kind of loss can have: the library's entropy, divergence or cross-entropy, and the right one."""

import divergences
import entropies
import plain
import torch
import torch.nn.functional as F
from plain import LIBRARY
from torch import Tensor

ENTROPY = LIBRARY in ("swift", "areal") or (LIBRARY.endswith("-entropy") and not LIBRARY.startswith("cut"))
DIVERGENCE = LIBRARY.startswith(("modelopt", "automodel", "megatron-top-k", "swift-kl", "skyrl-soft"))
DIVERGENCE |= LIBRARY.endswith("jsd")


def _teacher(classes: int) -> Tensor:
    """It is sure of class 0."""
    return torch.tensor([[0.0] + [-20.0] * (classes - 1)])


def value(logits: Tensor) -> Tensor:
    """Of one token, whose target is class 0."""
    if DIVERGENCE:
        teacher = _teacher(logits.shape[-1] * torch.distributed.get_world_size())
        return divergences.loss(logits, plain.own_part(teacher)[None].to(logits.dtype))
    return entropies.entropy(logits) if ENTROPY else plain.loss(logits, [0])


def right(whole: Tensor) -> Tensor:
    if DIVERGENCE:
        return divergences.right(whole, _teacher(whole.shape[-1]).double())
    return entropies.right(whole) if ENTROPY else F.cross_entropy(whole, torch.tensor([0]))


def right_gradient(whole: Tensor) -> Tensor:
    """This rank's part of it."""
    return plain.own_part(torch.autograd.grad(right(whole), whole)[0])
