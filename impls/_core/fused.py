"""The losses that are fused with a linear head, after ``prologue.prepare`` has checked their arguments.

Each leaves the ignored tokens out, computes the others' results in the way that ``call.schedule`` says, hands those to
an autograd function, and puts per-token outputs back in their places.
"""

import torch
from torch import Tensor

from impls import kernels
from impls._core import distillation_chunks, linear_chunks, linear_tiles
from impls._core.arguments import LinearInputs, constant
from impls._core.linear_agreement import first_all_gather
from impls._core.linear_autograd import SinglePass, TiledLogProbs, TiledLoss, flattened
from impls._core.logits_autograd import Outputs, with_predictions
from impls._core.prologue import Call, Head
from impls.kernels import checksums
from impls.kernels.interface import RESULTS
from impls.kernels.options import for_tokens


def cross_entropy(head: Head, whole: Call) -> Outputs:
    """Compute a linear head's cross-entropy, a scalar or ``[...]``, and any predictions."""
    inputs, call, places = _without_ignored(head, whole)
    if call.schedule.single_pass:
        loop = flattened(*inputs), call.target.flatten(), _needs(inputs), call.schedule, call.options
        results, *made = linear_chunks.linear_single_pass(*loop)
        results = results.view(*call.target.shape, RESULTS)
        loss = SinglePass.apply(*inputs, call, results, *made)
    else:
        results, *kept = by_tiles(inputs, call)
        loss = TiledLoss.apply(*inputs, call, results, *kept)
    return _with_ignored(with_predictions([loss], results, call.options), places, whole)


def log_probs(head: Head, whole: Call) -> Outputs:
    """Compute a linear head's log-probs of the targets, its entropy and any predictions, each ``[...]``."""
    inputs, call, places = _without_ignored(head, whole)
    results, *kept = by_tiles(inputs, call)
    both = TiledLogProbs.apply(*inputs, call, results, *kept)
    return _with_ignored(with_predictions(both, results, call.options), places, whole)


def divergence(head: Head, whole: Call) -> Tensor:
    """Compute the divergence between a student's linear head and its teacher's: a scalar, or ``[...]``."""
    assert head.teacher is not None
    inputs, call, places = _without_ignored(head, whole)
    teacher = LinearInputs(
        hidden=_select(constant(head.teacher.hidden), places),
        weight=constant(head.teacher.weight),
        bias=None if head.teacher.bias is None else constant(head.teacher.bias),
    )
    if call.schedule.single_pass:
        loop = flattened(*inputs), flattened(*teacher), call.target.flatten(), _needs(inputs)
        return SinglePass.apply(
            *inputs, call, *distillation_chunks.pairs_single_pass(*loop, call.schedule, call.options)
        )
    return _with_ignored((distillation_chunks.Recomputed.apply(*inputs, teacher, call),), places, whole)[0]


def by_tiles(inputs: LinearInputs, call: Call) -> list[Tensor]:
    """Return each token's results, with one all-gather, and then the logits that are kept for backward."""
    message, *kept = linear_tiles.tile_message(flattened(*inputs), call.target.flatten(), call.schedule, call.options)
    messages = first_all_gather(message, call.target.numel(), call.schedule, call.groups, call.options)
    return [kernels.finish(messages, call.target, call.options), *kept]


def _needs(inputs: LinearInputs) -> list[bool]:
    return [each is not None and each.requires_grad for each in inputs]


def _without_ignored(head: Head, call: Call) -> tuple[LinearInputs, Call, Tensor | None]:
    """Keep the ignored tokens from affecting any gradient: drop them if the schedule says so, or else zero them.

    Returns the head's inputs and ``call`` for the tokens that remain, and their flat indices, or None if all do.
    """
    hidden, target, options, places = head.rows, call.target, call.options, None
    if call.schedule.skips_ignored:
        found = (target.flatten() != options.ignore_index).nonzero().flatten()
        if len(found) < target.numel():
            places, options = found, checksums.including(for_tokens(options, found), found.double())  # to be compared
            call = call._replace(target=target.flatten()[found], options=options)
    elif options.ignores and torch.is_grad_enabled():  # the logits' gradient is 0 there, but 0 times NaN is NaN
        hidden = torch.where((target != options.ignore_index).unsqueeze(-1), hidden, 0)
    return LinearInputs(_select(hidden, places), head.weight, head.bias), call, places


def _select(hidden: Tensor, places: Tensor | None) -> Tensor:
    """Return the rows of ``hidden[..., D]`` at the flat indices ``places``, or with None all of it."""
    if places is None:
        return hidden
    return hidden.reshape(hidden.shape[:-1].numel(), hidden.shape[-1]).index_select(0, places)


def _with_ignored(outputs: Outputs, places: Tensor | None, call: Call) -> Outputs:
    """Give each per-token output the target's shape again. A dropped token has 0, or the prediction -1."""
    if places is None:
        return outputs
    # No view is returned: FSDP2 loses its hook if one is changed.
    return tuple(
        each.new_full(call.target.shape, 0 if each.is_floating_point() else -1).put(places, each) if each.ndim else each
        for each in outputs
    )
