"""NaN, infinities and overflow."""

import math

import torch

from tests.corpus.losses.faulty.registry import fails
from tests.corpus.losses.reference.linear import Linear
from tests.corpus.losses.reference.vocab import Vocab


@fails("loss")
class nan_becomes_a_mask(Vocab):
    def scores(self, logits):
        x, slope = super().scores(logits)
        return x.masked_fill(x.isnan(), -math.inf), slope


@fails("loss")
class nan_is_lost_on_the_last_rank(Vocab):
    def local_total(self, shifted):
        last = self.shard.rank == self.shard.world_size - 1
        return super().local_total(shifted.nan_to_num(-math.inf, neginf=-math.inf) if last else shifted)

    def local_peak(self, x):
        return super().local_peak(x.nan_to_num(-math.inf, math.inf, -math.inf))


@fails("loss")
class infinity_is_clamped(Vocab):
    def scores(self, logits):
        x, slope = super().scores(logits)
        return x.clamp(max=torch.finfo(x.dtype).max), slope


@fails("loss")
class masked_target_gives_a_finite_loss(Vocab):
    def terms(self, wanted, log_p):
        return super().terms(wanted, log_p.clamp(min=torch.finfo(log_p.dtype).min))


@fails("loss")
class mean_skips_nan(Vocab):
    def reduce(self, losses):
        return super().reduce(losses if self.reduction == "none" else losses.nan_to_num(0, math.inf))


@fails("loss")
class ignored_tokens_masked_by_multiplying(Vocab):
    def terms(self, wanted, log_p):
        return super().terms(wanted, log_p) + 0 * log_p.masked_fill(log_p.isinf(), 0)

    def reduce(self, losses):
        return super().reduce(losses) if self.reduction != "sum" else (losses * self.kept).sum()


@fails("loss")
class padding_masked_by_adding(Vocab):
    def without_padding(self, x):
        return x + torch.where(self.columns >= self.classes, -math.inf, 0)


@fails("gradient")
class gradient_saturates(Vocab):
    def backward(self, *given):
        limit = torch.finfo(self.dtype).max
        return super().backward(*given).clamp(-limit, limit)


@fails("gradient")
class gradient_is_cleaned_of_nan(Vocab):
    def backward(self, *given):
        return super().backward(*given).nan_to_num(0, math.inf, -math.inf)


@fails("gradient")
class upstream_is_cleaned(Vocab):
    def backward(self, upstream, *saved):
        return super().backward(upstream.nan_to_num(0), *saved)


@fails("gradient")
class linear_weight_gradient_is_cleaned_of_nan(Linear):
    def accumulate(self, total, term):
        return total + term.nan_to_num(0, math.inf, -math.inf)
