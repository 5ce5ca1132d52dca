"""Reading what ``torch.save`` or ``pickle`` wrote, without importing or calling anything that it names.

torch's ``weights_only`` reader knows only protocol 2, and refuses a whole file for one unknown class. Here each name
in a file is one of a few functions of ours that build a tensor or an array, or else an inert dict.
"""

import io
import pickle
import sys
import zipfile
from collections.abc import Callable, Iterable
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from conformance.core.errors import UsageError

_STORAGES = {
    **{"Double": torch.float64, "Float": torch.float32, "Half": torch.float16, "BFloat16": torch.bfloat16},
    **{"Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8, "Byte": torch.uint8},
    **{"Bool": torch.bool, "Untyped": torch.uint8},
}
_MAGIC = 0x1950A86A20F9469CFC6C  # the first pickle in a file of torch's older format


class _Inert(dict[Any, Any]):
    """A harmless stand-in for any unknown object. Its items and attributes become dict entries."""

    arguments: tuple[Any, ...]  # with which it was made: a named tuple's fields, whose names no file holds

    def __new__(cls, *arguments: Any, **keywords: Any) -> "_Inert":
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {})

    def __call__(self, *arguments: Any) -> "_Inert":
        return _Inert()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def extend(self, items: Iterable[Any]) -> None:
        self.update(enumerate(items, len(self)))

    def append(self, item: Any) -> None:
        self.extend([item])


class _Dtype(_Inert):
    """A stand-in for ``numpy.dtype`` that only records the type code and byte order."""

    def __init__(self, code: str, *rest: Any) -> None:
        self.code = str(code)

    def __setstate__(self, state: Any) -> None:
        self.code = str(state[1]).strip("|") + self.code


class _Array(_Inert):
    """A stand-in for a numpy array. It parses the pickled state, since numpy's ``__setstate__`` trusts its input."""

    def __setstate__(self, state: Any) -> None:
        _, shape, dtype, fortran, data = state
        self[_Array] = _array(data, dtype, shape, "F" if fortran else "C")


def _array(data: Any, dtype: _Dtype, shape: Any, order: Any, *rest: Any) -> Any:
    if dtype.code.lstrip("<>=")[:1] not in "biuf" or not isinstance(data, bytes | bytearray):
        return _Inert()
    return np.frombuffer(data, dtype.code).reshape(shape, order=order)


def _tensor(storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> Any:
    """Rebuild a tensor as a view of ``storage``. ``as_strided`` checks that the view lies within the storage."""
    if not isinstance(storage, Tensor) or any(isinstance(each, dict) and each.get("neg") for each in rest):
        return _Inert()
    dtype = next((each for each in rest if isinstance(each, torch.dtype)), storage.dtype)
    return storage.view(dtype).as_strided(shape, strides, offset)


def _from_bytes(data: bytes) -> Any:
    """Rebuild a storage from the bytes in which plain ``pickle`` embeds it."""
    return _load_legacy(io.BytesIO(data))


_BUILDERS: dict[str, Any] = {
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *rest: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *rest: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda build, kind, arguments, state: build(*arguments),
    "torch.storage._load_from_bytes": _from_bytes,
    "_codecs.encode": lambda text, encoding: str(text).encode("latin1"),
    "numpy.dtype": _Dtype,
    **{f"numpy.{core}.multiarray._reconstruct": _Array for core in ("core", "_core")},
    **{f"numpy.{core}.numeric._frombuffer": _array for core in ("core", "_core")},
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], storage: Callable[[str, torch.dtype, int], Tensor]) -> None:
        super().__init__(file)
        self._storage, self._storages = storage, dict[str, Tensor]()

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "torch" and name.removesuffix("Storage") in _STORAGES and "Storage" in name:
            return _STORAGES[name.removesuffix("Storage")]
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        # A new object each time, since a file can set attributes on whatever it names.
        builder = _BUILDERS.get(f"{module}.{name}", _Inert)
        return type(name, (builder,), {}) if isinstance(builder, type) else lambda *given: builder(*given)

    def persistent_load(self, saved: Any) -> Any:
        _, dtype, key, _, count, *_ = saved
        if not isinstance(dtype, torch.dtype):
            return _Inert()
        if key not in self._storages:
            self._storages[key] = self._storage(str(key), dtype, int(count))
        return self._storages[key]


def load(path: str) -> object:
    """Return the content of a ``torch.save`` or ``pickle`` file, with unknown objects as dicts."""
    if not zipfile.is_zipfile(path):
        with open(path, "rb") as file:
            return _unwrap_arrays(_load_legacy(file))
    with zipfile.ZipFile(path) as archive:
        folder = archive.namelist()[0].partition("/")[0]
        order = f"{folder}/byteorder"
        if order in archive.namelist() and archive.read(order).decode() != sys.byteorder:
            raise UsageError("was saved on a machine with another byte order; save it there as .npz")

        def storage(key: str, dtype: torch.dtype, count: int) -> Tensor:
            data = np.frombuffer(bytearray(archive.read(f"{folder}/data/{key}")), np.uint8)
            return torch.from_numpy(data).view(dtype) if len(data) else torch.empty(0, dtype=dtype)

        return _unwrap_arrays(_Unpickler(io.BytesIO(archive.read(f"{folder}/data.pkl")), storage).load())


def _load_legacy(file: IO[bytes]) -> object:
    """Read one plain pickle, or torch's legacy format, in which the storages' bytes follow five pickles."""
    storages: dict[str, Tensor] = {}
    start, left = file.tell(), file.seek(0, io.SEEK_END)
    file.seek(start)

    def storage(key: str, dtype: torch.dtype, count: int) -> Tensor:
        nonlocal left
        if (left := left - count * dtype.itemsize) < 0 or count < 0:
            raise pickle.UnpicklingError("it is cut short")
        return storages.setdefault(key, torch.zeros(count, dtype=dtype))

    first = _Unpickler(file, storage).load()
    if not (isinstance(first, int) and first == _MAGIC):
        return first
    _, _, content, keys = (_Unpickler(file, storage).load() for _ in range(4))
    for key in keys:
        file.read(8)  # its length, which is known
        size = storages[key].numel() * storages[key].element_size()
        if len(data := file.read(size)) < size:
            raise pickle.UnpicklingError("it is cut short")
        storages[key].view(torch.uint8).numpy()[:] = np.frombuffer(data, np.uint8)
    return content


def _unwrap_arrays(value: Any, depth: int = 3) -> Any:
    """Replace ``_Array`` stand-ins by their arrays, in dicts up to three levels deep and in a top-level sequence."""
    if isinstance(value, _Array):
        return value.get(_Array)
    if isinstance(value, _Inert) and not value and (fields := getattr(value, "arguments", ())):
        value = tuple(fields)
    if depth and isinstance(value, dict):
        return {key: _unwrap_arrays(each, depth - 1) for key, each in value.items()}
    return (
        tuple(_unwrap_arrays(each, depth - 1) for each in value)
        if depth == 3 and isinstance(value, tuple | list)
        else value
    )
