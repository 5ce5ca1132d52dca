"""A wrapper that registers a function as a ``torch.library`` op, and skips the dispatcher in plain eager calls."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from impls.kernels import torch_internals


class Op:
    """Register a function that changes none of its arguments as the custom op ``impls::<its name>``.

    If the last parameter is a named tuple, its fields become the op's last arguments, and the body and the fake get the
    tuple back. So no op has to change for a new option.

    The body may read a tensor through its address. Tensor subclasses, lazy views and compiled calls therefore go
    through the dispatcher, which gives the body plain tensors or raises. Other calls run the body directly, since the
    dispatcher costs as much as a small kernel.
    """

    def __init__(self, body: Callable[..., Any]) -> None:
        self.body, self.__doc__ = body, body.__doc__
        signature = inspect.signature(body)
        *parameters, last = signature.parameters.values()
        self._bundle = last.annotation if hasattr(last.annotation, "_fields") else None
        fields = {last.name: last.annotation} if self._bundle is None else inspect.get_annotations(self._bundle)
        parameters += [last.replace(name=name, annotation=kind) for name, kind in fields.items()]
        self._tensors = [at for at, each in enumerate(parameters) if each.annotation in (Tensor, Tensor | None)]
        self._lists = [at for at, each in enumerate(parameters) if each.annotation == list[Tensor | None]]
        self._leading = len(signature.parameters) - 1
        flat_body: Any = self._taking_fields(body)
        flat_body.__signature__ = signature.replace(parameters=parameters)
        self.op = torch.library.custom_op(f"impls::{body.__name__}", flat_body, mutates_args=())

    def register_fake(self, fake: Callable[..., Any]) -> Callable[..., Any]:
        self.op.register_fake(self._taking_fields(fake))
        return fake

    def __call__(self, *arguments: Any) -> Any:
        flat = arguments if self._bundle is None else (*arguments[:-1], *arguments[-1])
        if is_dynamo_compiling() or not torch_internals.are_plain(map(flat.__getitem__, self._tensors)):
            return self.op(*flat)
        if self._lists and not all(torch_internals.are_plain(flat[at]) for at in self._lists):
            return self.op(*flat)
        return self.body(*arguments)

    def _taking_fields(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*flat: Any) -> Any:
            if self._bundle is None:
                return function(*flat)
            # The dispatcher turns a zero tensor into an expanded one.
            fields = [each.contiguous() if isinstance(each, Tensor) else each for each in flat[self._leading :]]
            return function(*flat[: self._leading], self._bundle(*fields))

        return call


def check_memory(name: str, tensor: Tensor) -> None:
    """Raise if a tensor's storage is too small for its shape, as it is after FSDP or offloading has freed it."""
    reach = tensor.numel()
    if reach and not tensor.is_contiguous():
        reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    needed, held = (tensor.storage_offset() + reach) * tensor.itemsize, tensor.untyped_storage().nbytes()
    if reach and held < needed:
        raise RuntimeError(f"the storage of {name} was freed or shrunk: it has {held} bytes, and needs {needed}")
