"""A fused cross-entropy, computed from the logits of one *tile* of classes at a time, for all tokens.

Forward joins the tiles' softmax statistics as if they were shards, so it sends one all-gather. Backward reads each
tile's logits from those that forward *kept*, or makes them again. One product gives the whole gradient of a tile's rows
of the weight, so only the hidden states' gradient is summed. Each loop is a custom op, so that ``torch.compile`` keeps
nothing else. ``needs`` says which of the hidden states, the weight and the bias get a gradient.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from impls import kernels
from impls._core import products
from impls._core.arguments import LinearInputs
from impls._core.linear_schedule import Schedule
from impls.kernels.interface import CODES, HEADER, Packed, Upstream, working_dtype
from impls.kernels.library import Op
from impls.kernels.options import Options

JOINED_AT_ONCE = 8  # tiles, whose statistics take 64 bytes a token each
# cuBLAS may split a long sum with a small result, and round its parts to the result's dtype. So from this many tokens
# for each feature on, where it is small beside the logits, a tile's 16-bit weight gradient is first made in fp32.
LONG_SUM = 8


class Kept(NamedTuple):
    """The logits that forward keeps for backward. Both have no elements if it keeps none."""

    logits: Tensor  # [tokens, width or a little more]: packed if the inputs have 16 bits, and otherwise as they are
    grids: Tensor  # [tiles, tokens, 2], if they are packed

    def packed(self, classes: slice, schedule: Schedule) -> Packed | None:
        if self.logits.dtype != CODES:
            return None
        return Packed(self.logits[:, classes], self.grids[classes.start // schedule.tile_width])


@Op
def tile_message(inputs: LinearInputs, target: Tensor, schedule: Schedule, options: Options) -> list[Tensor]:
    """Return the buffer that this rank all-gathers, as ``kernels.summarize`` does, and then the fields of ``Kept``."""
    kept, message = _empty_kept(inputs, schedule), kernels.empty_message(target)
    keeps_as_they_are = schedule.keeps_logits and kept.logits.dtype != CODES
    linear = TiledLinear(inputs, schedule, holds_all=keeps_as_they_are)
    kernels.write_header(target, options.vocab_start, len(inputs.weight), options, message)
    joined = message[HEADER:]
    pieces, count = joined.new_empty(min(len(linear.tiles), JOINED_AT_ONCE), len(joined)), 0
    for classes in linear.tiles:
        if count == len(pieces):
            kernels.write_joined(pieces, options, joined)
            pieces[0], count = joined, 1
        logits = linear.logits(classes, kept.logits[:, classes] if keeps_as_they_are else None)
        packed = kept.packed(classes, schedule)
        kernels.write_statistics(logits, None, target, None, _of_tile(options, classes), pieces[count], packed)
        count += 1
    kernels.write_joined(pieces[:count], options, joined)
    return [message, *kept]


@tile_message.register_fake
def _(inputs: LinearInputs, target: Tensor, schedule: Schedule, options: Options) -> list[Tensor]:
    return [kernels.empty_message(target), *_empty_kept(inputs, schedule)]


@Op
def tile_gradients(
    inputs: LinearInputs,
    kept: Kept,
    results: Tensor,
    upstream: Upstream,
    needs: list[bool],
    factor: Tensor | None,
    schedule: Schedule,
    options: Options,
) -> list[Tensor]:
    """Return the gradients of the hidden states, the weight and the bias, a tile at a time, times any ``factor``."""
    linear = TiledLinear(inputs, schedule)

    def grad_logits(classes: slice) -> Tensor:
        logits = kept.logits[:, classes] if schedule.keeps_logits else linear.logits(classes)
        out = linear.scratch(classes, linear.operand)  # which may be the logits' own memory
        packed = kept.packed(classes, schedule)
        kernels.write_gradient(logits, None, results, upstream, _of_tile(options, classes), out, packed)
        return out

    return linear.backpropagate(grad_logits, needs, factor)


@tile_gradients.register_fake
def _(
    inputs: LinearInputs, kept: Kept, results: Tensor, upstream: Upstream, needs: list[bool], *others: object
) -> list[Tensor]:
    return products.empty_gradients(inputs, needs, inputs.weight.dtype)


def gradient_fits_in_place(kept: Kept, schedule: Schedule) -> bool:
    return (
        schedule.keeps_logits and kept.logits.itemsize == products.operand_dtype(kept.logits, schedule.dtype).itemsize
    )


def gradient_in_place(
    width: int, kept: Kept, results: Tensor, upstream: Upstream, schedule: Schedule, options: Options
) -> Tensor:
    """Write the logits' gradient over the kept logits, and return it, ``[tokens, width]``."""
    out = kept.logits.view(schedule.dtype)[:, :width]
    for classes in _tiles(width, schedule.tile_width):
        logits, packed = kept.logits[:, classes], kept.packed(classes, schedule)
        kernels.write_gradient(logits, None, results, upstream, _of_tile(options, classes), out[:, classes], packed)
    return out


