"""Custom ops for a softmax over each token's k candidates.

    forward    locate -> gathered or products -> candidate_message -> all-gather -> finish
    backward   gradient -> scattered or product_gradients

Only ``[tokens, k]`` logits exist. They are -inf at padding and at other shards' classes, and the cross-entropy's own
kernels take them as a narrow shard, in which a token's target is its *slot*.
"""

import torch
from torch import Tensor

from impls import kernels
from impls.kernels import backends, headers, native_backend, torch_backend
from impls.kernels.interface import HEADER, LOWEST_ID, working_dtype
from impls.kernels.library import Op, check_memory
from impls.kernels.options import Options, class_ids
from impls.kernels.sparse_interface import NOTHING

PADDING = -1
IGNORED = -2  # the slot of an ignored token; that of a target on another shard is NOTHING


@Op
def locate(candidates: Tensor, target: Tensor, has_target: bool, width: int, options: Options) -> list[Tensor]:
    """Find ``candidates[..., k]`` in this shard of ``width`` classes, and sum up what there is to check about them.

    Returns their columns ``[tokens, k]``, with ``NOTHING`` for all that this rank does not need; each token's slot
    ``[tokens]``; for each token one id for the header, which is out of range if anything about the token is wrong; and
    an fp64 checksum ``[1]`` of the ids, by which the ranks tell whether they hold the same.
    """
    check_memory("candidates", candidates)
    ids, kept = class_ids(candidates).view(-1, candidates.shape[-1]), torch_backend.kept_tokens(target, options)
    has_slot, slot = _slots(ids, target, has_target)
    ordered = ids.sort(-1).values
    extreme = torch.where(
        ordered[:, 0] < PADDING, ordered[:, 0], ordered[:, -1].where(has_slot & ~_repeats(ordered), -1)
    )
    sums = ((ids - PADDING).square().sum(-1) + target.flatten()).where(kept, 0)
    checksum = (sums * torch.arange(1, len(sums) + 1, device=ids.device)).sum(0, keepdim=True) % 2**52

    columns = ids - options.vocab_start
    columns = columns.where((ids != PADDING) & (columns >= 0) & (columns < width) & kept[:, None], NOTHING)
    is_here = columns.gather(-1, slot[:, None])[:, 0] != NOTHING
    return [columns, slot.where(is_here, NOTHING).where(kept, IGNORED), extreme.where(kept, 0), checksum.double()]


@locate.register_fake
def _(candidates: Tensor, target: Tensor, *others: object) -> list[Tensor]:
    tokens, k = target.numel(), candidates.shape[-1]
    return [*map(target.new_empty, [(tokens, k), (tokens,), (tokens,)]), target.new_empty(1, dtype=torch.float64)]


def _slots(ids: Tensor, target: Tensor, has_target: bool) -> tuple[Tensor, Tensor]:
    """Return whether each token's target is among ``ids[tokens, k]``, and where. With no targets, any class will do."""
    is_class = ids != PADDING
    return (is_class & (ids == target.reshape(-1, 1)) if has_target else is_class).max(-1)


def _repeats(ordered: Tensor) -> Tensor:
    return ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] > PADDING)).any(-1)


def of_slots(options: Options) -> Options:
    """Return the options with which the row kernels take ``[tokens, k]`` logits and slots."""
    return options._replace(vocab_start=0, vocab_size=0, ignores=True, ignore_index=IGNORED)


@Op
def candidate_message(
    logits: Tensor, slots: Tensor, reported: Tensor, width: int, temperatures: Tensor | None, options: Options
) -> Tensor:
    """Reduce ``logits[tokens, k]`` to the buffer that this rank all-gathers, with the header of its whole shard.

    The header vouches for the ids ``reported`` and the tokens' ``temperatures``, which are valid at ignored tokens.
    """
    message = kernels.empty_message(slots, options)
    as_given = options._replace(ignores=False, token_temperature=temperatures)
    kernels.write_header(reported, options.vocab_start, width, as_given, message)
    kernels.write_statistics(logits, None, slots, None, of_slots(options), message[HEADER:])
    return message


@candidate_message.register_fake
def _(
    logits: Tensor, slots: Tensor, reported: Tensor, width: int, temperatures: Tensor | None, options: Options
) -> Tensor:
    return kernels.empty_message(slots, options)


@Op
def candidate_results(
    messages: Tensor, candidates: Tensor, target: Tensor, has_target: bool, slots: Tensor, options: Options
) -> Tensor:
    """Merge all ranks' ``candidate_message``, each followed by its checksum, into ``[..., RESULTS]``.

    Bad input raises on every rank if ``options.raises``, and otherwise makes the results NaN.
    """
    messages = messages.view(-1, kernels.message_size(slots, options) + 1)
    differ, messages = (messages[:, -1] != messages[0, -1]).any(), messages[:, :-1].clone().contiguous()
    if options.raises:
        if differ:
            raise ValueError("candidates and target must be the same on every rank of group, with global class ids")
        if messages[0, LOWEST_ID] == -1:
            _raise_if_malformed(candidates.reshape(len(slots), -1), target, has_target, slots != IGNORED)
        headers.check(messages[:, :HEADER].tolist(), None, options, "candidates", "the padding, -1")
    messages[:, LOWEST_ID].masked_fill_(differ, -1)
    of_the_shard = of_slots(options)._replace(vocab_size=options.vocab_size)
    return kernels.finish(messages, slots.view(target.shape), False, of_the_shard)


@candidate_results.register_fake
def _(messages: Tensor, candidates: Tensor, target: Tensor, *others: object) -> Tensor:
    return kernels.empty_results(target)


