"""Distillation on shards, with its gradient by hand. The chosen classes stay where they are, under a mask."""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.corpus.losses.reference import Reference, working_dtype

SUPPORTS = {"temperature", "mask", "beta", "uneven", "padded"}
DECLARATION = {"operation": "distillation", "supports": SUPPORTS | {"top_k"}, "reductions": {"none", "mean", "sum"}}


class Distillation(Reference):
    declaration = DECLARATION

    def __init__(self, shard, reduction="none", temperature=1.0, mask=None, beta=0.5, top_k=None, vocab_size=None,
                 softcap=None):  # fmt: skip
        self.shard, self.reduction, self.temperature, self.mask = shard, reduction, temperature, mask
        self.beta, self.k, self.classes = beta, top_k, vocab_size or shard.total
        self.softcap = softcap
        self.columns = torch.arange(shard.start, shard.stop, device=shard.device)

    def __call__(self, student, teacher):
        self.work, self.dtype = working_dtype(student), student.dtype
        if self.softcap:
            student, teacher = self.capped_student(student), self.capped_teacher(teacher)
        self.teacher, self.chosen = self.teachers(self.filled(teacher.detach().to(self.work)))
        return self.reduce(self.differentiably(student) * self.scale())

    def filled(self, teacher):
        """A masked token's teacher may be anything, and gets a harmless value."""
        return teacher if self.mask is None else torch.where(self.mask[..., None], teacher, self.filler())

    def filler(self):
        return 1 / self.classes if self.follows["teacher"] == "probs" and not hasattr(self, "ids") else -30.0

    def capped(self, logits, temperature):
        """The cap follows the temperature, by which the later steps divide once more."""
        return self.softcap * temperature * torch.tanh(logits.to(self.work) / temperature / self.softcap)

    def capped_student(self, logits):
        return self.capped(logits, self.temperature)

    def capped_teacher(self, logits):
        return self.capped(logits, self.teachers_temperature())

    def scale(self):
        return self.temperature**2 if self.follows["temperature_scale"] == "squared" else 1

    def reduce(self, losses):
        losses = losses if self.mask is None else self.masked(losses)
        if self.reduction == "none":
            return losses
        return losses.sum() / (self.count(losses) if self.reduction == "mean" else 1)

    def masked(self, losses):
        return torch.where(self.mask, losses, 0)

    def count(self, losses):
        return losses.numel() if self.mask is None else self.mask.sum()

    def combine(self, tensor, op=dist.ReduceOp.SUM):
        tensor = tensor.contiguous()
        dist.all_reduce(tensor, op, group=self.shard.group)
        return tensor

    def total(self, terms):
        return self.combine(terms.sum(-1, keepdim=True))

    def peak(self, x):
        return self.combine(F.pad(x, (0, 1), value=-math.inf).amax(-1, keepdim=True), dist.ReduceOp.MAX)

    def log_sum(self, x):
        peak = self.peak(x).clamp(min=torch.finfo(x.dtype).min)
        return peak + self.total((x - peak).exp()).log()

    def log_softmax(self, x):
        shifted = x - self.peak(x)
        return shifted - self.total(shifted.exp()).log()

    def real(self, x):
        return x.masked_fill(self.columns >= self.classes, -math.inf)

    def students(self, logits):
        return self.log_softmax(self.real(logits.to(self.work)) / self.temperature)

    def teachers_temperature(self):
        return self.temperature if self.follows["teacher_temperature"] == "here" else 1

    def teachers_logits(self, given):
        return self.real(given.log() if self.follows["teacher"] == "probs" else given)

    def teachers(self, given):
        """Its log-probabilities, and which classes are chosen."""
        logits = self.teachers_logits(given)
        return self.log_softmax(logits / self.teachers_temperature()), self.k and self.choose(logits)

    def choose(self, logits):
        whole = logits.new_zeros(*logits.shape[:-1], self.shard.total)
        whole[..., self.shard.start : self.shard.stop] = logits
        ids = self.combine(whole)[..., : self.classes].topk(self.k).indices
        return torch.zeros_like(whole, dtype=torch.bool).scatter(-1, ids, True)[..., self.shard.start : self.shard.stop]

    def teachers_rest(self):
        return self.log_sum(self.teacher.masked_fill(self.chosen, -math.inf))

    def students_rest(self, others):
        return self.log_sum(others)

    def weighted(self, weights, gap):
        return torch.where(weights == -math.inf, 0, weights.exp() * gap)

    def mixture(self, teacher, student):
        return torch.logaddexp(teacher + math.log(self.beta), student + math.log(1 - self.beta))

    def terms(self, teacher, student):
        """Each class's term, and its slope to the student's log-probability."""
        match self.follows["divergence"]:
            case "forward_kl":
                return self.weighted(teacher, teacher - student), -teacher.exp()
            case "soft_cross_entropy":
                return self.weighted(teacher, -student), -teacher.exp()
            case "reverse_kl":
                return self.weighted(student, student - teacher), self.weighted(student, student - teacher + 1)
        mixture = self.mixture(teacher, student)
        own = (1 - self.beta) * self.weighted(student, student - mixture)
        return self.beta * self.weighted(teacher, teacher - mixture) + own, own

    def narrowed(self, logs):
        logs = logs.masked_fill(~self.chosen, -math.inf)
        return self.log_softmax(logs) if self.follows["top_k"] == "renormalised" else logs

    def forward(self, logits):
        student = softmax = self.students(logits)
        terms, slopes = self.terms(*(self.narrowed(x) if self.k else x for x in (self.teacher, student)))
        if self.k and self.follows["top_k"] == "renormalised":
            softmax = self.narrowed(student)
        losses = terms.sum(-1, keepdim=True)
        if self.k and self.follows["top_k"] == "tail":
            others = student.masked_fill(self.chosen, -math.inf)
            term, slope = self.terms(self.teachers_rest(), rest := self.students_rest(others))
            losses, slopes = (
                losses + self.once(term),
                slopes + torch.where(others == -math.inf, 0, slope * (others - rest).exp()),
            )
        return self.over_classes(losses).squeeze(-1), (softmax.exp(), slopes)

    def once(self, term):
        return term if self.shard.rank == 0 else 0

    def over_classes(self, losses):
        return losses if self.follows["class_sum"] == "partial" else self.combine(losses)

    def backward(self, upstream, softmax, slopes):
        return (slopes - softmax * self.mass(slopes)) * upstream[..., None] / self.temperature

    def mass(self, slopes):
        return self.total(slopes)