def _of_tile(options: Options, classes: slice) -> Options:
    return options._replace(vocab_start=options.vocab_start + classes.start)


def _tiles(width: int, tile_width: int) -> list[slice]:
    """Cut the classes into ranges. An empty shard has one, so that its statistics and its gradient of 0 are written."""
    return [slice(start, min(start + tile_width, width)) for start in range(0, max(width, 1), tile_width)]


class TiledLinear:
    """Compute ``hidden[tokens, D] @ weight.T + bias`` and its gradients by tiles of classes, with reused buffers.

    A weight that is not in the dtype of the products is converted a tile at a time. If the caller ``holds_all`` the
    logits or their gradient, and nothing needs converting, then all classes are one tile, which is fastest.
    """

    def __init__(self, inputs: LinearInputs, schedule: Schedule, holds_all: bool = False) -> None:
        products.check_inputs(inputs)
        hidden, weight, _ = self._inputs = inputs
        self._work, self.operand = working_dtype(schedule.dtype), products.operand_dtype(hidden, schedule.dtype)
        may_round = len(hidden) < LONG_SUM * hidden.shape[1] and schedule.gradient_scale == 1
        self._sums_in_place = weight.dtype == self._work or (weight.dtype == self.operand and may_round)
        is_whole = holds_all and weight.dtype == self.operand and self._sums_in_place
        self.tiles = _tiles(len(weight), max(len(weight), 1) if is_whole else schedule.tile_width)
        self._buffers: dict[tuple[str, torch.dtype], Tensor] = {}
        self._converted: slice | None = None  # the classes whose rows of the weight are in their buffer

    @functools.cached_property
    def _hidden(self) -> Tensor:
        return self._inputs.hidden.to(self.operand)

    def logits(self, classes: slice, out: Tensor | None = None) -> Tensor:
        """Compute a tile's logits, by default into memory that the next tile takes."""
        out = self.scratch(classes, self._work) if out is None else out
        products.write(self._hidden, self._weight(classes).T, out)
        return out if self._inputs.bias is None else out.add_(self._inputs.bias[classes])

    def backpropagate(
        self, grad_logits: Callable[[slice], Tensor], needs: Sequence[bool], factor: Tensor | None
    ) -> list[Tensor]:
        """Return the three inputs' gradients, from each tile's ``grad_logits(classes)``, times any ``factor``."""
        gradients = products.empty_gradients(self._inputs, needs, self._inputs.weight.dtype)
        grad_hidden, grad_weight, grad_bias = gradients
        ones = self._hidden.new_ones(1, len(self._hidden)) if needs[2] else None
        for classes in self.tiles if any(needs) else ():
            of_tile = grad_logits(classes)
            if needs[0]:
                products.write(of_tile, self._weight(classes), grad_hidden, add=classes.start > 0)
            if needs[1]:
                out = grad_weight[classes] if self._sums_in_place else self._rows("gradient", classes, self._work)
                products.write(of_tile.T, self._hidden, out)
                if factor is not None:
                    out.mul_(factor)
                if not self._sums_in_place:
                    grad_weight[classes] = out
            if ones is not None:
                products.write(ones, of_tile, grad_bias[classes].unsqueeze(0))
        return gradients if factor is None else [grad_hidden.mul_(factor), grad_weight, grad_bias.mul_(factor)]

    def scratch(self, classes: slice, dtype: torch.dtype) -> Tensor:
        """Return memory for a tile's logits or their gradient, which is the same for every tile."""
        hidden = self._inputs.hidden
        if ("logits", dtype) not in self._buffers:
            self._buffers["logits", dtype] = products.buffer(hidden, len(hidden), self.tiles[0].stop, dtype)
        return self._buffers["logits", dtype][:, : classes.stop - classes.start]

    def _rows(self, use: str, classes: slice, dtype: torch.dtype) -> Tensor:
        weight = self._inputs.weight
        if (use, dtype) not in self._buffers:
            self._buffers[use, dtype] = products.fresh(weight, (self.tiles[0].stop, weight.shape[1]), dtype)
        return self._buffers[use, dtype][: classes.stop - classes.start]

    def _weight(self, classes: slice) -> Tensor:
        rows = self._inputs.weight[classes]
        if rows.dtype == self.operand:
            return rows
        converted = self._rows("weight", classes, self.operand)
        if classes != self._converted:
            converted.copy_(rows)
            self._converted = classes
        return converted


def _empty_kept(inputs: LinearInputs, schedule: Schedule) -> Kept:
    tokens, width = inputs.hidden.shape[0], inputs.weight.shape[0] if schedule.keeps_logits else 0
    is_packed = schedule.keeps_logits and schedule.dtype.itemsize == 2
    tiles = torch.sym_max((width + schedule.tile_width - 1) // schedule.tile_width, 1) if is_packed else 0
    logits = products.fresh(inputs.hidden, (tokens, products.aligned(width)), CODES if is_packed else schedule.dtype)
    return Kept(logits, logits.new_empty(tiles, tokens, 2, dtype=torch.float32))
