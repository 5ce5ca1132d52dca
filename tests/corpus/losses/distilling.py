"""Correct distillation losses in three styles, for any conventions: gathered, by autograd on shards, and by hand."""

import itertools
import math

import torch
import torch.distributed as dist
import torch.nn.functional as F

import conformance
from tests.corpus.losses.gathered import Gather
from tests.corpus.losses.reference import working_dtype
from tests.corpus.losses.reference.distillation import DECLARATION, Distillation, Fused, TopK

DIVERGENCES = ("forward_kl", "reverse_kl", "jsd", "soft_cross_entropy")
DEFAULTS = Distillation.adapter().conventions
CUTS = ("raw", "renormalised", "tail")


def _kl(logs, others):
    """``F.kl_div``, but for classes of probability 0, where it gives NaN."""
    dead = logs == -math.inf
    return F.kl_div(others.masked_fill(dead, 0), logs.masked_fill(dead, 0), reduction="none", log_target=True)


def _terms(follows, teacher, student, beta):
    if follows["divergence"] == "jsd":
        dead = (teacher == -math.inf) & (student == -math.inf)
        mixture = torch.stack([teacher.masked_fill(dead, 0) + math.log(beta), student + math.log(1 - beta)]).logsumexp(
            0
        )
        return beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)
    if follows["divergence"] == "soft_cross_entropy":
        return -teacher.exp() * student.masked_fill(teacher == -math.inf, 0)
    return _kl(teacher, student) if follows["divergence"] == "forward_kl" else _kl(student, teacher)


def _cut(follows, logs):
    """As most libraries have it: from the chosen log-probabilities alone."""
    if follows["top_k"] == "tail":
        return torch.cat([logs, (1 - logs.exp().sum(-1, keepdim=True)).clamp(min=1e-30).log()], -1)
    return logs.log_softmax(-1) if follows["top_k"] == "renormalised" else logs


def _students_cut(follows, logs, ids):
    """Its tail is summed from its other classes, since 1 minus its top k is lost once it is sure."""
    if follows["top_k"] != "tail":
        return _cut(follows, logs.gather(-1, ids))
    others = logs.scatter(-1, ids, -math.inf)
    is_empty = (others == -math.inf).all(-1, keepdim=True)
    tail = others.masked_fill(is_empty, 0).logsumexp(-1, keepdim=True).masked_fill(is_empty, math.log(1e-30))
    return torch.cat([logs.gather(-1, ids), tail], -1)


def _finish(follows, losses, temperature, mask, reduction):
    losses = losses * (temperature**2 if follows["temperature_scale"] == "squared" else 1)
    if reduction == "none":
        return losses if mask is None else losses.masked_fill(~mask, 0)
    kept = losses.flatten() if mask is None else losses[mask]
    return kept.sum() if reduction == "sum" else kept.mean()


def _filled(teacher, mask, value=-9.0):
    """A masked token's teacher may be anything, and gets a harmless value."""
    return teacher if mask is None else torch.where(mask[..., None], teacher, value)


def _whole(follows, student, teacher, ids=None, temperature=1.0, mask=None, beta=0.5, top_k=None, vocab_size=None,
           reduction="none"):  # fmt: skip
    work = working_dtype(student)
    student, teacher = (student[..., :vocab_size].to(work) / temperature).log_softmax(-1), teacher.detach().to(work)
    teacher = _filled(teacher, mask, 1e-3 if follows["teacher"] == "probs" and ids is None else -9.0)
    if ids is None:
        teacher = teacher[..., :vocab_size].log() if follows["teacher"] == "probs" else teacher[..., :vocab_size]
        ids, teacher = top_k and teacher.topk(top_k).indices, (teacher / temperature).log_softmax(-1)
        teacher = teacher.gather(-1, ids) if top_k else teacher
    elif follows["top_k"] == "renormalised":
        teacher = teacher / temperature
    if ids is not None:
        teacher, student = _cut(follows, teacher), _students_cut(follows, student, ids.long())
    return _finish(follows, _terms(follows, teacher, student, beta).sum(-1), temperature, mask, reduction)


