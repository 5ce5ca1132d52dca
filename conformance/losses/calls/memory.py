"""Giving a tensor the memory layout that a case asks for, and detecting any change to its bytes."""

from collections.abc import Callable

import torch
from torch import Tensor

from conformance.core.wording import distinguishable

View = Callable[[Tensor], Tensor]

# Fills the buffer around a view: finite, so that adding to it shows, and large, so that reading it spoils the result.
_FILLER = 77


def _form(form: str, shape: tuple[int, ...]) -> tuple[tuple[int, ...], View]:
    """Return a buffer's shape for the memory layout ``form``, and a function that views the buffer as ``shape``."""
    count = torch.Size(shape).numel()
    if form == "unaligned":
        return (count + 33,), lambda buffer: buffer[1 : 1 + count].view(shape)
    if len(shape) >= 1:
        *front, last = shape
        if form == "sliced":
            return (*front, last + 5), lambda buffer: buffer[..., 2:-3]
        if form == "stepped":
            return (*front, 2 * last), lambda buffer: buffer[..., ::2]
        if form == "class_major":
            return (last, *front), lambda buffer: buffer.movedim(0, -1)
    if len(shape) >= 2:
        first, second, *rest = shape
        if form == "transposed":
            return (second, first, *rest), lambda buffer: buffer.transpose(0, 1)
        if form == "shifted":  # as a causal model drops one position
            return (first, second + 1, *rest), lambda buffer: buffer[:, 1:]
    return shape, lambda buffer: buffer


class InputBuffer:
    """A copy of ``values`` on a device, in a given memory layout. ``tensor`` is what the loss gets.

    ``form`` is a layout that ``_form`` knows, "broadcast", "row_broadcast", or one of two contiguous ones: "leaf" and
    "plain". Gradients accumulate in the attribute ``leaf``. Unless ``form`` is "leaf", a tensor that requires a
    gradient is computed from that leaf, as logits are in training. Changes are detected only if ``guarded``.
    """

    def __init__(
        self, values: Tensor, form: str, device: torch.device, requires_grad: bool = False, guarded: bool = True
    ) -> None:
        view: View
        if form in ("broadcast", "row_broadcast") and values.ndim and values.numel():
            corner = values[..., :1] if form == "row_broadcast" else values.reshape(-1)[0]
            buffer, view = corner.to(device).clone(), lambda buffer: buffer.expand(values.shape)
        else:
            shape, view = _form(form, tuple(values.shape))
            buffer = torch.full(shape, _FILLER, dtype=values.dtype, device=device)
            view(buffer).copy_(values)
        self.leaf = buffer.requires_grad_(requires_grad)
        if requires_grad and form != "leaf":
            buffer = buffer.clone()
        self.tensor = view(buffer)
        self._buffer, self._view = buffer.detach(), view
        self._before = self._buffer.clone() if guarded else None
        self._metadata = self._read_metadata()

    def refill(self, values: Tensor, known: bool) -> None:
        """Overwrite the tensor in place: through ``.data``, which autograd does not see, unless ``known``."""
        with torch.no_grad():
            (self.tensor if known else self.tensor.data).copy_(values)
        self._before = None if self._before is None else self._buffer.clone()

    def change(self) -> str | None:
        """Describe how the tensor or the memory around it has changed, or return None if it has not or is unguarded.

        Bytes are compared, since ``==`` fails on NaN and ``_version`` misses writes by custom kernels.
        """
        if self._before is None:
            return None
        if self._read_metadata() != self._metadata:
            return "its shape, strides or storage were changed"
        if torch.equal(_bits(self._buffer), _bits(self._before)):
            return None
        changed = self._view(_bits(self._buffer) != _bits(self._before))
        if not (count := int(changed.count_nonzero())):
            return "the memory around the view was written to"
        at = tuple(int(i) for i in torch.unravel_index(changed.reshape(-1).byte().argmax(), changed.shape))
        before, now = self._view(self._before)[at].item(), self._view(self._buffer)[at].item()
        old, new = distinguishable(before, now)
        return f"local element {list(at)} went from {old} to {new}; {count:,} of {changed.numel():,} changed"

    def _read_metadata(self) -> object:
        tensor = self.tensor
        return (
            tensor.shape,
            tensor.stride(),
            tensor.dtype,
            tensor.data_ptr(),
            tensor.untyped_storage().nbytes(),
        )

    def gradient(self, clear: bool) -> Tensor | None:
        """Return the gradient in the shape of ``tensor``, or None if there is none. ``clear`` resets ``.grad``."""
        gradient = self.leaf.grad
        if clear:
            self.leaf.grad = None
        return None if gradient is None else self._view(gradient.to_dense().contiguous())


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])
