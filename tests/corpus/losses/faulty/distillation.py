"""Distillation."""

import math

import torch

from tests.corpus.losses.faulty.registry import fails
from tests.corpus.losses.reference.distillation import Distillation, Fused, TopK


@fails("loss")
class kl_in_the_other_direction(Distillation):
    def terms(self, teacher, student):
        self.follows = self.follows | {"divergence": "reverse_kl"}
        return super().terms(teacher, student)


@fails("loss")
class kl_leaves_out_the_teachers_entropy(Distillation):
    def terms(self, teacher, student):
        return self.weighted(teacher, -student), -teacher.exp()


@fails("loss")
class kl_teacher_is_normalised_on_each_shard(Distillation):
    def teachers(self, given):
        logits = self.teachers_logits(given)
        return (logits / self.temperature).log_softmax(-1), self.k and self.choose(logits)


@fails("loss")
class kl_teacher_has_no_temperature(Distillation):
    def teachers_temperature(self):
        return 1


@fails("loss", conventions={"temperature_scale": "squared"})
class kl_is_not_scaled_by_the_temperature(Distillation):
    def scale(self):
        return self.temperature


@fails("gradient")
class kl_gradient_has_no_temperature(Distillation):
    def backward(self, *given):
        return super().backward(*given) * self.temperature


@fails("gradient")
class kl_backward_has_no_collective(Distillation):
    def mass(self, slopes):
        return slopes.sum(-1, keepdim=True)


@fails("gradient")
class kl_backward_sums_the_upstream_gradient(Distillation):
    def backward(self, upstream, *saved):
        return super().backward(self.combine(upstream.clone()), *saved)


@fails("loss")
class kl_returns_its_own_classes_terms(Distillation):
    def over_classes(self, losses):
        return losses


@fails("loss")
class kl_multiplies_0_by_infinity(Distillation):
    def weighted(self, weights, gap):
        return weights.exp() * gap.masked_fill(self.columns >= self.classes, 0)


@fails("loss")
class kl_hides_a_masked_student(Distillation):
    def weighted(self, weights, gap):
        return super().weighted(weights, gap.masked_fill(gap.isinf(), 0))


@fails("loss")
class kl_swallows_a_nan_teacher(Distillation):
    def teachers_logits(self, given):
        return super().teachers_logits(given.nan_to_num(-math.inf, math.inf, -math.inf))


@fails("loss")
class kl_adds_an_epsilon(Distillation):
    def students(self, logits):
        return (super().students(logits).exp() + 1e-10).log()


@fails("loss")
class kl_student_is_clamped(Distillation):
    def students(self, logits):
        return self.real(super().students(logits).clamp(min=-100))


@fails("loss")
class kl_shares_one_maximum(Distillation):
    def teachers(self, given):
        self.top = None
        return super().teachers(given)

    def log_softmax(self, x):
        self.top = self.peak(x) if self.top is None else self.top
        return (x - self.top) - self.total((x - self.top).exp()).log()


@fails("loss")
class kl_padding_is_in_the_teachers_softmax(Distillation):
    def teachers_logits(self, given):
        return given


@fails("loss")
class kl_mean_counts_masked_tokens(Distillation):
    def count(self, losses):
        return losses.numel()


@fails("loss")
class kl_masks_by_multiplying(Distillation):
    def masked(self, losses):
        return losses * self.mask


@fails("gradient")
class kl_teacher_gets_a_gradient(Distillation):
    def __call__(self, student, teacher):
        loss = super().__call__(student, teacher)
        touch = teacher.nan_to_num(0, 0, 0).clamp(-1, 1).sum()
        return loss + (touch - touch.detach())


@fails("non_mutation")
class kl_teacher_is_divided_in_place(Distillation):
    def __call__(self, student, teacher):
        teacher.detach().div_(self.temperature)
        return super().__call__(student, teacher)

    def teachers_temperature(self):
        return 1


