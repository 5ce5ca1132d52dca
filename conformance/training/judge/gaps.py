"""How far one run's gradients and updates are from another's. Tensors are read one at a time, and in chunks."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from conformance.training.recorder import shards
from conformance.training.recorder.plan import ROUNDOFFS
from conformance.training.recorder.steps import Copy, Sharded, Step

_CHUNK = 2**16
_CANCELLED = 1e-14  # of a sum in fp64
_ULPS = 1.5  # by which two correct optimizers may differ in a weight, since each rounds it twice
_OF_FP32_UPDATE = 1e-4  # and by which their updates may: Adam's 1 - 0.999^t loses four digits in fp32


@dataclass(frozen=True)
class Gap:
    """Sums over a right tensor ``r`` and the difference ``d`` of another from it."""

    rr: float = 0.0
    dr: float = 0.0
    dd: float = 0.0
    rank: int = 0  # which holds the other; of a sum, the one with the largest difference
    peak: float = 0.0  # the largest magnitude in d, with a NaN as infinity; only ``between`` measures it
    top: float = 0.0  # and in r

    def __add__(self, other: "Gap") -> "Gap":
        rank = self.rank if self.error() >= other.error() else other.rank
        largest = max(self.peak, other.peak), max(self.top, other.top)
        return Gap(self.rr + other.rr, self.dr + other.dr, self.dd + other.dd, rank, *largest)

    @property
    def size(self) -> float:
        """The norm of the right tensor."""
        return math.sqrt(self.rr)

    @property
    def factor(self) -> float:
        """The multiple of the right tensor that is nearest to the other."""
        return 1 + self.dr / self.rr if self.rr else 1.0

    def error(self, factor: float = 1.0) -> float:
        """Return the norm of the other tensor minus ``factor`` times the right one. With a NaN it is infinite."""
        square = self.dd - 2 * (factor - 1) * self.dr + (factor - 1) ** 2 * self.rr * (1 - _CANCELLED)
        return math.sqrt(max(square, 0)) if math.isfinite(square) else math.inf

    @property
    def relative(self) -> float:
        return ratio(self.error(), self.size)


@dataclass(frozen=True)
class GradientGap:
    copies: list[list[Gap]]  # for each region of the parameter, of each copy that differs from the others

    @property
    def worst(self) -> Gap:
        """The gap of the whole gradient, with each region taken from its worst copy."""
        return total(max(gaps, key=Gap.error) for gaps in self.copies)

    @property
    def peak(self) -> float:
        """The largest error of an element, in any copy."""
        return max(gap.peak for gaps in self.copies for gap in gaps)

    def error(self, factor: float = 1.0) -> float:
        return math.hypot(*(max(gap.error(factor) for gap in gaps) for gaps in self.copies))


@dataclass(frozen=True)
class UpdateGap:
    change: Gap  # of the weights in this step
    excess: float  # the norm of what rounding does not explain
    excess_factor: float  # by how much the change's scale is off, beyond rounding


def ratio(error: float, size: float) -> float:
    return error / size if size else math.inf if error else 0.0


def total(gaps: Iterable[Gap]) -> Gap:
    return sum(gaps, Gap())


def between(got: Tensor, right: Tensor, got_scale: float = 1.0, right_scale: float = 1.0) -> Gap:
    found = Gap()
    for ours, theirs in _chunks(got, right):
        difference = ours.mul_(got_scale).sub_(theirs.mul_(right_scale))
        found += replace(_sums(difference, theirs), peak=_largest(difference), top=_largest(theirs))
    return found


def of_gradients(got: Step, right: Step, factor: float = 1.0) -> dict[str, GradientGap]:
    """Compare the gradient of each parameter that either run steps, in the script's own units. A missing one is 0.

    Those of ``got`` are first multiplied by ``factor``.
    """
    found, scales = {}, (factor / got.probe, 1 / right.probe)
    for name in dict.fromkeys([*right.parameters, *got.parameters]):
        ours, theirs = got.tensor(name, "gradient"), right.tensor(name, "gradient")
        held = ours or theirs
        if held is None:
            continue
        regions = []
        for copies in held.regions:
            expected = theirs.read(copies[0].region) if theirs else None
            gaps = []
            for copy in _distinct(copies):
                values = held.values(copy)
                zeros = torch.zeros(()).expand_as(values)
                pair = values if ours else zeros, zeros if expected is None else expected
                gaps.append(replace(between(*pair, *scales), rank=copy.rank))
            regions.append(gaps)
        if ours and theirs and not ours.is_whole:  # a shard that no optimizer got counts as 0
            whole = between(ours.read(ours.whole), theirs.read(ours.whole), *scales)
            regions = [[replace(whole, rank=ours.copies[0].rank)]]
        found[name] = GradientGap(regions)
    return found


def lost_by_norm(step: Step) -> float:
    """Return the fraction by which torch's norm of the step's gradient is off, if it is taken on a CPU, by shard."""
    exact = rounded = 0.0
    for gradient in filter(None, (step.tensor(name, "gradient") for name in step.parameters)):
        for values in (gradient.values(copies[0]) for copies in gradient.regions):
            exact, rounded = exact + float(products(values)), rounded + shards.norm(values) ** 2
    return abs(math.sqrt(rounded / exact) - 1) if exact and step.ranks[0].device == "cpu" else 0.0


def of_update(got: Sharded, right: Sharded, start: Sharded, precision: str) -> UpdateGap:
    """Compare two runs' weights after a step from the weights ``start``, taken by an optimizer in ``precision``."""
    of_change = _OF_FP32_UPDATE if precision == "fp32" else 4 * ROUNDOFFS[precision]
    known = {copies[0].content for copies in right.regions}
    change, excess = Gap(), 0.0
    for copies in got.regions:
        worst = (0.0, Gap())
        for copy in (copy for copy in _distinct(copies) if copy.content not in known):
            expected = right.read(copy.region)
            of_weight, gap, square = _ULPS * torch.finfo(expected.dtype).eps, Gap(), 0.0
            for ours, theirs, before in _chunks(got.values(copy), expected, start.read(copy.region)):
                difference, step = ours.sub_(theirs), theirs - before
                gap += _sums(difference, step)
                slack = torch.maximum(theirs.abs_(), before.abs_()).mul_(of_weight).add_(step.abs_(), alpha=of_change)
                beyond = difference.abs_().sub_(slack).clamp_(min=0).nan_to_num_(math.inf, math.inf)
                square += float(beyond @ beyond)
            worst = max(worst, (square, replace(gap, rank=copy.rank)), key=lambda pair: (pair[0], pair[1].rr))
        excess, change = excess + worst[0], change + worst[1]
    return UpdateGap(change, math.sqrt(excess), max(0.0, abs(change.factor - 1) - of_change) if excess else 0.0)


