"""Exact sharded losses in plain PyTorch, in short methods that a fault can override.

They work on fp64 copies of their inputs, so backward depends on nothing that the caller holds.
"""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F

import conformance

REDUCTIONS = {"none", "mean", "sum"}
MESH = {"dp", "sp", "tp"}


def all_reduce(x, group, op=dist.ReduceOp.SUM):
    """A reduced copy, with no gradient."""
    x = x.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x, op=op, group=group)
    return x


def all_gather(x, group):
    """Every rank's tensor, joined along the last axis."""
    x = x.clone(memory_format=torch.contiguous_format)
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, x, group=group)
    return torch.cat(parts, -1)


class Reduce(torch.autograd.Function):
    """Adds the ranks' parts into a value that all of them then use alike."""

    @staticmethod
    def forward(ctx, x, group):
        return all_reduce(x, group)

    @staticmethod
    def backward(ctx, grad):
        return grad, None


class Share(torch.autograd.Function):
    """Hands a replicated value to sharded work, and so adds up its gradients."""

    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return all_reduce(grad, ctx.group), None


def kl_terms(log_p, log_q):
    """Each class's p log(p/q), which is 0 where p is."""
    gone = log_p == -math.inf
    log_p, log_q = log_p.masked_fill(gone, 0), log_q.masked_fill(gone, 0)
    return log_p.exp() * (log_p - log_q)


def poison(x, bad):
    """NaN, in value and gradient, where `bad` holds."""
    return x * torch.ones_like(x).masked_fill(bad, math.nan)


def adapt(cls):
    """The adapter of a loss class, which is instantiated for each call."""

    def of_two(first, second, shard, **options):
        return cls(shard, first.dtype, **options)(first, second)

    def of_three(first, second, third, shard, **options):
        return cls(shard, first.dtype, **options)(first, second, third)

    function = of_two if cls.tensors == 2 else of_three
    function.__name__ = function.__qualname__ = cls.__name__
    function.__module__, function.__doc__ = cls.__module__, cls.__doc__
    return conformance.adapter(**cls.declaration, name=cls.__name__)(function)


class Loss:
    """One call of a loss whose classes are split over ranks."""

    tensors = 2
    work = torch.float64

    def __init__(self, shard, dtype, **options):
        self.shard, self.dtype = shard, dtype
        self.group = shard.mesh.get_group("tp") if self.declaration["layout"] == "batch" else shard.group
        self.reduction = options.get("reduction", "none")
        self.temperature = options.get("temperature", 1.0)
        self.ignore_index = options.get("ignore_index", -100)
        self.beta = options.get("beta", 0.5)
        self.mask = options.get("mask")
        self.cu_seqlens = options.get("cu_seqlens")
        self.num_tokens = options.get("num_tokens")
        self.classes = options.get("vocab_size") or shard.total

    def widen(self, x, kept):
        return x.to(self.work).masked_fill(~kept.unsqueeze(-1), 0)

    def divisor(self, kept):
        if not torch.is_tensor(self.temperature):
            return self.temperature
        return self.temperature.detach().to(self.work).masked_fill(~kept, 1).unsqueeze(-1)

    def temper(self, x, kept):
        return x / self.divisor(kept)

    def unpad(self, x):
        columns = torch.arange(x.shape[-1], device=x.device) + self.shard.start
        return x.masked_fill(columns >= self.classes, -math.inf)

    def prepare(self, logits, kept):
        return self.unpad(self.temper(self.widen(logits, kept), kept))

    def project(self, hidden, weight, kept):
        return Share.apply(self.widen(hidden, kept), self.group) @ weight.to(self.work, copy=True).T

    def local_peak(self, x):
        return F.pad(x.detach(), (0, 1), value=-math.inf).amax(-1, keepdim=True)

    def peak(self, x):
        return all_reduce(self.local_peak(x), self.group, dist.ReduceOp.MAX)

    def sum_exp(self, shifted):
        return shifted.exp().sum(-1, keepdim=True)

    def log_sum(self, shifted):
        return Reduce.apply(self.sum_exp(shifted), self.group).log()

    def log_softmax(self, x):
        shifted = x - self.peak(x)
        return shifted - Share.apply(self.log_sum(shifted), self.group)

    def class_sum(self, terms):
        return Reduce.apply(terms.sum(-1), self.group)

    def locate(self, ids, width):
        local = ids.long() - self.shard.start
        return local, (local >= 0) & (local < width)

    def pick(self, x, ids):
        """The columns `ids[..., k]` of the whole vocabulary."""
        local, owned = self.locate(ids, x.shape[-1])
        values = F.pad(x, (0, 1)).gather(-1, local.masked_fill(~owned, x.shape[-1]))
        return Reduce.apply(values, self.group)

    def out_of_range(self, ids):
        return (ids < 0) | (ids >= self.classes)

    def target_log_probs(self, log_probs, target, kept):
        values = self.pick(log_probs, target.unsqueeze(-1)).squeeze(-1)
        return poison(values, self.out_of_range(target) & kept).masked_fill(~kept, 0)

    def unmasked(self, x):
        return torch.ones(x.shape[:-1], dtype=torch.bool, device=x.device) if self.mask is None else self.mask

    def reduce(self, losses, kept):
        if self.reduction == "none":
            return losses
        return losses.sum() / kept.sum().clamp_min(1) if self.reduction == "mean" else losses.sum()

    def result(self, x):
        return x.to(torch.promote_types(self.dtype, torch.float32))


