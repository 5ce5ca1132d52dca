"""Importing one module of a library without the packages around it, where those cannot be imported."""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


def import_alone(name: str) -> ModuleType:
    """The library's own file runs unchanged; its parent packages are empty stand-ins."""
    top, *inner, _ = name.split(".")
    if name not in sys.modules:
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
    return importlib.import_module(name)
