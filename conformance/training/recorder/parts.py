"""Parts of a parameter that a framework keeps as plain slices or in flat buffers, where no DTensor says where they lie.

A *box* of a tensor has one range in each dimension. A framework flattens a *block*, which is one box, and gives a rank
a *stretch* of its elements. That stretch is a few boxes again, each of them a *part*. The rest of the recorder treats
a part as it does a parameter, and records it as a ``Piece``.
"""

import bisect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .plan import Refusal
from .records import Region
from .steps import shape_of


@dataclass(eq=False)
class Part:
    """One box of a parameter, whose values lie side by side in a buffer."""

    shape: torch.Size  # of the whole parameter
    region: Region
    buffer: Callable[[], Tensor | None]  # None while this rank does not have the values
    start: int  # in that buffer
    requires_grad: bool
    is_copy: bool  # whether the forward uses it, and an optimizer steps master weights in its place
    stepped_in: tuple[Tensor, int] | None = None  # the optimizer's tensor that has it, and where

    @property
    def size(self) -> int:
        return math.prod(shape_of(self.region))

    @property
    def values(self) -> Tensor:
        buffer = self.buffer()
        assert buffer is not None
        return buffer.data.view(-1)[self.start : self.start + self.size].view(shape_of(self.region))

    @property
    def grad(self) -> "Part | None":
        if self.stepped_in is None or self.stepped_in[0].grad is None:
            return None
        tensor, start = self.stepped_in
        return replace(self, buffer=lambda: tensor.grad, start=start, stepped_in=None)

    def mul_(self, factor: float) -> None:
        self.values.mul_(factor)


Held = Tensor | Part


class Block(NamedTuple):
    """A box of a parameter that a framework flattens as one, such as all of it, or a tensor-parallel rank's slice."""

    whole: Sequence[int]  # the parameter's shape
    shape: Sequence[int]
    corner: Sequence[int]
    requires_grad: bool

    @classmethod
    def all_of(cls, shape: Sequence[int], requires_grad: bool) -> "Block":
        return cls(shape, shape, [0] * len(shape), requires_grad)

    def parts(
        self, buffer: Callable[[], Tensor | None], start: int, span: range, is_copy: bool = False
    ) -> Iterator[Part]:
        """Yield the parts of the flattened block's elements ``span``, which lie in the buffer from ``start`` on.

        What the span has beyond the block, such as padding, is left out.
        """
        first, last = max(span.start, 0), min(span.stop, math.prod(self.shape))
        start += first - span.start
        for box in _boxes(list(self.shape), first, last):
            region = [[[at + low, at + high]] for at, (low, high) in zip(self.corner, box, strict=True)]
            part = Part(torch.Size(self.whole), region, buffer, start, self.requires_grad, is_copy)
            start += part.size
            yield part


def _boxes(shape: list[int], start: int, stop: int) -> Iterator[list[tuple[int, int]]]:
    """Yield, in order, the few boxes that make up the elements from ``start`` to ``stop`` of a flattened tensor."""
    if start >= stop:
        return
    if not shape:
        yield []
        return
    width = math.prod(shape[1:])
    row, rows = start // width, 0 if start % width else (stop - start) // width
    end = start + rows * width if rows else min(stop, (row + 1) * width)
    for inner in _boxes(shape[1:], start % width, min(end - row * width, width)):
        yield [(row, row + max(rows, 1)), *inner]
    yield from _boxes(shape, end, stop)


class Stepped:
    """Finds the parts that lie in an optimizer's tensors, by their addresses."""

    def __init__(self, held: Iterable[Held]) -> None:
        parts = (one for one in held if isinstance(one, Part) and not one.is_copy and one.buffer() is not None)
        self._parts = sorted(parts, key=_address)

    def within(self, tensor: Tensor) -> list[Part]:
        if not self._parts or type(tensor) not in (Tensor, torch.nn.Parameter) or not tensor.is_contiguous():
            return []
        ends = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
        return self._parts[slice(*(bisect.bisect_left(self._parts, end, key=_address) for end in ends))]

    def bind(self, tensor: Tensor) -> list[Part]:
        """Return the parts in ``tensor``, which from now on have its gradient as theirs."""
        parts = self.within(tensor)
        for part in parts:
            part.stepped_in = tensor, (_address(part) - tensor.data_ptr()) // tensor.element_size()
        if parts and tensor.grad is not None:
            seen = sum(int(part.grad.values.count_nonzero()) for part in parts if part.grad)
            if seen != int(tensor.grad.count_nonzero()):
                raise Refusal("its optimizer steps a flat buffer, of which a part belongs to no known parameter")
        return parts


def _address(part: Part) -> int:
    return part.values.data_ptr()