class ForwardKL(Loss):
    """KL(teacher, student)."""

    declaration = dict(
        layout="vocab",
        operation="distillation",
        supports={"temperature", "mask", "uneven", "padded"},
        reductions=REDUCTIONS,
    )

    def student(self, logits, kept):
        return self.log_softmax(self.prepare(logits, kept))

    def teacher(self, logits, kept):
        return self.log_softmax(self.prepare(logits, kept))

    def terms(self, log_p, log_q):
        return kl_terms(log_p, log_q)

    def __call__(self, student, teacher):
        kept = self.unmasked(student)
        log_q = self.student(student, kept)
        log_p = self.teacher(teacher.detach(), kept)
        losses = self.class_sum(self.terms(log_p, log_q)).masked_fill(~kept, 0)
        return self.result(self.reduce(losses, kept))


class ReverseKL(ForwardKL):
    """KL(student, teacher)."""

    declaration = ForwardKL.declaration | {"conventions": {"divergence": "reverse_kl"}}

    def terms(self, log_p, log_q):
        return kl_terms(log_q, log_p)


class JSD(ForwardKL):
    """The generalised Jensen-Shannon divergence."""

    declaration = ForwardKL.declaration | {
        "supports": ForwardKL.declaration["supports"] | {"beta"},
        "conventions": {"divergence": "jsd"},
    }

    def mixture(self, log_p, log_q):
        return torch.logaddexp(log_p + math.log(self.beta), log_q + math.log1p(-self.beta))

    def terms(self, log_p, log_q):
        gone = (log_p == -math.inf) & (log_q == -math.inf)
        log_m = self.mixture(log_p.masked_fill(gone, 0), log_q.masked_fill(gone, 0))
        return self.beta * kl_terms(log_p, log_m) + (1 - self.beta) * kl_terms(log_q, log_m)


class RawTopK(Loss):
    """The forward KL's terms of the teacher's top k."""

    tensors = 3
    declaration = ForwardKL.declaration | {"operation": "top_k_distillation", "conventions": {"top_k": "raw"}}

    def student(self, x, ids, filler):
        return self.pick(self.log_softmax(x), ids)

    def teacher(self, log_probs):
        return log_probs

    def divergence(self, x, log_p, ids, filler):
        return kl_terms(log_p, self.student(x, ids, filler)).sum(-1)

    def __call__(self, student, log_probs, ids):
        kept = self.unmasked(student)
        log_probs = self.widen(log_probs.detach(), kept)
        ids = ids.masked_fill(~kept.unsqueeze(-1), 0)
        filler = (ids == -1) & (log_probs == -math.inf)
        losses = self.divergence(self.prepare(student, kept), self.teacher(log_probs), ids, filler)
        losses = poison(losses, (self.out_of_range(ids) & ~filler).any(-1)).masked_fill(~kept, 0)
        return self.result(self.reduce(losses, kept))


class RenormalisedTopK(RawTopK):
    """The forward KL with both sides normalised over the teacher's top k."""

    declaration = RawTopK.declaration | {"conventions": {"top_k": "renormalised"}}

    def student(self, x, ids, filler):
        return self.pick(x, ids).masked_fill(filler, -math.inf).log_softmax(-1)

    def teacher(self, log_probs):
        return (log_probs / self.temperature).log_softmax(-1)


class LogProbs(Loss):
    """The target's log-prob and the entropy, from logits."""

    declaration = dict(
        layout="vocab",
        supports={"temperature", "token_temperature", "ignore_index", "uneven", "padded"},
        returns=("log_probs", "entropy"),
    )

    def entropy(self, x, log_probs, kept):
        finite = log_probs.masked_fill(log_probs == -math.inf, 0)
        return -self.class_sum(finite.exp() * finite)

    def outputs(self, logits, target, kept):
        x = self.prepare(logits, kept)
        log_probs = self.log_softmax(x)
        chosen = self.target_log_probs(log_probs, target, kept)
        return self.result(chosen), self.result(self.entropy(x, log_probs, kept).masked_fill(~kept, 0))

    def __call__(self, logits, target):
        return self.outputs(logits, target, target != self.ignore_index)