def _raise_if_malformed(ids: Tensor, target: Tensor, has_target: bool, kept: Tensor) -> None:
    repeats = _repeats(ids.sort(-1).values)
    for token in (kept & (repeats | ~_slots(ids, target, has_target)[0])).nonzero()[:1, 0]:
        where = f"the token at {[int(index) for index in torch.unravel_index(token, target.shape or (1,))]}"
        if repeats[token]:
            classes, counts = ids[token][ids[token] != PADDING].unique(return_counts=True)
            twice = int(classes[counts > 1][0])
            raise ValueError(f"candidates holds class id {twice} twice for {where}: pad a shorter list with -1")
        if not has_target:
            raise ValueError(f"{where} has no candidates: leave it out with mask")
        raise ValueError(
            f"target holds class id {int(target.flatten()[token])} for {where}, which is not among its candidates: "
            "shift them as the labels were shifted, and give a token that was not sampled the target ignore_index"
        )


@Op
def gathered(logits: Tensor, columns: Tensor) -> Tensor:
    """Read ``logits[..., width]`` at ``columns[tokens, k]``, in the working dtype. ``NOTHING`` gives 0."""
    check_memory("the logits", logits)
    out = logits.new_zeros(columns.shape, dtype=working_dtype(logits.dtype))
    if logits.numel():
        index = columns.clamp(min=0).view(*logits.shape[:-1], -1)
        out.copy_(logits.gather(-1, index).view(columns.shape)).masked_fill_(columns == NOTHING, 0)
    return out


@gathered.register_fake
def _(logits: Tensor, columns: Tensor) -> Tensor:
    return logits.new_empty(columns.shape, dtype=working_dtype(logits.dtype))


@Op
def scattered(dlogits: Tensor, columns: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """Return ``[tokens, width]`` zeros, with ``dlogits[tokens, k]`` at ``columns``."""
    size = len(columns) * width
    out = dlogits.new_empty(size + 1, dtype=dtype)  # filtering out NOTHING would be a host sync, so it goes to the end
    native_backend.prefer_huge_pages(out)
    places = columns + width * torch.arange(len(columns), device=columns.device).unsqueeze(-1)
    out.zero_().index_copy_(0, places.masked_fill_(columns == NOTHING, size).flatten(), dlogits.flatten().to(dtype))
    return out[:size].view(len(columns), width)


@scattered.register_fake
def _(dlogits: Tensor, columns: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    return dlogits.new_empty(columns.shape[0], width, dtype=dtype)


@Op
def products(hidden: Tensor, weight: Tensor, bias: Tensor | None, columns: Tensor, backend: str) -> Tensor:
    """Compute the logits of ``hidden[tokens, D]`` at ``columns[tokens, k]`` alone. ``NOTHING`` gives 0."""
    check_memory("the hidden states", hidden)
    check_memory("the weight", weight)
    out = hidden.new_empty(columns.shape, dtype=working_dtype(hidden.dtype))
    if not (out.numel() and len(weight)):
        return out.zero_()
    backends.load_sparse(backend, hidden.device).products(hidden, weight, columns, out)
    return out if bias is None else out.add_(gathered(bias.expand(len(hidden), -1), columns))


@products.register_fake
def _(hidden: Tensor, weight: Tensor, bias: Tensor | None, columns: Tensor, backend: str) -> Tensor:
    return hidden.new_empty(columns.shape, dtype=working_dtype(hidden.dtype))


@Op
def product_gradients(
    hidden: Tensor, weight: Tensor, columns: Tensor, dlogits: Tensor, needs: list[bool], backend: str
) -> list[Tensor]:
    """Backpropagate ``dlogits[tokens, k]`` through ``products``, to the hidden states, the weight and the bias.

    The weight's gradient has the weight's dtype, and the others the working dtype. One not in ``needs`` has size 0.
    """
    check_memory("the hidden states", hidden)
    check_memory("the weight", weight)
    gradients = _empty_gradients(hidden, weight, needs)
    if not (columns.numel() and weight.numel()):
        return [each.zero_() for each in gradients]
    add_up = backends.load_sparse(backend, hidden.device).weighted_rows
    (tokens, k), columns, dlogits = columns.shape, columns.flatten(), dlogits.contiguous().flatten()
    if needs[0]:
        add_up(weight, columns, dlogits, torch.arange(0, tokens * k + 1, k, device=columns.device), gradients[0])
    if needs[1] or needs[2]:
        columns, order = columns.sort(stable=True)
        starts = torch.searchsorted(columns, torch.arange(len(weight) + 1, device=columns.device))
        by_class = (order // k).masked_fill_(columns == NOTHING, NOTHING), dlogits[order], starts
        if needs[1]:
            native_backend.prefer_huge_pages(gradients[1])
            add_up(hidden, *by_class, gradients[1])
        if needs[2]:
            add_up(dlogits.new_ones(1, 1).expand(tokens, 1), *by_class, gradients[2].unsqueeze(1))
    return gradients


@product_gradients.register_fake
def _(
    hidden: Tensor, weight: Tensor, columns: Tensor, dlogits: Tensor, needs: list[bool], backend: str
) -> list[Tensor]:
    return _empty_gradients(hidden, weight, needs)


def _empty_gradients(hidden: Tensor, weight: Tensor, needs: list[bool]) -> list[Tensor]:
    work = working_dtype(hidden.dtype)
    kinds = zip((hidden.shape, weight.shape, weight.shape[:1]), (work, weight.dtype, work), needs, strict=True)
    return [hidden.new_empty(shape if needed else (0,), dtype=dtype) for shape, dtype, needed in kinds]