class TopK(Distillation):
    declaration = DECLARATION | {"operation": "top_k_distillation", "supports": SUPPORTS}

    def __call__(self, student, log_probs, ids):
        if (self.is_bad(ids) & ~self.is_padding(ids, log_probs)).any():
            raise IndexError("a class id is out of range")
        self.ids, self.k = ids.long(), ids.shape[-1]
        return super().__call__(student, log_probs)

    def is_bad(self, ids):
        return (ids < 0) | (ids >= self.classes)

    def is_padding(self, ids, log_probs):
        return (ids == -1) & (log_probs == -math.inf)

    def local_ids(self):
        """Those of other ranks go to a spare column."""
        width, local = len(self.columns), self.ids - self.shard.start
        return torch.where((local >= 0) & (local < width), local, width)

    def teachers(self, given):
        self.given = given / self.teachers_temperature() if self.follows["top_k"] == "renormalised" else given
        spread = given.new_full((*given.shape[:-1], len(self.columns) + 1), -math.inf)
        chosen = torch.zeros_like(spread, dtype=torch.bool).scatter(-1, self.local_ids(), True)
        return spread.scatter(-1, self.local_ids(), self.given)[..., :-1], chosen[..., :-1]

    def teachers_rest(self):
        return (1 - self.given.exp().sum(-1, keepdim=True)).clamp(min=0).log()


class Fused(Distillation):
    declaration = DECLARATION | {"layout": "linear"}

    def __call__(self, hidden, weight, teacher_hidden, teacher_weight):
        work = working_dtype(hidden)
        with torch.autocast(hidden.device.type, enabled=False):
            student = F.linear(self.shared(hidden.to(work)), weight.to(work))
            return super().__call__(student, self.teachers_product(teacher_hidden.to(work), teacher_weight.to(work)))

    def shared(self, hidden):
        hidden = hidden.clone()
        if hidden.requires_grad:
            hidden.register_hook(lambda gradient: self.combine(gradient.clone()))
        return hidden

    def teachers_product(self, hidden, weight):
        return F.linear(hidden, weight)
