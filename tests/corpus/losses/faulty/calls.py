"""Upstream gradients, strides and modes."""

import torch

from tests.corpus.losses.faulty.registry import fails
from tests.corpus.losses.reference.vocab import Vocab


def as_if_contiguous(tensor):
    return tensor.as_strided(tensor.shape, torch.empty(tensor.shape).stride())


@fails("gradient")
class upstream_ignored(Vocab):
    def backward(self, upstream, *saved):
        return super().backward(torch.ones_like(upstream), *saved)


@fails("gradient")
class upstream_taken_as_a_scalar(Vocab):
    def backward(self, upstream, *saved):
        return super().backward(upstream.flatten()[:1].sum(), *saved)


@fails("gradient")
class upstream_loses_its_sign(Vocab):
    def backward(self, upstream, *saved):
        return super().backward(upstream.abs(), *saved)


@fails("gradient")
class upstream_read_as_contiguous(Vocab):
    def backward(self, upstream, *saved):
        return super().backward(upstream if 0 in upstream.stride() else as_if_contiguous(upstream), *saved)


@fails("gradient")
class gradient_times_the_world_size(Vocab):
    def backward(self, *given):
        return super().backward(*given) * self.shard.world_size


@fails("loss")
class logits_read_as_contiguous(Vocab):
    def scores(self, logits):
        return super().scores(as_if_contiguous(logits))


@fails("loss")
class storage_offset_ignored(Vocab):
    def scores(self, logits):
        return super().scores(logits.as_strided(logits.shape, logits.stride(), 0))


@fails("loss")
class targets_read_as_contiguous(Vocab):
    def hit(self):
        return self.columns == as_if_contiguous(self.target)[..., None]


@fails("gradient")
class no_gradient(Vocab):
    def reduce(self, losses):
        return super().reduce(losses.detach())


@fails("loss")
class wrong_under_no_grad(Vocab):
    def reduce(self, losses):
        return super().reduce(losses * torch.is_grad_enabled())


@fails("loss")
class sum_by_matmul_under_autocast(Vocab):
    def local_total(self, shifted):
        return (shifted.exp() @ shifted.new_ones(shifted.shape[-1], 1)).to(shifted.dtype)


@fails("completes")
class raises_on_frozen_logits(Vocab):
    def __call__(self, logits, target):
        logits.retain_grad()
        return super().__call__(logits, target)
