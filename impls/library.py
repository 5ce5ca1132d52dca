"""``torch.library`` ops that a plain eager call goes around: the dispatcher costs as much as a small kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from impls import torch_internals


class Op:
    """The op ``impls::<function's name>``, which changes no argument.

    Its body may read a tensor through its address. For any tensor whose memory is not simply its values,
    the dispatcher first makes one whose memory is, or raises.
    """

    def __init__(self, body: Callable[..., Any]) -> None:
        self.body = body
        self.op = torch.library.custom_op(f"impls::{body.__name__}", body, mutates_args=())
        self.register_fake = self.op.register_fake
        self.__doc__ = body.__doc__

    def __call__(self, *arguments: Any) -> Any:
        return self.body(*arguments) if is_direct(*arguments) else self.op(*arguments)


def is_direct(*arguments: object) -> bool:
    """Whether a kernel may take these as they are, unseen by the dispatcher."""
    if torch.compiler.is_compiling() or torch_internals.is_intercepted():
        return False
    return all(torch_internals.is_plain(each) for each in arguments if isinstance(each, Tensor))


def check_memory(name: str, tensor: Tensor | None) -> None:
    """Raise if its storage has shrunk under it, as FSDP and offloading make a storage do."""
    if tensor is None or tensor.numel() == 0:
        return
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    needed, held = (tensor.storage_offset() + last + 1) * tensor.element_size(), tensor.untyped_storage().nbytes()
    if held < needed:
        raise RuntimeError(f"the storage of {name} was freed or shrunk: it has {held} bytes, and needs {needed}")