class FusedLogProbs(LogProbs):
    """The target's log-prob and the entropy, from hidden states and a head."""

    tensors = 3
    declaration = LogProbs.declaration | {"layout": "linear"}

    def __call__(self, hidden, weight, target):
        kept = target != self.ignore_index
        return self.outputs(self.project(hidden, weight, kept), target, kept)


class Batch(Loss):
    """A mean or sum over tokens that are split over `dp` and `sp`; every rank returns the global value."""

    def over_tokens(self, x):
        return Reduce.apply(Reduce.apply(x, self.shard.mesh.get_group("sp")), self.shard.mesh.get_group("dp"))

    def ranks(self, name):
        return dist.get_world_size(self.shard.mesh.get_group(name))

    def local_count(self, kept):
        return kept.sum()

    def count(self, kept):
        if self.num_tokens is None:
            return self.over_tokens(self.local_count(kept))
        return torch.as_tensor(self.num_tokens, device=kept.device)

    def total(self, losses):
        return self.over_tokens(losses.sum())

    def reduce(self, losses, kept):
        total = self.total(losses)
        return total / self.count(kept).clamp_min(1) if self.reduction == "mean" else total


class NextToken(Batch):
    """The next-token cross-entropy, with the shift across `sp` and packed documents."""

    declaration = dict(
        layout="batch",
        mesh_dims=MESH,
        reductions={"mean", "sum"},
        supports={"ignore_index", "packed", "num_tokens", "uneven"},
        conventions={"shift": "here", "all_ignored": "zero"},
    )

    def steps(self, target):
        return self.shard.steps.to(target.device)

    def following(self, target, steps):
        group = self.shard.mesh.get_group("sp")
        whole = all_gather(target, group)[:, all_gather(steps, group).argsort()]
        return F.pad(whole, (0, 1), value=self.ignore_index)[:, steps + 1]

    def ends(self, steps):
        """Which local positions are the last of a packed document."""
        if self.cu_seqlens is None:
            return torch.zeros_like(steps, dtype=torch.bool)
        return torch.isin(steps + 1, self.cu_seqlens.to(steps))

    def labels(self, target):
        steps = self.steps(target)
        return self.following(target, steps).masked_fill(self.ends(steps), self.ignore_index)

    def loss(self, logits, labels):
        kept = labels != self.ignore_index
        losses = -self.target_log_probs(self.log_softmax(self.prepare(logits, kept)), labels, kept)
        bad = self.over_tokens((self.out_of_range(labels) & kept).sum()) > 0
        return self.result(poison(self.reduce(losses, kept), bad))

    def __call__(self, logits, target):
        return self.loss(logits, self.labels(target))


class ZigzagNextToken(NextToken):
    """The same in zigzag order, for a trainer that averages the ranks' gradients."""

    declaration = NextToken.declaration | {
        "conventions": NextToken.declaration["conventions"] | {"order": "zigzag", "combine": "mean"}
    }

    def total(self, losses):
        return losses.sum() * (self.ranks("dp") * self.ranks("sp"))


class FusedNextToken(NextToken):
    """The next-token cross-entropy from hidden states and a head."""

    tensors = 3
    declaration = NextToken.declaration | {"head": "linear"}

    def __call__(self, hidden, weight, target):
        labels = self.labels(target)
        return self.loss(self.project(hidden, weight, labels != self.ignore_index), labels)


class BatchKL(Batch, ForwardKL):
    """The forward KL over a batch that is split on a mesh."""

    declaration = dict(
        layout="batch",
        operation="distillation",
        mesh_dims=MESH,
        reductions={"mean", "sum"},
        supports={"temperature", "mask", "num_tokens", "uneven"},
    )


forward_kl = adapt(ForwardKL)
reverse_kl = adapt(ReverseKL)
jsd = adapt(JSD)
raw_top_k = adapt(RawTopK)
renormalised_top_k = adapt(RenormalisedTopK)
log_probs_and_entropy = adapt(LogProbs)
fused_log_probs = adapt(FusedLogProbs)
next_token = adapt(NextToken)
zigzag_next_token = adapt(ZigzagNextToken)
fused_next_token = adapt(FusedNextToken)
batch_kl = adapt(BatchKL)
