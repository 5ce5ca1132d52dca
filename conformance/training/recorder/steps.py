"""Reading a run: each step with all its ranks, and any region of a tensor from the shards that they wrote."""

import itertools
import math
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import records
from .plan import ROUNDOFFS
from .records import ParameterRecord, Piece, RankRecord, Region
from .store import Store


@dataclass
class Copy:
    """One copy of one region of a tensor: a rank's piece, or the pieces of several ranks that add up to it."""

    pieces: list[Piece]

    @property
    def region(self) -> Region:
        return self.pieces[0].region

    @property
    def rank(self) -> int:
        return self.pieces[0].ranks[0]

    @property
    def content(self) -> str:
        """A text that is the same for two copies only if they have the same values in the same region."""
        return str([(piece.digest, piece.region, piece.weight) for piece in self.pieces])


@dataclass
class Sharded:
    """A tensor as the ranks hold it."""

    store: Store
    shape: list[int]
    regions: list[list[Copy]]  # the copies of each region

    @property
    def copies(self) -> list[Copy]:
        return [copy for copies in self.regions for copy in copies]

    @property
    def contents(self) -> set[str]:
        return {copy.content for copy in self.copies}

    @property
    def dtype(self) -> torch.dtype:
        return self.values(self.copies[0]).dtype

    @property
    def is_whole(self) -> bool:
        return sum(math.prod(shape_of(copies[0].region)) for copies in self.regions) >= math.prod(self.shape)

    @property
    def whole(self) -> Region:
        return [[[0, size]] for size in self.shape]

    def values(self, copy: Copy, as_given_to_optimizer: bool = False) -> Tensor:
        """Return one copy's values. A gradient that is None is 0."""
        total = None
        for piece in copy.pieces:
            if piece.digest is not None:
                term = self.store.load(piece.digest)
                weight = piece.weight * (piece.rescale if as_given_to_optimizer else 1)
                term = term if weight == 1 else term.float() * weight
                total = term if total is None else total.float() + term
        return torch.zeros(shape_of(copy.region), device="cpu") if total is None else total

    def read(self, region: Region, as_given_to_optimizer: bool = False) -> Tensor:
        """Return the values of any region, from the first copy of each shard that overlaps it."""
        firsts = [copies[0] for copies in self.regions]
        for copy in firsts:
            if copy.region == region:
                return self.values(copy, as_given_to_optimizer)
        found = None
        for copy in firsts:
            for there, here in _overlaps(copy.region, region):
                part = self.values(copy, as_given_to_optimizer)[there]
                found = part.new_zeros(shape_of(region)) if found is None else found
                found[here] = part
        return torch.zeros(shape_of(region), device="cpu") if found is None else found


@dataclass
class Step:
    """One optimizer step of a run."""

    store: Store
    ranks: list[RankRecord]  # those that took it

    @property
    def number(self) -> int:
        return self.ranks[0].number

    @property
    def absent(self) -> list[int]:
        """The job's ranks that did not take this step."""
        return sorted(set(range(self.ranks[0].ranks)).difference(record.rank for record in self.ranks))

    @property
    def probe(self) -> float:
        """What the loss's gradient was multiplied by."""
        return next((record.probe for record in self.ranks if record.is_probed), 1.0)

    @property
    def coarsest_precision(self) -> str:
        used = [precision for record in self.ranks for precision in record.precisions]
        return max(used, key=ROUNDOFFS.__getitem__, default="fp32")

    @property
    def overflows(self) -> int:
        return max(record.overflows for record in self.ranks)

    @property
    def dropout(self) -> list[float]:
        return sorted({rate for record in self.ranks for rate in record.dropout})

    @cached_property
    def parameters(self) -> dict[str, list[ParameterRecord]]:
        """Each parameter's records, in the model's order. Ranks that only keep it around are left out."""
        found: dict[str, list[ParameterRecord]] = defaultdict(list)
        for record in self.ranks:
            for parameter in record.parameters:
                found[parameter.name] += [] if parameter.is_copy else [parameter]
        return {name: [one for one in held if one.is_used] or held for name, held in found.items() if held}

    def only(self, names: Container[str]) -> "Step":
        """Return the step without its other parameters."""
        kept = ([one for one in rank.parameters if one.name in names] for rank in self.ranks)
        return Step(self.store, [replace(rank, parameters=own) for rank, own in zip(self.ranks, kept, strict=True)])

    def has_gradient(self, name: str) -> bool:
        """Return whether an optimizer, on any rank, got a gradient of this parameter that is not None."""
        pieces = (one.pieces.get("gradient") for one in self.parameters.get(name, ()))
        return any(piece and piece.digest for piece in pieces)

    def settings(self, name: str, rank: int = 0) -> dict[str, Any] | None:
        """Return the settings of the optimizer that stepped a parameter, on ``rank`` if one did there."""
        stepped = [one for one in self.parameters.get(name, ()) if one.settings]
        on_rank = [one for one in stepped if one.pieces["start"].ranks == [rank]]
        return next((one.settings for one in on_rank + stepped), None)

    def optimizer_precision(self, name: str) -> str:
        """Return the precision in which a parameter is updated: by its optimizer, or else by the script itself."""
        settings = self.settings(name)
        return settings["precision"] if settings else self.coarsest_precision

    def tensor(self, name: str, kind: str) -> Sharded | None:
        """Return a parameter's weights or gradient, of a kind that ``ParameterRecord`` lists, if any rank has them."""
        regions: dict[str, list[Copy]] = defaultdict(list)
        for piece in (one.pieces[kind] for one in self.parameters.get(name, ()) if kind in one.pieces):
            copies = regions[str(piece.region)]
            sums = (copy for copy in copies if copy.pieces[0].ranks == piece.ranks)
            unfinished = next((copy for copy in sums if len(copy.pieces) < len(piece.ranks)), None)
            if unfinished:
                unfinished.pieces.append(piece)
            else:
                copies.append(Copy([piece]))
        return Sharded(self.store, self.parameters[name][0].shape, list(regions.values())) if regions else None


def read(folder: str | Path, followed: str | Path | None = None) -> list[Step]:
    """Return the steps in a run's folder, in order."""
    store, by_number = Store(folder, followed), defaultdict(list)
    found = map(records.read, records.files(folder))
    for record in sorted(found, key=lambda record: (record.number, record.rank)):
        by_number[record.number].append(record)
    return [Step(store, ranks) for ranks in by_number.values()]


def shape_of(region: Region) -> list[int]:
    return [sum(stop - start for start, stop in ranges) for ranges in region]


def _overlaps(first: Region, second: Region) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
    """Yield each box that two regions share, as its index in the first's values and its index in the second's."""

    def shifts(ranges: list[list[int]]) -> Iterator[tuple[int, int, int]]:
        held = 0
        for start, stop in ranges:
            yield start, stop, held - start
            held += stop - start

    def shared(ours: list[list[int]], theirs: list[list[int]]) -> Iterator[tuple[slice, slice]]:
        for (start, stop, shift), (low, high, other_shift) in itertools.product(shifts(ours), shifts(theirs)):
            low, high = max(start, low), min(stop, high)
            if low < high:
                yield slice(low + shift, high + shift), slice(low + other_shift, high + other_shift)

    for box in itertools.product(*map(shared, first, second)):
        yield tuple(pair[0] for pair in box), tuple(pair[1] for pair in box)
