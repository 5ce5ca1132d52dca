"""The losses that are fused with a linear head, after ``prologue.prepare`` has checked their arguments.

Each leaves the ignored tokens out, runs the autograd function that ``call.schedule`` asks for, and puts per-token
results back in their places. Those functions are in ``linear_chunks.py`` and ``distillation_chunks.py``.
"""

import torch
from torch import Tensor

from impls._core import distillation_chunks, linear_chunks
from impls._core.arguments import LinearInputs, constant
from impls._core.prologue import Call, Head
from impls.kernels import checksums
from impls.kernels.options import for_tokens


def cross_entropy(head: Head, call: Call) -> Tensor:
    """Compute the cross-entropy of a linear head: a scalar, or ``[...]`` with the reduction "none"."""
    hidden, kept_call, kept = _without_ignored(head.rows, call)
    function = linear_chunks.SinglePass if call.schedule.single_pass else linear_chunks.Recomputed
    return _with_ignored(function.apply(hidden, head.weight, head.bias, kept_call), kept, call)


def log_probs(head: Head, call: Call) -> tuple[Tensor, Tensor]:
    """Compute the targets' log-probs and the entropy of a linear head, each ``[...]``."""
    hidden, kept_call, kept = _without_ignored(head.rows, call)
    of_targets, entropy = linear_chunks.LogProbs.apply(hidden, head.weight, head.bias, kept_call)
    return _with_ignored(of_targets, kept, call), _with_ignored(entropy, kept, call)


def divergence(head: Head, call: Call) -> Tensor:
    """Compute the divergence between a student's linear head and its teacher's: a scalar, or ``[...]``."""
    assert head.teacher is not None
    hidden, kept_call, kept = _without_ignored(head.rows, call)
    teacher = LinearInputs(
        hidden=_select(constant(head.teacher.hidden), kept),
        weight=constant(head.teacher.weight),
        bias=None if head.teacher.bias is None else constant(head.teacher.bias),
    )
    function = distillation_chunks.SinglePass if call.schedule.single_pass else distillation_chunks.Recomputed
    return _with_ignored(function.apply(hidden, head.weight, head.bias, teacher, kept_call), kept, call)


def _without_ignored(hidden: Tensor, call: Call) -> tuple[Tensor, Call, Tensor | None]:
    """Keep the ignored tokens from affecting any gradient: drop them if the schedule says so, or else zero them.

    Returns ``hidden`` and ``call`` for the tokens that remain, and those tokens' flat indices, or None if all do.
    """
    target, options = call.target, call.options
    if not call.schedule.skips_ignored:
        if options.ignores and torch.is_grad_enabled():  # the logits' gradient is 0 there, but 0 times NaN is NaN
            hidden = torch.where((target != options.ignore_index).unsqueeze(-1), hidden, 0)
        return hidden, call, None
    kept = (target.flatten() != options.ignore_index).nonzero().flatten()
    if len(kept) == target.numel():
        return hidden, call, None
    options = checksums.including(for_tokens(options, kept), kept.double())  # the ranks compare which tokens they kept
    return _select(hidden, kept), call._replace(target=target.flatten()[kept], options=options), kept


def _select(hidden: Tensor, kept: Tensor | None) -> Tensor:
    """Return the rows of ``hidden[..., D]`` at the flat indices ``kept``, or with None all of it."""
    return hidden if kept is None else hidden.reshape(hidden.shape[:-1].numel(), hidden.shape[-1]).index_select(0, kept)


def _with_ignored(result: Tensor, kept: Tensor | None, call: Call) -> Tensor:
    """Give a per-token result the target's shape again, with 0 for the tokens that were dropped."""
    if kept is None or call.options.reduction != "none":
        return result
    return result.new_zeros(call.target.shape).put(kept, result)  # no view: FSDP2 loses its hook if one is changed
