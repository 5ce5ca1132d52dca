"""Cross-entropy of a linear layer's output, which is never held whole."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from impls import first_order, groups, kernels, linear_autograd, logits_autograd, shard, validation
from impls.kernels.interface import working_dtype
from impls.linear_chunks import Head
from impls.options import Options, check_integer
from impls.shard import ClassShard


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    group: ProcessGroup | None = None,
    bias: Tensor | None = None,
    chunk_size: int = 512,
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "none",
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    validate: bool = False,
    backend: str = "auto",
) -> Tensor:
    """``F.cross_entropy(F.linear(hidden, weight, bias), target)``, with ``chunk_size`` rows of logits at a time.

    With a group, forward has one all-gather for all chunks together, and backward one all-reduce of the
    hidden gradient. Backward recomputes the chunks, except that a mean or sum with no group makes its
    gradients during forward. The products of a frozen input are skipped.

    Args:
        hidden: ``[..., D]``, the same on every rank.
        weight: ``[width, D]``, this rank's classes. Under autocast its dtype may differ from ``hidden``'s.
        target: ``[...]``, global class ids.
        group: the ranks that share the vocabulary, or None if the weight is whole.
        bias: ``[width]``.

    The other arguments, the result and the errors are those of ``vocab_parallel_cross_entropy``.
    """
    ranks = groups.explicit(group)
    options = Options(
        label_smoothing, class_weight, ignore_index, reduction, vocab_size, temperature, softcap, z_loss, backend
    )

    def check() -> dict[str, object]:
        linear_autograd.check_head(hidden, weight, bias, target, chunk_size)
        check_integer("vocab_start", vocab_start)
        options.check(hidden, None if ranks else len(weight))
        needs_grad = hidden.requires_grad and torch.is_grad_enabled()
        return {"hidden's shape": list(hidden.shape), "hidden.requires_grad": needs_grad, "target": target}

    target = validation.agree(check, options, ranks if validate else (), hidden, target)
    start = groups.shard_start(ranks, len(weight), vocab_start)
    mine = shard.describe(target.flatten(), options, ranks, start, len(weight))
    arguments = (hidden, weight, bias, mine, chunk_size, validate or hidden.is_cpu)
    trains = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (hidden, weight, bias))
    if trains and reduction != "none" and not ranks and not torch.compiler.is_compiling():
        loss = shard.reduce(_SummedAtOnce.apply(*arguments), mine)
    else:
        loss = shard.reduce(_Recomputed.apply(*arguments).view(target.shape), mine)
    return loss.to(working_dtype(hidden.dtype))


class _Recomputed(torch.autograd.Function):
    """Per-token losses: four matrix products."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, mine: ClassShard, chunk_size: int, loud: bool
    ) -> Tensor:
        rows, classes = linear_autograd.forward(ctx, hidden, weight, bias, mine, chunk_size, loud)
        loss = mine.loss(rows, classes)
        linear_autograd.save(ctx, hidden, weight, bias, mine, rows.peak, mine.slopes(loss))
        return loss.value

    @staticmethod
    @first_order.backward
    def backward(ctx: Any, saved: tuple[Any, ...], upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *linear_autograd.backward(ctx, saved, list(ctx.needs_input_grad[:3]), upstream), None, None, None


class _SummedAtOnce(torch.autograd.Function):
    """Their sum, on one rank: three products, as its gradient is known but for a factor once a chunk is."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, mine: ClassShard, chunk_size: int, loud: bool
    ) -> Tensor:
        needs, dtype = ctx.needs_input_grad[:3], linear_autograd.product_dtype(hidden)
        head = Head(linear_autograd.flat(hidden), weight, bias, dtype, chunk_size, needs)
        total = hidden.new_zeros((), dtype=torch.float64)
        for tokens, logits in head.chunks():
            part = mine.tokens(tokens)
            rows, classes = logits_autograd.merged_rows(logits, part, loud)
            loss = part.loss(rows, classes)
            total += loss.value.sum()
            arguments: Any = (logits, *part.tensors(), *part.settings(), rows.peak, part.slopes(loss), True)
            head.accumulate(tokens, kernels.gradient(*arguments, overwrite=True))
        defined = mine.token_weights().any() | (mine.options.reduction == "sum")
        ctx.save_for_backward(hidden, weight, bias, defined, *head.gradients)
        ctx.likes = [
            (t.shape, t.dtype) if t is not None and need else None
            for t, need in zip((hidden, weight, bias), needs, strict=True)
        ]
        return total

    @staticmethod
    @first_order.backward
    def backward(ctx: Any, saved: tuple[Any, ...], upstream: Tensor) -> tuple[Tensor | None, ...]:
        defined, *sums = saved[3:]
        upstream = torch.where(defined, upstream, 0)  # a mean over no tokens sends an infinite one
        grads = [
            like and (grad * upstream).view(like[0]).to(like[1]) for grad, like in zip(sums, ctx.likes, strict=True)
        ]
        return *grads, None, None, None
