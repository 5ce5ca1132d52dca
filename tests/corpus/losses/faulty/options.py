"""Options and reductions."""

import math

import torch

from tests.corpus.losses.faulty.registry import fails
from tests.corpus.losses.reference.vocab import Vocab


@fails("loss")
class smoothing_over_the_local_shard(Vocab):
    def smoothed(self, hit):
        return hit * (1 - self.eps) + self.eps / max(hit.shape[-1], 1)


@fails("loss")
class smoothing_by_the_other_convention(Vocab):
    def smoothed(self, hit):
        return hit * (1 - self.eps) + (1 - hit) * (self.eps / max(self.classes - 1, 1))


@fails("loss")
class smoothing_takes_the_log_of_an_underflow(Vocab):
    def terms(self, wanted, log_p):
        return super().terms(wanted, torch.where(self.hit(), log_p, log_p.exp().log()))


@fails("loss")
class smoothing_counts_the_padding(Vocab):
    def smoothed(self, hit):
        return hit * (1 - self.eps) + self.eps / self.shard.total


@fails("gradient")
class smoothing_left_out_of_backward(Vocab):
    def backward(self, upstream, softmax, wanted, mass, slope):
        hard = self.hit() * mass[..., None] if self.eps and not self.z_loss else wanted
        return super().backward(upstream, softmax, hard, mass, slope)


@fails("loss")
class padding_joins_the_sum(Vocab):
    def without_padding(self, x):
        return x


@fails("loss")
class soft_cap_makes_padding_finite(Vocab):
    def without_padding(self, x):
        return x.masked_fill(self.columns >= self.classes, -(self.softcap or math.inf))


@fails("gradient")
class soft_cap_left_out_of_backward(Vocab):
    def scores(self, logits):
        x, slope = super().scores(logits)
        return x, torch.ones_like(slope) / self.temperature


@fails("gradient")
class temperature_left_out_of_backward(Vocab):
    def backward(self, *given):
        return super().backward(*given) * self.temperature


@fails("loss")
class one_temperature_for_all_tokens(Vocab):
    def scores(self, logits):
        if torch.is_tensor(self.temperature):
            self.temperature = self.temperature.flatten()[0]
        return super().scores(logits)


@fails("gradient")
class z_loss_acts_when_off(Vocab):
    def log_p(self, shifted, total):
        self.log_sum = total.log().squeeze(-1) * self.kept
        return super().log_p(shifted, total)

    def backward(self, upstream, softmax, wanted, mass, slope):
        return super().backward(upstream, softmax, wanted, mass + (0 if self.z_loss else 2e-4) * self.log_sum, slope)


@fails("loss")
class z_loss_on_ignored_tokens(Vocab):
    def lse(self, peak, total):
        return (peak + total.log()).squeeze(-1)


@fails("loss")
class mean_counts_ignored_tokens(Vocab):
    def count(self):
        return super().count() + (~self.kept).sum()


@fails("loss")
class mean_ignores_class_weights(Vocab):
    def count(self):
        return self.kept.sum()


@fails("loss")
class mean_of_nothing_is_zero(Vocab):
    def count(self):
        return super().count().clamp(min=1e-9)


@fails("loss")
class ignore_index_0_means_none(Vocab):
    def keeps(self, target):
        return target != (self.ignore_index or -100)


@fails("gradient")
class ignored_tokens_get_a_gradient(Vocab):
    def backward(self, upstream, softmax, wanted, mass, slope):
        return super().backward(upstream, softmax, wanted, mass + ~self.kept, slope)
