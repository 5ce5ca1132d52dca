"""The usual faults of a training step, each as the loss whose gradient such a step would compute."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformance.training.declared.batches import IGNORED, Recipe, answers

_PARTS = {"micro": "the micro-batches", "dp": "the dp ranks", "sp": "the sp ranks"}
_ONE_COUNT = "sum the token losses, and divide by the count over all ranks and micro-batches"


@dataclass(frozen=True)
class Fault:
    """A known mistake in a training step, with the report's words for it."""

    cause: str
    advice: str = ""
    is_mean_of_means: bool = False


def of_next_token(
    logits: Tensor, labels: Tensor, drawn: dict[str, Tensor], recipe: Recipe
) -> Iterator[tuple[Fault, Tensor]]:
    """Yield (fault, loss) for each known mistake in a next-token step: the scalar loss that such a step would compute.

    ``logits`` are the unsharded ``[B, S, V]``, ``labels`` the unshifted ``[B, S]``, and ``drawn`` the suite's batch.
    """
    log_probs, length = logits.log_softmax(-1), recipe.positions
    position = torch.arange(length, device=labels.device)

    def shifted(ids: Tensor, by: int) -> Tensor:
        return ids.roll(-by, 1).masked_fill(position >= length - by, IGNORED)

    def losses(target: Tensor) -> Tensor:
        return -log_probs.gather(-1, target.clamp(min=0)[..., None])[..., 0] * (target != IGNORED)

    def mean(target: Tensor) -> Tensor:
        return losses(target).sum() / (target != IGNORED).sum().clamp(min=1)

    target = shifted(labels, 1)
    right, kept = losses(target), target != IGNORED

    def mean_of_means(part: Tensor) -> Tensor:
        counts = torch.bincount(part[kept], minlength=int(part.max()) + 1)
        return (right / counts[part].clamp(min=1)).sum() / len(counts)

    piece = position // (length // (2 * recipe.sp))
    sp_ranks = [piece // 2, torch.minimum(piece, 2 * recipe.sp - 1 - piece)]  # contiguous, and zigzag
    sizes = {"micro": recipe.step.micro_batches, "dp": recipe.dp, "sp": recipe.sp}
    dealt = [{dim: rows.to(labels.device)[:, None] for dim, rows in each.items()} for each in _dealings(recipe)]
    for dims in _combinations(sizes):
        parts = [_numbered(rows | {"sp": sp}, dims, sizes).expand_as(kept) for rows in dealt for sp in sp_ranks]
        yield from ((_mean_of_means(dims), mean_of_means(part)) for part in torch.stack(parts).unique(dim=0))
    if recipe.dp > 1 or sizes["micro"] > 1:
        for rows in dealt:
            for fault, chosen in _left_out(rows, recipe):
                yield fault, (right * chosen).sum() / kept.sum()
                yield fault, (right * chosen).sum() / (kept & chosen).sum().clamp(min=1)
    by_row = mean_of_means(torch.arange(recipe.rows, device=labels.device)[:, None].expand_as(kept))
    yield Fault("a mean over rows of each row's own mean", _ONE_COUNT, is_mean_of_means=True), by_row

    unshifted = Fault("the labels are not shifted", "logits[:, s] predict labels[:, s + 1]")
    yield unshifted, mean(labels)
    yield unshifted, mean(labels.masked_fill(position == length - 1, IGNORED))
    yield Fault("the labels are shifted twice", "the suite's labels are not shifted"), mean(shifted(labels, 2))
    yield Fault("a row's last position is trained on the row's first label"), mean(labels.roll(-1, 1))
    ids = drawn["input_ids"]
    yield Fault("masked tokens are trained on"), mean(shifted(ids, 1))
    yield Fault("prompts are trained on"), mean(shifted(ids.masked_fill(drawn["attention_mask"] == 0, IGNORED), 1))
    yield (
        Fault("masked turns within an answer are trained on"),
        mean(shifted(ids.masked_fill(~answers(labels), IGNORED), 1)),
    )
    yield Fault("real tokens that have the padding's id are masked"), mean(target.masked_fill(target == 0, IGNORED))
    for sp in sp_ranks if recipe.sp > 1 else ():
        lost = Fault("the token at each edge between sp ranks is lost", "shift the labels before splitting them")
        inner = target.masked_fill(sp != sp.roll(-1), IGNORED)
        yield lost, mean(inner)
        yield lost, losses(inner).sum() / kept.sum()


def of_a_function(loss_of: Callable[[Any], Tensor], batch: Any, recipe: Recipe) -> Iterator[tuple[Fault, Tensor]]:
    """Yield (fault, loss) for steps that average ``loss_of`` over micro-batches or dp ranks.

    ``loss_of`` is the user's reference loss of a batch. Yields nothing unless ``batch`` is a dict of tensors with the
    same number of rows, which divide evenly.
    """
    tensors: Any = batch.values() if isinstance(batch, Mapping) else [None]
    if not all(isinstance(each, Tensor) and each.ndim for each in tensors) or len(set(map(len, tensors))) != 1:
        return
    sizes, rows = {"micro": recipe.step.micro_batches, "dp": recipe.dp}, len(next(iter(tensors)))
    if rows % (sizes["micro"] * sizes["dp"]) == 0:
        for dims in _combinations(sizes):
            part = _numbered(next(_dealings(recipe, rows)), dims, sizes)
            means = [loss_of({key: each[part == number] for key, each in batch.items()}) for number in part.unique()]
            fault = Fault(f"the loss is taken of each part's own rows, and averaged over {_words(dims)}")
            yield fault, sum(each for each in means if each.isfinite()) / torch.tensor(len(means))


def _mean_of_means(dims: tuple[str, ...]) -> Fault:
    return Fault(f"a mean of means over {_words(dims)}", _ONE_COUNT, is_mean_of_means=True)


def _words(dims: tuple[str, ...]) -> str:
    return " and ".join(_PARTS[dim] for dim in dims)


def _left_out(rows: dict[str, Tensor], recipe: Recipe) -> Iterator[tuple[Fault, Tensor]]:
    """Yield (fault, mask of the rows trained on) for steps that drop some micro-batches or dp ranks.

    ``rows`` gives each row's micro-batch under "micro", and its rank under "dp".
    """
    last = recipe.step.micro_batches - 1
    if last:
        yield Fault("only the first micro-batch counts"), rows["micro"] == 0
        yield Fault("only the last micro-batch counts"), rows["micro"] == last
    if last > 1:
        yield Fault("the last micro-batch is left out"), rows["micro"] < last
    if recipe.dp > 1:
        yield Fault("only the first dp rank's rows count"), rows["dp"] == 0


def _dealings(recipe: Recipe, rows: int | None = None) -> Iterator[dict[str, Tensor]]:
    """Yield the dp rank and micro-batch of each row of the batch, for the three usual ways to distribute the rows."""
    row, dp, micro = torch.arange(rows or recipe.rows), recipe.dp, recipe.step.micro_batches
    block = row // (len(row) // (dp * micro))
    yield {"dp": block // micro, "micro": block % micro}  # a block for each rank, which it then splits
    yield {"dp": block % dp, "micro": block // dp}  # a micro-batch for each rank in turn, as accelerate does
    yield {"dp": row % dp, "micro": block // dp}  # a row for each rank in turn, as DistributedSampler does


def _combinations(sizes: dict[str, int]) -> Iterator[tuple[str, ...]]:
    """Yield each non-empty combination of the keys of ``sizes`` whose size exceeds 1, the shortest first."""
    dims = [dim for dim, size in sizes.items() if size > 1]
    return (each for count in range(1, len(dims) + 1) for each in itertools.combinations(dims, count))


def _numbered(places: dict[str, Tensor], dims: tuple[str, ...], sizes: dict[str, int]) -> Tensor:
    """Return an id for each token, equal for tokens that have the same index along all of ``dims``.

    ``places`` has each token's dp rank ("dp"), micro-batch ("micro") and any sp rank ("sp"), and ``sizes`` their
    counts.
    """
    part = torch.zeros_like(places["dp"])
    for dim in dims:
        part = part * sizes[dim] + places[dim]
    return part
