"""Tensors that are made on a CUDA device, or moved to one, and the mixed precision that they are computed in.

Each function that takes a device is wrapped. A ``TorchFunctionMode`` would miss other threads, and every backward.
"""

import functools
from typing import Any

import torch
import torch.utils._device
from torch import Tensor

from .. import patching
from .common import change_arguments, for_scripts, note, nothing, on_cpu

_LEGACY_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")
_AUTOCAST_QUERIES = ("is_autocast_enabled", "get_autocast_dtype")


def stand_in() -> None:
    factories = {function.__name__ for function in torch.utils._device._device_constructors()}  # which caches them
    for name in dir(torch):
        if name in factories or name == "normal" or (name.endswith("_like") and not name.startswith("_")):
            patching.replace(torch, name, _made)
            _keep_scriptable(name)
    for name in ("new_empty", "new_empty_strided", "new_full", "new_ones", "new_tensor", "new_zeros"):
        patching.replace(Tensor, name, _made)
    patching.replace(Tensor, "to", _to)
    patching.replace(torch._C._nn, "_parse_to", lambda parse, *a, **k: _made(parse, *map(on_cpu, a[:1]), *a[1:], **k))
    patching.replace(Tensor, "cuda", lambda original, tensor, *args, **kwargs: tensor.to("cuda"))
    patching.replace(Tensor, "pin_memory", _pinned)
    patching.replace(Tensor, "record_stream", nothing)
    for_scripts(Tensor, "type", functools.partial(_type, Tensor.type), "tensors")
    for name in _LEGACY_TYPES:
        setattr(torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor"))
    change_arguments(torch.utils._device.DeviceContext, "__init__", device=on_cpu)
    torch.serialization.register_package(0, nothing, _loaded)
    torch.Generator = _Generator  # type: ignore[misc]

    change_arguments(torch.amp.GradScaler, "__init__", device=lambda device: on_cpu(device, "scaler"))
    patching.replace(torch.autocast, "__init__", _autocast)
    for name in _AUTOCAST_QUERIES:
        for_scripts(torch, name, functools.partial(_of_the_cpu, getattr(torch, name)), "autocast")
        _keep_scriptable(name)
    for name in ("custom_fwd", "custom_bwd"):
        change_arguments(torch.amp, name, device_type=on_cpu)


def _keep_scriptable(name: str) -> None:
    torch.jit._builtins._register_builtin(getattr(torch, name), f"aten::{name}")


def _made(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if "device" in kwargs:
        kwargs["device"] = on_cpu(kwargs["device"])
    if kwargs.pop("pin_memory", False):
        note("pinning")
    return original(*args, **kwargs)


def _to(original: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    return _made(original, tensor, *map(on_cpu, args[:1]), *args[1:], **kwargs)


def _pinned(original: Any, tensor: Tensor, device: Any = None) -> Tensor:
    note("pinning")
    return tensor.clone()


def _type(original: Any, tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Stand in for ``Tensor.type``, by whose answer Megatron and older code tell dtypes apart."""
    if dtype is None:
        return original(tensor).replace("torch.", "torch.cuda.") if tensor.is_cpu else original(tensor)
    return original(tensor, dtype.replace(".cuda.", ".") if isinstance(dtype, str) else dtype, *args, **kwargs)


def _loaded(storage: Any, location: str) -> Any:
    return storage if on_cpu(location) != location else None


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)


class _Generator(torch._C.Generator, metaclass=_AnyGenerator):
    def __new__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator(on_cpu(device, "random"))


def _autocast(original: Any, context: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
    if dtype is None and device_type == "cuda":
        dtype = torch.get_autocast_dtype("cpu" if torch.is_autocast_enabled("cpu") else "cuda")
    original(context, on_cpu(device_type, "autocast"), dtype, *args, **kwargs)


def _of_the_cpu(query: Any, device_type: str = "cuda") -> Any:
    return query(on_cpu(device_type, "autocast"))
