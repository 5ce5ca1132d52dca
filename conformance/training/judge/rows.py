"""Which rows of data each micro-batch has, and whether two runs read the same ones, however they pad or pack them."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from conformance.report.model import Explanation
from conformance.training.recorder.records import PassRecord
from conformance.training.recorder.steps import Step

SAME_DATA = (
    "Give both the same global batch at each step: in one order, prepared alike, and with each rank taking its part. "
    "A distributed sampler shuffles in its own way unless it has shuffle=False"
)


@dataclass(frozen=True)
class MicroBatch:
    rank: int
    index: int  # among that rank's in the step
    record: PassRecord
    rows: list[Hashable]  # the same for equal rows, and () for one that is all padding
    real: Tensor | None  # [row, position]: false at padding
    is_borrowed: bool = False  # whether it is a later pipeline stage, whose rows are known from the first


class Rows:
    """The rows of two runs. Tokens are compared without their padding, and other inputs by a sketch of their values."""

    def __init__(self, reference: list[Step], candidate: list[Step]) -> None:
        self._reference, self._candidate = reference, candidate
        kinds = {record.kind for step in reference for rank in step.ranks for record in rank.passes}
        self._kind = "tokens" if "tokens" in kinds else "values"
        self._closeness = 1e-4 if {step.coarsest_precision for step in reference + candidate} == {"fp32"} else 0.02

    @cached_property
    def _padding(self) -> Tensor:
        pads = [token for run in (self._reference, self._candidate) for token in _padding(run)]
        return torch.tensor(pads, dtype=torch.int64)

    @cached_property
    def _trained_on(self) -> set[Hashable]:
        """The rows of either run, but for those of a pass whose gradient was cleared."""
        passes = (
            (step, one) for step in self._reference + self._candidate for rank in step.ranks for one in rank.passes
        )
        kept = (step.store.load(one.inputs) for step, one in passes if one.kind == self._kind and not one.is_cleared)
        return {row for inputs in kept for row in self._read(inputs)[0]}

    def _is_dry_run(self, step: Step, record: PassRecord) -> bool:
        """Return whether a pass only tried the model out, on rows of its own, as OLMo-core does before it trains."""
        return record.is_cleared and self._trained_on.isdisjoint(self._read(step.store.load(record.inputs))[0])

    @cached_property
    def _known(self) -> Tensor:
        return torch.cat([torch.empty(0), *_inputs(self._reference, "values")])

    def micro_batches(self, step: Step) -> list[MicroBatch]:
        found: dict[int, list[MicroBatch]] = defaultdict(list)
        for rank in step.ranks:
            passes = (one for one in rank.passes if one.kind == self._kind and not self._is_dry_run(step, one))
            for index, record in enumerate(passes):
                found[rank.rank].append(
                    MicroBatch(rank.rank, index, record, *self._read(step.store.load(record.inputs)))
                )
        first, *others = [*found.values()] or [[]]
        if all([batch.rows for batch in other] == [batch.rows for batch in first] for other in others):
            for rank in (rank for rank in step.ranks if rank.rank not in found and len(rank.passes) == len(first)):
                for batch, record in zip(first, rank.passes, strict=True):
                    found[rank.rank].append(MicroBatch(rank.rank, batch.index, record, batch.rows, batch.real, True))
        return [batch for batches in found.values() for batch in batches]

    def compare(self, got: Step, right: Step) -> Explanation | str | None:
        """Return a fault if ``got`` repeats or drops the reference's rows, a text if it has others, and else None."""
        by_rank, theirs = self._by_rank(got), self._all(right)
        if not by_rank or not theirs:
            return None
        ours = Counter(_nearest(self._all(got).elements(), theirs))
        foreign = ours.keys() - theirs.keys()
        if not foreign:
            idle = self._idle(right)
            needed = Counter({row: count for row, count in theirs.items() if row not in idle})
            return _repeated_or_dropped(ours, needed, by_rank)
        if self._kind == "tokens" and _has_same_tokens(ours, theirs):
            return None
        homes = {row: step.number for step in reversed(self._reference) for row in self._all(step)}
        count = f"{len(foreign)} of its {len(ours)} rows"
        if got.number > 1 and foreign <= homes.keys():
            numbers = sorted({homes[row] for row in foreign})
            cause = "rows of an earlier step are repeated" if numbers[0] < got.number else "rows are skipped"
            return Explanation(cause, f"{cause}: {count} are the reference's of step {', '.join(map(str, numbers))}")
        return f"{count} are not among the {len(theirs)} that the reference has in that step"

    def _read(self, inputs: Tensor) -> tuple[list[Hashable], Tensor | None]:
        if self._kind == "tokens":
            real = ~torch.isin(inputs, self._padding)
            return [tuple(row[kept].tolist()) for row, kept in zip(inputs, real, strict=True)], real
        rows: list[Hashable] = []
        for sketch in inputs:
            distance, index = (self._known - sketch).norm(dim=1).min(0) if len(self._known) else (math.inf, 0)
            rows.append(int(index) if distance <= self._closeness * sketch.norm() else str(sketch.tolist()))
        return rows, None

    def _idle(self, step: Step) -> set[Hashable]:
        """Return the rows that are seen to get no gradient, and so may be dropped or repeated."""
        idle, learning = set[Hashable](), set[Hashable]()
        for batch in self.micro_batches(step):
            sketches = step.store.load(batch.record.backward).transpose(0, 1)
            for row, sketch in zip(batch.rows, sketches, strict=False):
                (learning if sketch.isnan().all() or sketch.nan_to_num().any() else idle).add(row)
        return idle - learning

    def _by_rank(self, step: Step) -> dict[int, Counter[Hashable]]:
        found: dict[int, Counter[Hashable]] = defaultdict(Counter)
        for batch in (batch for batch in self.micro_batches(step) if not batch.is_borrowed):
            found[batch.rank].update(row for row in batch.rows if row != ())
        return found

    def _all(self, step: Step) -> Counter[Hashable]:
        return sum(self._by_rank(step).values(), Counter())


