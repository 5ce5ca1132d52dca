"""Guards that raise on a second derivative, which the losses do not implement."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Gradients = tuple[Tensor | None, ...]
_Tensor = TypeVar("_Tensor", bound=Tensor)


def backward(body: Callable[..., Gradients]) -> Callable[..., Gradients]:
    """Make ``body(ctx, saved_tensors, *upstream)`` a backward whose results raise if they are differentiated.

    The saved tensors must include the differentiable inputs. Torch's ``once_differentiable`` looks only
    at the upstream gradients, so it lets a gradient penalty treat the results as constants.
    """

    def guarded(ctx: Any, *upstream: Tensor) -> Gradients:
        saved = ctx.saved_tensors  # checkpointing allows one unpacking
        if not torch.is_grad_enabled() or torch.compiler.is_compiling():  # enabled means create_graph=True
            return body(ctx, saved, *upstream)
        with torch.no_grad():
            gradients = body(ctx, saved, *upstream)
        return tuple(None if each is None else _RaiseInBackward.apply(each, *saved, *upstream) for each in gradients)

    return guarded


def no_double_backward(tensor: _Tensor) -> _Tensor:
    """Return the same values, in a tensor whose gradient raises if it is differentiated again.

    A DTensor needs this before ``to_local``, whose backward may cut the graph, and so hide the loss's own guard.
    """
    return _NoDoubleBackward.apply(tensor) if tensor.requires_grad and not torch.compiler.is_compiling() else tensor


class _NoDoubleBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.save_for_backward(tensor)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _RaiseInBackward.apply(gradient, *ctx.saved_tensors) if torch.is_grad_enabled() else gradient


class _RaiseInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> None:
        raise RuntimeError("the losses in impls have no second derivative, but their gradient was differentiated")
