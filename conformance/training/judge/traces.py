"""Comparing two runs' activations and their gradients, module by module, on the rows that they have in common."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from conformance.training.judge.gaps import Gap
from conformance.training.judge.rows import MicroBatch, Rows
from conformance.training.recorder.steps import Step


@dataclass(frozen=True)
class RowWeight:
    """How much one row counts in the loss, by its gradient at the model's output."""

    rank: int
    micro_batch: int
    row: int
    tokens: int  # that have a gradient
    gap: Gap  # from the reference's gradient of that row; empty if that has no such row


@dataclass
class Trace:
    """The gaps at each point that both runs watched, in the order of the forward."""

    forward: dict[str, Gap] = field(default_factory=dict)
    backward: dict[str, Gap] = field(default_factory=dict)  # once each row's weight in the loss is divided out
    output: str | None = None  # the reference's last point
    weights: list[RowWeight] = field(default_factory=list)


@dataclass(frozen=True)
class _Row:
    batch: MicroBatch
    index: int
    tables: tuple[Tensor, Tensor]  # forward and backward, [point, row, position, number]

    def sketches(self, points: list[int]) -> tuple[Tensor, Tensor]:
        """Return the row's sketches and their gradients' at these points, without padding, as [point, number]."""
        real = self.batch.real
        has_mask = real is not None and real.shape == self.tables[0].shape[1:3]
        kept = real[self.index] if real is not None and has_mask else slice(None)
        forward, backward = (table[:, self.index][points][:, kept].flatten(1).double() for table in self.tables)
        return forward, backward


def compare(got: Step, right: Step, rows: Rows) -> Trace:
    order = list(dict.fromkeys(point for batch in rows.micro_batches(right) for point in batch.record.points))
    place = {point: index for index, point in enumerate(order)}
    theirs: dict[Hashable, dict[int, _Row]] = defaultdict(dict)  # by row, one for each pipeline stage
    for key, row in _rows(right, rows):
        theirs[key].setdefault(hash(tuple(row.batch.record.points)), row)
    sums = torch.zeros(2, len(order), 3, dtype=torch.float64)
    weights: dict[tuple[int, int, int, int], Gap] = {}  # by the point that they are taken at, rank, micro-batch and row
    shared: dict[tuple[int, int], tuple[list[int], list[int], Tensor]] = {}
    own_rows = list(_rows(got, rows))
    for key, row in own_rows:
        for other in theirs.get(key, {}).values():
            pair = id(row.batch), id(other.batch)
            if pair not in shared:
                shared[pair] = _shared_points(row.batch, other.batch, place)
            here, there, places = shared[pair]
            (forward, backward), (right_forward, right_backward) = row.sketches(here), other.sketches(there)
            if not here or forward.shape != right_forward.shape:
                continue
            sums[0, places] += _sums(forward, right_forward)
            has_both = ~(backward.isnan().all(1) | right_backward.isnan().all(1))
            if has_both.any():
                backward, right_backward, places = backward[has_both], right_backward[has_both], places[has_both]
                top = Gap(*_sums(backward[-1:], right_backward[-1:])[0].tolist())
                weights[int(places[-1]), row.batch.rank, row.batch.index, row.index] = top
                if top.rr and top.factor:
                    sums[1, places] += _sums(backward / top.factor, right_backward)
    forward_gaps, backward_gaps = (
        {point: Gap(*row) for point, row in zip(order, table.tolist(), strict=True) if row[0]} for table in sums
    )
    trace = Trace(forward_gaps, backward_gaps, order[-1] if order else None)
    if weights:
        last = max(weights)[0]
        for row in (row for _, row in own_rows if order[last] in row.batch.record.points):
            gradient = row.tables[1][row.batch.record.points.index(order[last]), row.index]
            where = row.batch.rank, row.batch.index, row.index
            trace.weights.append(RowWeight(*where, int(gradient.any(1).sum()), weights.get((last, *where), Gap())))
    return trace


def module_of(point: str) -> str:
    return point.rsplit(" ", 2)[0]


def _rows(step: Step, rows: Rows) -> Iterator[tuple[Hashable, _Row]]:
    for batch in rows.micro_batches(step):
        tables = step.store.load(batch.record.forward), step.store.load(batch.record.backward)
        if tables[0].shape[1] == len(batch.rows):
            yield from ((key, _Row(batch, index, tables)) for index, key in enumerate(batch.rows) if key != ())


def _shared_points(ours: MicroBatch, theirs: MicroBatch, place: dict[str, int]) -> tuple[list[int], list[int], Tensor]:
    """Return the points that both watched at one width, as indices into ours, into theirs, and into all points."""
    own = {pair: index for index, pair in enumerate(zip(ours.record.points, ours.record.widths, strict=True))}
    pairs = list(zip(theirs.record.points, theirs.record.widths, strict=True))
    there = [index for index, pair in enumerate(pairs) if pair in own]
    return [own[pairs[i]] for i in there], there, torch.tensor([place[pairs[i][0]] for i in there], dtype=torch.int64)


def _sums(got: Tensor, right: Tensor) -> Tensor:
    """Return the fields of a ``Gap`` for each point. What is not finite in the reference is left out."""
    difference, right = (values.where(right.isfinite(), 0) for values in (got - right, right))
    return torch.stack([right * right, difference * right, difference * difference], 1).sum(2)
