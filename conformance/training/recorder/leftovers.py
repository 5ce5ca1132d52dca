"""Noticing that a backward adds to a gradient which an optimizer has already used, as with a missing ``zero_grad``."""

from dataclasses import dataclass

from torch import Tensor

from . import shards


@dataclass
class _Used:
    gradient: int  # the address of its values
    version: tuple[int, int] = (0, 0)  # of that tensor, before the present backward
    was_added_to: bool = False


class Leftovers:
    """The gradients that an optimizer has used, until a backward starts with them cleared.

    One model's backward may add to another's used gradient, as in a GAN. That is no fault if it is cleared before that
    model's own backward.
    """

    def __init__(self) -> None:
        self._used: dict[Tensor, _Used] = {}  # a weak reference would make Module.to fail

    def before_backward(self) -> None:
        for tensor, used in list(self._used.items()):
            if tensor.grad is None or _address(tensor.grad) != used.gradient or not shards.local(tensor.grad).any():
                del self._used[tensor]
            else:
                used.version = _version(tensor.grad)

    def after_backward(self) -> None:
        for tensor, used in self._used.items():
            used.was_added_to |= tensor.grad is not None and _version(tensor.grad) != used.version

    def take(self, tensor: Tensor) -> bool:
        """Note that an optimizer is using the parameter's gradient. Return whether that includes the last one."""
        earlier = self._used.pop(tensor, None)
        if tensor.grad is not None:
            self._used[tensor] = _Used(_address(tensor.grad))
        return bool(earlier and earlier.was_added_to and earlier.gradient == _address(tensor.grad))


def _address(gradient: Tensor | None) -> int:
    return id(gradient) if gradient is None or gradient.is_sparse else shards.local(gradient).data_ptr()


def _version(gradient: Tensor) -> tuple[int, int]:
    """Return what any addition changes. FSDP1 adds through ``.data``, but then sets another tensor as the gradient."""
    return id(gradient), gradient._version + getattr(gradient, "_local_tensor", gradient)._version
