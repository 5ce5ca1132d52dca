"""Losses as libraries write them, with no adapter, for ``conformance init``."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

import impls


def picked(scores, index):
    return scores.float().log_softmax(-1).gather(-1, index[..., None]).squeeze(-1)


def obscure(a, b, c, d):
    return impls.vocab_parallel_cross_entropy(b, a, group=d, vocab_start=c)


def rows_only(logits, labels, smoothing=0.0, ignore_index=-1, reduction="mean"):
    rows, classes = logits.shape
    amount = smoothing * classes / max(classes - 1, 1)
    return F.cross_entropy(
        logits, labels.view(rows), ignore_index=ignore_index, reduction=reduction, label_smoothing=amount
    )


def spread(logits):
    log_p = logits.log_softmax(-1)
    return -(log_p.exp() * log_p.masked_fill(log_p.isinf(), 0)).sum(-1)


def steps_first(logits, labels):
    return F.cross_entropy(logits[:-1].movedim(-1, 1), labels[1:], reduction="none").T


def several(weight, hidden, labels):
    logits = hidden @ weight.T
    return {"lse": logits.logsumexp(-1), "lp": picked(logits, labels), "h": spread(logits.float()), "n": labels.numel()}


def wrong_entropy(logits, labels):
    return picked(logits, labels), spread(logits.float() * 1.1)


class NextToken(torch.nn.Module):
    def __init__(self, ignore_index=-100):
        super().__init__()
        self.loss = torch.nn.CrossEntropyLoss(ignore_index=ignore_index)

    def forward(self, logits, labels):
        return self.loss(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


class Softened(torch.nn.Module):
    def forward(self, student_logits, teacher_logits, labels, temperature=2.0):
        student, teacher = ((x / temperature).log_softmax(-1) for x in (student_logits, teacher_logits.detach()))
        return (
            F.kl_div(teacher, student, reduction="none", log_target=True).sum(-1)[labels != -100].mean()
            * temperature**2
        )


class ByHand(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, target, unused=False, tp_group=None):
        with torch.enable_grad():
            ctx.leaf = logits.detach().requires_grad_()
            ctx.loss = impls.vocab_parallel_cross_entropy(ctx.leaf, target, group=tp_group)
        return -ctx.loss.detach()

    @staticmethod
    def backward(ctx, upstream):
        return *torch.autograd.grad(ctx.loss, ctx.leaf, -upstream), None, None, None


def on_a_mesh(logits, target):
    return impls.mesh_cross_entropy(logits, target)


def by_sequence(logits, target, sp_group):
    return impls.vocab_sequence_parallel_cross_entropy(logits, target, sp_group)


def context_parallel(logits, labels, cp_group):
    totals = torch.stack([F.cross_entropy(logits.movedim(-1, 1), labels, reduction="sum"), (labels != -100).sum()])
    others = totals.detach().clone()
    dist.all_reduce(others, group=cp_group)
    return (others[0] + totals[0] - totals[0].detach()) / others[1]


def forgets_its_group(logits, target, group):
    return F.cross_entropy(logits.movedim(-1, 1), target % logits.shape[-1], reduction="none")


def times_the_world_size(logits, target, group):
    return impls.vocab_parallel_cross_entropy(logits, target, group=group) * dist.get_world_size(group)


def a_tenth_too_much(logits, target):
    return -1.1 * picked(logits, target)


def needs_a_gpu(logits, target, group):
    raise RuntimeError("no kernel for this device")


def clipped_objective(logits, ids, old_logps, advantages, mask):
    return -((picked(logits, ids) - old_logps).exp() * advantages[:, None])[mask].mean()


def dpo_loss(logits, labels, beta=0.1):
    chosen, rejected, *_ = picked(logits, labels).sum(-1)
    return -F.logsigmoid(beta * (chosen - rejected))


def batchmean_kl(student_logits, teacher_logits, labels=None, reduction="batchmean"):
    """Its "mean" is over the classes too, and its "none" has only the kept tokens."""
    terms = F.kl_div(student_logits.log_softmax(-1), teacher_logits.detach().softmax(-1), reduction="none")[
        labels != -100
    ]
    return {"batchmean": terms.sum() / len(terms), "mean": terms.mean(), "sum": terms.sum(), "none": terms}[reduction]


def _unsmoothed(logits, labels):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="none").view(labels.shape)


def smoothing_breaks(logits, labels, label_smoothing=0.0):
    if label_smoothing:
        logits = logits.smoothed(label_smoothing)
    return _unsmoothed(logits, labels)


def smoothing_has_a_wrong_shape(logits, labels, label_smoothing=0.0):
    if label_smoothing:
        return _unsmoothed(logits, labels) + logits.mean(0)
    return _unsmoothed(logits, labels)


def smoothing_is_refused(logits, labels, label_smoothing=0.0):
    if label_smoothing:
        raise ValueError("label smoothing is not supported")
    return _unsmoothed(logits, labels)


def sum_has_a_wrong_shape(logits, labels, reduction="none"):
    losses = _unsmoothed(logits, labels)
    return losses.view(1, 1).sum() if reduction == "sum" else losses.mean() if reduction == "mean" else losses


def bf16_breaks(logits, labels):
    return _unsmoothed(logits.upcast() if logits.dtype == torch.bfloat16 else logits, labels)


def cross_entropy_with_no_minus(logits, labels):
    return -_unsmoothed(logits, labels)
