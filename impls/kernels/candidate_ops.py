"""Custom ops for a softmax over each token's *candidates*: the k classes that sampling kept.

    forward    locate -> gathered or products -> candidate_message -> all-gather -> finish
    backward   gradient -> scattered or product_gradients

Only ``[tokens, k]`` logits exist. They are -inf at padding and at other shards' classes, and the cross-entropy's own
kernels take them as a narrow shard, in which a token's target is its *slot*, its index among the k. A candidate's
*column* is its index in this rank's shard, or ``NOTHING`` if this rank does not need it.
"""

import torch
from torch import Tensor

from impls import kernels
from impls.kernels import backends, checksums, headers, native_backend
from impls.kernels.candidate_interface import IGNORED, PADDING
from impls.kernels.interface import HEADER, LOWEST_ID, STATISTICS, TOP, working_dtype
from impls.kernels.library import Op, check_memory, shape_preserving_op
from impls.kernels.options import Options, class_ids
from impls.kernels.sparse_interface import NOTHING
from impls.kernels.torch_candidates import find_target
from impls.kernels.torch_top_k import has_repeats


@Op
def locate(candidates: Tensor, target: Tensor, has_target: bool, width: int, options: Options) -> list[Tensor]:
    """Find ``candidates[..., k]`` in this shard of ``width`` classes.

    Returns their columns ``[tokens, k]``; each token's slot ``[tokens]``, which is ``NOTHING`` if another rank holds
    the target and ``IGNORED`` for an ignored token; and this rank's header, by which the ranks find out whether the
    candidates are valid and the same on all. Without ``has_target``, the first candidate serves as the target.
    """
    check_memory("candidates", candidates)
    ids, header = class_ids(candidates).view(-1, candidates.shape[-1]), _empty_header(target)
    backend = backends.load_candidates(options.backend, ids.device)
    located = backend.locate(ids, ids.sort(-1).values, target.contiguous(), has_target, width, options)
    as_reported = checksums.of_reported_ids(options, located.checksum)
    kernels.write_header(located.reported, options.vocab_start, width, as_reported, header)
    return [located.columns, located.slots, header]


@locate.register_fake
def _(candidates: Tensor, target: Tensor, *others: object) -> list[Tensor]:
    tokens = target.numel()
    return [target.new_empty(tokens, candidates.shape[-1]), target.new_empty(tokens), _empty_header(target)]


def _empty_header(like: Tensor) -> Tensor:
    return like.new_empty(HEADER, dtype=torch.float64)


def of_slots(options: Options) -> Options:
    """Return ``options`` for running the cross-entropy's kernels on ``[tokens, k]`` logits, with slots as targets."""
    return options._replace(vocab_start=0, vocab_size=0, ignores=True, ignore_index=IGNORED)


@Op
def candidate_message(
    logits: Tensor, slots: Tensor, header: Tensor, likeliest: Tensor | None, options: Options
) -> Tensor:
    """Reduce ``logits[tokens, k]`` to the buffer that this rank all-gathers, which starts with ``header``.

    ``likeliest[tokens, 2]`` has the statistics TOP and LIKELIEST.
    """
    message = kernels.empty_message(slots)
    message[:HEADER] = header
    kernels.write_statistics(logits, None, slots, None, of_slots(options), message[HEADER:])
    if likeliest is not None:
        message[HEADER:].view(len(slots), STATISTICS)[:, TOP:] = likeliest
    return message


@candidate_message.register_fake
def _(logits: Tensor, slots: Tensor, *others: object) -> Tensor:
    return kernels.empty_message(slots)


@shape_preserving_op
def check_candidates(
    messages: Tensor, candidates: Tensor, target: Tensor, has_target: bool, slots: Tensor, options: Options
) -> Tensor:
    """Return a copy of all ranks' gathered ``messages``, or raise if they show bad input, naming the token if known."""
    gathered = messages.view(-1, kernels.message_size(slots))[:, :HEADER].tolist()
    if any(header[LOWEST_ID] == -1 for header in gathered):
        _raise_if_malformed(class_ids(candidates).view(len(slots), -1), target, has_target, slots != IGNORED)
        raise ValueError(f"candidates and target must be the same on every rank of group. {headers.WRONG_GROUP}")
    headers.check(gathered, None, options, headers.CANDIDATES)
    return messages.clone()


