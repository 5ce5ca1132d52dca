"""A wrapper that registers a function as a ``torch.library`` op, and skips the dispatcher in plain eager calls."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from impls.kernels import torch_internals
from impls.kernels.options import Options


class Op:
    """Register a function that changes none of its arguments as the custom op ``impls::<its name>``.

    An op takes only tensors and simple values. So a parameter that is a named tuple becomes one argument for each of
    its fields, and the body and the fake get the tuple back. No op has to change for a new option.

    The body may read a tensor through its address. Tensor subclasses, lazy views and compiled calls therefore go
    through the dispatcher, which gives the body plain tensors or raises. Other calls run the body directly, since the
    dispatcher costs as much as a small kernel.
    """

    def __init__(self, body: Callable[..., Any]) -> None:
        self.body, self.__doc__ = body, body.__doc__
        signature = inspect.signature(body)
        self._tuples: list[Any] = []  # for each of the body's parameters, its class of named tuple, or None
        parameters = []
        for parameter in signature.parameters.values():
            if hasattr(parameter.annotation, "_fields"):
                self._tuples.append(parameter.annotation)
                for field, kind in inspect.get_annotations(parameter.annotation).items():
                    parameters.append(parameter.replace(name=f"{parameter.name}_{field}", annotation=kind))
            else:
                self._tuples.append(None)
                parameters.append(parameter)
        kinds = [parameter.annotation for parameter in parameters]
        self._tensors = [index for index, kind in enumerate(kinds) if kind in (Tensor, Tensor | None)]
        flat_body: Any = self._taking_fields(body)
        flat_body.__signature__ = signature.replace(parameters=parameters)
        self.op = torch.library.custom_op(f"impls::{body.__name__}", flat_body, mutates_args=())

    def register_fake(self, fake: Callable[..., Any]) -> Callable[..., Any]:
        self.op.register_fake(self._taking_fields(fake))
        return fake

    def __call__(self, *arguments: Any) -> Any:
        flat: list[Any] = []
        for argument, named_tuple in zip(arguments, self._tuples, strict=True):
            flat.extend([argument] if named_tuple is None else argument)
        if is_dynamo_compiling() or not torch_internals.are_plain(map(flat.__getitem__, self._tensors)):
            return self.op(*flat)
        return self.body(*arguments)

    def _taking_fields(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*flat: Any) -> Any:
            values, arguments = iter(flat), []
            for named_tuple in self._tuples:
                if named_tuple is None:
                    arguments.append(next(values))
                    continue
                fields = [next(values) for _ in named_tuple._fields]
                if named_tuple is Options:  # the dispatcher turns a zero tensor into an expanded one
                    fields = [field.contiguous() if isinstance(field, Tensor) else field for field in fields]
                arguments.append(named_tuple(*fields))
            return function(*arguments)

        return call


def shape_preserving_op(body: Callable[..., Tensor]) -> Op:
    """Register an ``Op`` whose result is a new contiguous tensor with its first argument's shape, dtype and device."""
    op = Op(body)
    op.register_fake(lambda first, *others: first.new_empty(first.shape))
    return op


def check_memory(name: str, tensor: Tensor) -> None:
    """Raise if a tensor's storage is too small for its shape, as it is after FSDP or offloading has freed it."""
    reach = tensor.numel()
    if reach and not tensor.is_contiguous():
        reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    needed, held = (tensor.storage_offset() + reach) * tensor.itemsize, tensor.untyped_storage().nbytes()
    if reach and held < needed:
        raise RuntimeError(
            f"the storage of {name} was freed or shrunk: it has {held} bytes, and needs {needed}. "
            "Did FSDP or offloading free it?"
        )