@fails("gradient", conventions={"divergence": "reverse_kl"})
class reverse_kl_gradient_treats_the_weights_as_constant(Distillation):
    def terms(self, teacher, student):
        return super().terms(teacher, student)[0], student.exp()


@fails("loss", conventions={"divergence": "jsd"})
class jsd_beta_weighs_the_student(Distillation):
    def __call__(self, *tensors):
        self.beta = 1 - self.beta
        return super().__call__(*tensors)


@fails("loss", conventions={"divergence": "jsd"})
class jsd_mixture_ignores_beta(Distillation):
    def mixture(self, teacher, student):
        return torch.logaddexp(teacher, student) - math.log(2)


@fails("loss", conventions={"divergence": "jsd"})
class jsd_mixture_underflows(Distillation):
    def mixture(self, teacher, student):
        return (self.beta * teacher.exp() + (1 - self.beta) * student.exp()).log()


@fails("loss")
class top_k_is_taken_on_each_shard(Distillation):
    def choose(self, logits):
        ids = logits.topk(min(self.k, logits.shape[-1])).indices
        return torch.zeros_like(logits, dtype=torch.bool).scatter(-1, ids, True)


@fails("loss")
class top_k_takes_every_tied_class(Distillation):
    def choose(self, logits):
        least = -self.peak(-logits.masked_fill(~super().choose(logits), math.inf))
        return logits >= least


@fails("completes")
class top_k_needs_k_columns_on_each_rank(Distillation):
    def choose(self, logits):
        logits.topk(self.k)
        return super().choose(logits)


@fails("loss", conventions={"top_k": "renormalised"})
class top_k_is_not_renormalised(Distillation):
    def narrowed(self, logs):
        return logs.masked_fill(~self.chosen, -math.inf)


@fails("gradient")
class top_k_gradient_takes_the_mass_for_1(TopK):
    def mass(self, slopes):
        return -1


@fails("loss", conventions={"top_k": "tail"})
class top_k_tail_is_counted_on_every_rank(TopK):
    def once(self, term):
        return term


@fails("loss", conventions={"top_k": "tail"})
class top_k_tail_goes_below_0(TopK):
    def teachers_rest(self):
        return (1 - self.given.exp().sum(-1, keepdim=True)).log()


@fails("loss", conventions={"top_k": "tail"})
class top_k_students_tail_is_floored(TopK):
    def students_rest(self, others):
        return super().students_rest(others).clamp(min=math.log(1e-8))


@fails("loss")
class top_k_misses_each_shards_first_column(TopK):
    def local_ids(self):
        return super().local_ids().masked_fill(self.ids == self.shard.start, len(self.columns))


@fails("loss", conventions={"top_k": "renormalised"})
class top_k_takes_the_ids_for_sorted(TopK):
    def teachers(self, given):
        return super().teachers(given.sort(descending=True).values)


@fails("bad_target")
class top_k_bad_ids_pass(TopK):
    def is_bad(self, ids):
        return ids != ids


@fails("gradient")
class fused_kl_hidden_gradient_is_not_summed(Fused):
    def shared(self, hidden):
        return hidden


@fails("loss")
class fused_kl_teacher_has_the_students_width(Fused):
    def __call__(self, hidden, *others):
        self.width = hidden.shape[-1]
        return super().__call__(hidden, *others)

    def teachers_product(self, hidden, weight):
        return super().teachers_product(hidden[..., : self.width], weight[:, : self.width])


@fails("loss", conventions={"top_k": "renormalised"})
class top_k_padding_is_clamped_to_class_0(TopK):
    def local_ids(self):
        self.ids = self.ids.clamp(min=0)
        return super().local_ids()


@fails("loss")
class kl_counts_its_mask_in_the_logits_dtype(Distillation):
    def count(self, losses):
        return torch.as_tensor(super().count(losses)).to(self.dtype)


@fails("gradient", conventions={"divergence": "reverse_kl"})
class kl_masks_a_blank_teacher_only_afterwards(Distillation):
    def filled(self, teacher):
        return teacher