def gathered(kind, conventions):
    follows = DEFAULTS | conventions

    def dense(student, teacher, shard, **options):
        return _whole(follows, Gather.apply(student, shard, -1), Gather.apply(teacher, shard, -1), **options)

    def sparse(student, log_probs, ids, shard, **options):
        return _whole(follows, Gather.apply(student, shard, -1), log_probs, ids, **options)

    def fused(hidden, weight, teacher_hidden, teacher_weight, shard, **options):
        return dense(F.linear(hidden, weight), F.linear(teacher_hidden, teacher_weight), shard, **options)

    function = {Distillation: dense, TopK: sparse, Fused: fused}[kind]
    conventions = conventions | {"hidden_grad": "partial"}
    return conformance.adapter(**kind.declaration, conventions=conventions, name=_name("gathered", kind, follows))(
        function
    )


class _Sum(torch.autograd.Function):
    """Over ranks, of which each then uses the result in a term of its own."""

    @staticmethod
    def forward(ctx, part, group):
        ctx.group, total = group, part.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx, upstream):
        return _Sum.apply(upstream, ctx.group), None


def partial_sums(kind, conventions):
    """Each rank returns the terms of its own classes, and autograd does the rest. It has no tail."""
    follows = DEFAULTS | conventions

    def log_softmax(x, shard):
        peak = x.detach().amax(-1, keepdim=True).contiguous()
        dist.all_reduce(peak, dist.ReduceOp.MAX, group=shard.group)
        return (x - peak) - _Sum.apply((x - peak).exp().sum(-1, keepdim=True), shard.group).log()

    def dense(student, teacher, shard, temperature=1.0, mask=None, beta=0.5, reduction="none"):
        work = working_dtype(student)
        teacher, student = (
            log_softmax(x.to(work) / temperature, shard) for x in (_filled(teacher.detach(), mask), student)
        )
        return _finish(follows, _terms(follows, teacher, student, beta).sum(-1), temperature, mask, reduction)

    def sparse(student, log_probs, ids, shard, temperature=1.0, mask=None, beta=0.5, reduction="none"):
        work, local = working_dtype(student), ids.long().clamp(shard.start, shard.stop - 1)
        picked = log_softmax(student.to(work) / temperature, shard).gather(-1, local - shard.start)
        terms = _terms(
            follows,
            *(x.masked_fill(local != ids, -math.inf) for x in (_filled(log_probs.detach(), mask).to(work), picked)),
            beta,
        )
        is_bad = ((ids < 0) & (log_probs != -math.inf)) | (ids >= shard.total)
        losses = terms.sum(-1).masked_fill(is_bad.any(-1), math.nan)
        return _finish(follows, losses, temperature, mask, reduction)

    def fused(hidden, weight, teacher_hidden, teacher_weight, shard, **options):
        return dense(F.linear(hidden, weight), F.linear(teacher_hidden, teacher_weight), shard, **options)

    declaration = kind.declaration | {"supports": DECLARATION["supports"] - {"top_k", "uneven", "padded"}}
    conventions = conventions | {"class_sum": "partial", "hidden_grad": "partial"}
    declare = conformance.adapter(**declaration, conventions=conventions, name=_name("partial_sums", kind, follows))
    return declare({Distillation: dense, TopK: sparse, Fused: fused}[kind])


def by_hand(kind, conventions):
    return kind.adapter(_name("by_hand", kind, DEFAULTS | conventions), conventions)


def _name(style, kind, follows):
    return "-".join([style, kind.__name__, *(value for key, value in follows.items() if value != DEFAULTS[key])])


KINDS = (Distillation, TopK, Fused)
# Each style meets each kind, and each convention is met.
DISTILLING = [
    gathered(Distillation, {"divergence": "jsd", "teacher": "probs", "top_k": "tail"}),
    gathered(TopK, {"top_k": "renormalised", "temperature_scale": "squared"}),
    gathered(Fused, {"divergence": "soft_cross_entropy"}),
    partial_sums(Distillation, {"divergence": "reverse_kl"}),
    partial_sums(TopK, {}),
    partial_sums(Fused, {"divergence": "jsd"}),
    by_hand(Distillation, {"teacher": "log_probs", "teacher_temperature": "done", "top_k": "renormalised"}),
    by_hand(TopK, {"divergence": "reverse_kl", "top_k": "tail"}),
    by_hand(Fused, {}),
]
EVERY_CONVENTION = [
    style(kind, {"divergence": divergence, "top_k": cut})
    for style, kind, divergence, cut in itertools.product((gathered, by_hand), KINDS, DIVERGENCES, CUTS)
]