def _inputs(run: list[Step], kind: str) -> list[Tensor]:
    passes = ((step, record) for step in run for rank in step.ranks for record in rank.passes)
    return [step.store.load(record.inputs) for step, record in passes if record.kind == kind]


def _padding(run: list[Step]) -> Iterator[int]:
    """Yield, for each end of the rows, the token that most often stands twice there. A real one does no harm."""
    for outer, inner in ((0, 1), (-1, -2)):
        votes = Counter[int]()
        for tokens in (tokens for tokens in _inputs(run, "tokens") if tokens.shape[1] > 1):
            votes.update(tokens[tokens[:, outer] == tokens[:, inner], outer].tolist())
        yield from (token for token, _ in votes.most_common(1))


def _nearest(rows: Iterator[Hashable], theirs: Counter[Hashable]) -> Iterator[Hashable]:
    """Yield each row, or the one of ``theirs`` with one token more or less: a shift cuts only unpadded rows short."""
    shortened = {row[:-1]: row for row in theirs if isinstance(row, tuple) and len(row) > 1}
    for row in rows:
        if row in theirs or not isinstance(row, tuple):
            yield row
        else:
            yield row[:-1] if row[:-1] in theirs else shortened.get(row, row)


def _repeated_or_dropped(
    ours: Counter[Hashable], theirs: Counter[Hashable], by_rank: dict[int, Counter[Hashable]]
) -> Explanation | None:
    """Return the fault in how often ``ours`` has each row, unless it has all equally often, as with tensor ranks."""
    dropped = theirs.keys() - ours.keys()
    if dropped:
        fact = f"{len(dropped)} of the reference's {len(theirs)} rows reach no rank"
        first, *others = by_rank.values()
        if others and all(other == first for other in others):
            return Explanation("the ranks got the same rows", f"all {len(by_rank)} ranks got the same rows, and {fact}")
        return Explanation("rows were dropped", f"rows were dropped: {fact}")
    times = Counter(ours[row] / theirs[row] for row in theirs)
    if len(times) > 1:
        fact = (
            f"{len(theirs) - times[min(times)]} of the reference's {len(theirs)} rows are read more often than the rest"
        )
        return Explanation("rows are repeated", f"rows are repeated: {fact}")
    return None


def _has_same_tokens(ours: Counter[Hashable], theirs: Counter[Hashable]) -> bool:
    """Return whether two sets of rows are the same text, cut differently: packed, or split along the sequence.

    Each row may differ by one token, for a shift. Ranks may repeat each other, as under tensor parallelism.
    """
    bags = [Counter(token for row in rows.elements() for token in row) for rows in (ours, theirs)]  # type: ignore[attr-defined]
    (small, few), (large, many) = sorted(zip(bags, (ours, theirs), strict=True), key=lambda pair: pair[0].total())
    repeats = round(large.total() / small.total())
    difference = sum(abs(large[token] / repeats - small[token]) for token in large.keys() | small.keys())
    return difference <= min(max(few.total(), many.total() / repeats), small.total() / 4)
