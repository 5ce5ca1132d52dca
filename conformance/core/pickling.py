"""Sending functions to another process by value."""

import importlib
import io
import marshal
import sys
from types import CodeType, ModuleType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):  # cloudpickle drops the file's name, and reports need it
            return marshal.loads, (marshal.dumps(obj),)
        # cloudpickle refuses a subclass of module, yet adds `torch.ops` to any function that names `torch` and `ops`.
        if isinstance(obj, ModuleType) and sys.modules.get(obj.__name__) is obj and type(obj) is not ModuleType:
            return importlib.import_module, (obj.__name__,)
        return super().reducer_override(obj)


def dumps(value: object) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream).dump(value)
    return stream.getvalue()
