"""Import of one module of a library without its parent packages, for when those cannot be imported."""

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


def import_alone(name: str, stubbed: Sequence[str] = ()) -> ModuleType:
    """Import the module ``name`` unchanged, with empty stand-ins for its parent packages, and return it.

    Each module in ``stubbed``, which may be a parent, yields a placeholder for any name. Calling a placeholder raises.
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


def _placeholder(module: str, name: str) -> type:
    """Return a stand-in for ``module.name``. It is a class, so that it works as a base class or an annotation."""
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*arguments: object, **keywords: object) -> None:
        raise NotImplementedError(
            f"{module}.{name} was called, but the adapter has stubbed it. Write an adapter that imports the real "
            f"{module}, or use the version of the library that docs/check-a-loss/libraries.md names"
        )

    return type(name, (), {"__init__": refuse})
