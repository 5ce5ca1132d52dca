"""Importing one module of a library without the packages around it, where those cannot be imported."""

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from conformance.core.declaration import Shard

Context = Callable[[Shard], contextlib.AbstractContextManager[Any]]
ALONE = "its loss module is loaded without the package around it"


def import_alone(name: str, stubbed: Sequence[str] = ()) -> ModuleType:
    """The library's own file runs unchanged; its parent packages are empty stand-ins.

    Any name can be imported from a module in ``stubbed``, which may be a parent. Calling it raises.
    """
    top, *inner, _ = name.split(".")
    if name not in sys.modules:
        missing = [each for each in stubbed if each not in sys.modules]
        spec = importlib.util.find_spec(top)
        if spec is None or spec.submodule_search_locations is None:
            raise ModuleNotFoundError(f"No module named {top!r}", name=top)
        for depth in range(len(inner) + 1):
            package = importlib.util.module_from_spec(
                ModuleSpec(".".join([top, *inner[:depth]]), None, is_package=True)
            )
            package.__path__ = [os.path.join(root, *inner[:depth]) for root in spec.submodule_search_locations]
            package.__spec__.submodule_search_locations = package.__path__  # type: ignore[union-attr]
            package = sys.modules.setdefault(package.__name__, package)
            if depth:
                setattr(sys.modules[package.__name__.rpartition(".")[0]], inner[depth - 1], package)
        for each in missing:
            stub = sys.modules.setdefault(each, importlib.util.module_from_spec(ModuleSpec(each, None)))
            vars(stub)["__getattr__"] = functools.partial(_placeholder, each)
    return importlib.import_module(name)


def loaded_alone(name: str, stubbed: Sequence[str] = (), within: Context = contextlib.nullcontext) -> Context:
    """An adapter's ``context`` that imports a module alone. A ``setup`` would cost new processes for each group."""

    def context(shard: Shard) -> contextlib.AbstractContextManager[Any]:
        import_alone(name, stubbed)
        return within(shard)

    return context


def _placeholder(module: str, name: str) -> type:
    """A class, so that it can be a base class or an annotation."""
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*arguments: object, **keywords: object) -> None:
        raise NotImplementedError(f"{module}.{name} was called, but the adapter has stubbed it")

    return type(name, (), {"__init__": refuse})