def of_buffers(got: Step, right: Step) -> dict[str, Gap]:
    """Compare the buffers that both runs have in one shape, each on the first rank that has it."""
    ours, theirs = (
        {name: digest for rank in step.ranks[::-1] for name, digest in rank.buffers.items()} for step in (got, right)
    )
    unequal = (name for name in theirs if ours.get(name, theirs[name]) != theirs[name])
    pairs = ((name, got.store.load(ours[name]), right.store.load(theirs[name])) for name in unequal)
    return {
        name: between(own, other) for name, own, other in pairs if own.shape == other.shape and other.isfinite().all()
    }


def of_copies(step: Step, kind: str) -> dict[str, Gap]:
    """Return the gap of each copy that a forward uses, if it is not its master weights, rounded up or down."""
    found = {}
    for name, piece in (
        (one.name, one.pieces.get(kind)) for rank in step.ranks for one in rank.parameters if one.is_copy
    ):
        masters = step.tensor(name, kind)
        if piece and piece.digest and masters and masters.is_whole:
            values, right = step.store.load(piece.digest), masters.read(piece.region)
            spacing = torch.finfo(values.dtype)
            if not torch.allclose(values.to(right), right, spacing.eps, spacing.eps * spacing.tiny, equal_nan=True):
                found[name] = replace(between(values, right), rank=piece.ranks[0])
    return found


def differ(got: Sharded, right: Sharded) -> bool:
    """Return whether two tensors differ by more than a cast to 16 bits would make them."""
    unequal = (copy for copy in _distinct(got.copies) if copy.content not in right.contents)
    return total(between(got.values(copy), right.read(copy.region)) for copy in unequal).relative > ROUNDOFFS["bf16"]


def disagreement(tensor: Sharded) -> tuple[int, int, Gap] | None:
    """Return the two ranks whose copies of a tensor differ most, and their gap, if it is more than a rounding."""
    found = []
    for first, *others in tensor.regions:
        for other in _distinct([copy for copy in others if copy.content != first.content]):
            values = tensor.values(first)
            gap = between(tensor.values(other), values)
            if not gap.relative <= torch.finfo(values.dtype).eps / 8:
                found.append((first.rank, other.rank, gap))
    return max(found, key=lambda entry: (entry[2].error(), -entry[1]), default=None)


def products(*tensors: Tensor) -> Tensor:
    """Return the matrix of the dot products of tensors of one shape, in fp64."""
    stacks = (torch.stack(chunk) for chunk in _chunks(*tensors))
    return sum((stack @ stack.T for stack in stacks), torch.zeros(len(tensors), len(tensors), dtype=torch.float64))


def _distinct(copies: list[Copy]) -> Iterable[Copy]:
    """Return the first of each set of equal copies."""
    return {copy.content: copy for copy in reversed(copies)}.values()


def _sums(difference: Tensor, right: Tensor) -> Gap:
    return Gap(float(right @ right), float(difference @ right), float(difference @ difference))


def _largest(values: Tensor) -> float:
    largest = float(values.abs().max()) if len(values) else 0.0
    return math.inf if math.isnan(largest) else largest


def _chunks(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """Yield the tensors' values side by side, as new fp64 vectors that fit a cache."""
    for parts in zip(*(tensor.reshape(-1).split(_CHUNK) for tensor in tensors), strict=True):
        yield [part.to(torch.float64, copy=True) for part in parts]
