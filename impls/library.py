"""``torch.library`` ops that a plain eager call goes around: the dispatcher costs as much as a small kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Op:
    """The op ``impls::<function's name>``, whose first argument is a tensor and which changes no argument."""

    def __init__(self, body: Callable[..., Any]) -> None:
        self.body = body
        self.op = torch.library.custom_op(f"impls::{body.__name__}", body, mutates_args=())
        self.register_fake = self.op.register_fake
        self.__doc__ = body.__doc__

    def __call__(self, first: Tensor, *others: Any) -> Any:
        if torch.compiler.is_compiling() or not is_plain(first):
            return self.op(first, *others)
        return self.body(first, *others)


def is_plain(tensor: Tensor) -> bool:
    """Whether it has real memory, and no dispatch mode is watching."""
    real = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta
    return real and not torch._C._len_torch_dispatch_stack()