def _raise_if_malformed(ids: Tensor, target: Tensor, has_target: bool, kept: Tensor) -> None:
    repeats = has_repeats(ids.sort(-1).values)
    for token in (kept & (repeats | ~find_target(ids, target, has_target)[0])).nonzero()[:1, 0]:
        where = f"the token at {[int(index) for index in torch.unravel_index(token, target.shape or (1,))]}"
        if repeats[token]:
            classes, counts = ids[token][ids[token] != PADDING].unique(return_counts=True)
            twice = int(classes[counts > 1][0])
            raise ValueError(f"candidates holds class id {twice} twice for {where}: pad a shorter list with -1")
        if not has_target:
            raise ValueError(f"{where} has no candidates: leave it out with mask")
        raise ValueError(
            f"target holds class id {int(target.flatten()[token])} for {where}, which is not among its candidates: "
            "they are global class ids, the same on every rank, shifted as the labels were. Give a token that was not "
            "sampled the target ignore_index"
        )


@Op
def gathered(logits: Tensor, columns: Tensor, options: Options) -> Tensor:
    """Read ``logits[..., width]`` at ``columns[tokens, k]``, as fp32 or fp64. ``NOTHING`` gives 0."""
    out = logits.new_empty(columns.shape, dtype=working_dtype(logits.dtype))
    if not logits.numel():
        return out.zero_()
    rows = kernels.as_rows(logits, None, of_slots(options)).logits
    backends.load_candidates(options.backend, logits.device).gather(rows, columns, out)
    return out


@gathered.register_fake
def _(logits: Tensor, columns: Tensor, options: Options) -> Tensor:
    return logits.new_empty(columns.shape, dtype=working_dtype(logits.dtype))


@Op
def scattered(dlogits: Tensor, columns: Tensor, width: int, dtype: torch.dtype, backend: str) -> Tensor:
    """Return ``[tokens, width]`` zeros, with ``dlogits[tokens, k]`` at ``columns``."""
    size = len(columns) * width
    out = dlogits.new_empty(size + 1, dtype=dtype)
    native_backend.prefer_huge_pages(out)
    backends.load_candidates(backend, out.device).scatter(dlogits.contiguous(), columns, width, out.zero_())
    return out[:size].view(len(columns), width)


@scattered.register_fake
def _(dlogits: Tensor, columns: Tensor, width: int, dtype: torch.dtype, backend: str) -> Tensor:
    return dlogits.new_empty(columns.shape[0], width, dtype=dtype)


@Op
def products(hidden: Tensor, weight: Tensor, bias: Tensor | None, columns: Tensor, options: Options) -> Tensor:
    """Compute the logits of ``hidden[tokens, D]`` at ``columns[tokens, k]`` alone. ``NOTHING`` gives 0."""
    check_memory("the hidden states", hidden)
    check_memory("the weight", weight)
    out = hidden.new_empty(columns.shape, dtype=working_dtype(hidden.dtype))
    if not (out.numel() and len(weight)):
        return out.zero_()
    backends.load_sparse(options.backend, hidden.device).products(hidden, weight, columns, out)
    return out if bias is None else out.add_(gathered(bias.expand(len(hidden), -1), columns, options))


@products.register_fake
def _(hidden: Tensor, weight: Tensor, bias: Tensor | None, columns: Tensor, options: Options) -> Tensor:
    return hidden.new_empty(columns.shape, dtype=working_dtype(hidden.dtype))


@Op
def product_gradients(
    hidden: Tensor, weight: Tensor, columns: Tensor, dlogits: Tensor, needs: list[bool], backend: str
) -> list[Tensor]:
    """Backpropagate ``dlogits[tokens, k]`` through ``products``, to the hidden states, the weight and the bias.

    The weight's gradient has the weight's dtype, and the others fp32 or fp64. One not in ``needs`` has size 0.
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
