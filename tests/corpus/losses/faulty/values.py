"""Values as training makes them, and options at their extremes."""

import torch

from tests.corpus.losses.faulty.registry import fails
from tests.corpus.losses.reference.linear import Linear
from tests.corpus.losses.reference.mesh import Mesh
from tests.corpus.losses.reference.vocab import Vocab


@fails("loss")
class weighted_smoothing_divides_by_the_padded_size(Vocab):
    def smoothed(self, hit):
        size = self.classes if self.class_weight is None else self.shard.total
        return hit * (1 - self.eps) + self.eps / size


@fails("gradient")
class upstream_is_probed_at_its_ends(Vocab):
    def backward(self, upstream, *saved):
        flat = upstream.flatten()
        plain = len(flat) > 0 and bool(flat[0] == 1) and bool(flat[-1] == 1)
        return super().backward(torch.ones_like(upstream) if plain else upstream, *saved)


@fails("gradient")
class upstream_near_1_is_taken_as_1(Vocab):
    def backward(self, upstream, *saved):
        ones = torch.ones_like(upstream)
        return super().backward(ones if torch.allclose(upstream, ones, 1e-2) else upstream, *saved)


@fails("gradient")
class upstream_that_adds_up_to_0_is_skipped(Vocab):
    def backward(self, upstream, *saved):
        return super().backward(upstream * (upstream.sum().abs() > 1e-3 * upstream.abs().sum()), *saved)


@fails("loss")
class divisor_is_at_least_1(Vocab):
    def count(self):
        count = super().count()
        return count.clamp(min=1) if count else count


@fails("loss")
class cold_temperature_is_clamped(Vocab):
    def scores(self, logits):
        if not torch.is_tensor(self.temperature):
            self.temperature = max(self.temperature, 0.05)
        return super().scores(logits)


@fails("loss")
class large_soft_cap_is_skipped(Vocab):
    def scores(self, logits):
        self.softcap = None if (self.softcap or 0) > 100 else self.softcap
        return super().scores(logits)


@fails("loss")
class z_loss_is_left_out_of_evaluation_under_a_soft_cap(Vocab):
    def __call__(self, logits, target):
        self.z_loss *= (logits.requires_grad and torch.is_grad_enabled()) or not self.softcap
        return super().__call__(logits, target)


@fails("loss")
class mesh_soft_labels_are_taken_to_sum_to_1(Mesh):
    def mass(self, wanted):
        return wanted.new_ones(wanted.shape[:-1])


@fails("completes")
class linear_needs_one_dtype_under_autocast(Linear):
    def __call__(self, hidden, weight, target):
        if weight.dtype != hidden.dtype:
            raise RuntimeError("expected both operands to have the same dtype")
        return super().__call__(hidden, weight, target)
