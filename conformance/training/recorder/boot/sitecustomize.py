"""Start the recorder once the process has imported torch. Python runs this file if its folder is on PYTHONPATH."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))


class _AfterTorch:
    """An import hook that leaves finding torch to the others, and starts the recorder after torch has loaded."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch":
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, others), None)
        if spec is None or spec.loader is None:
            return spec
        load = spec.loader.exec_module

        def load_and_record(module: ModuleType) -> None:
            load(module)
            sys.meta_path.remove(self)
            _start_recorder()

        spec.loader.exec_module = load_and_record
        return spec


def _start_recorder() -> None:
    """Import the recorder under a name of its own, since the package around it need not be installed here."""
    package = ModuleType("_xent_recorder")
    package.__path__ = [os.path.dirname(_HERE)]
    sys.modules[package.__name__] = package
    importlib.import_module("_xent_recorder.hooks").start()


def _run_the_hidden_sitecustomize() -> None:
    others = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if "XENT_RECORDER" in os.environ:
    sys.meta_path.insert(0, _AfterTorch())
_run_the_hidden_sitecustomize()
