"""Start the recorder once the process has imported torch. Python runs this file if its folder is on PYTHONPATH."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = "_xent_recorder"  # a name of its own, since the package around the recorder need not be installed here


def _start_after_torch(module: str) -> None:
    if _PACKAGE not in sys.modules:
        sys.modules[_PACKAGE] = package = ModuleType(_PACKAGE)
        package.__path__ = [os.path.dirname(_HERE)]
    after = importlib.import_module(f"{_PACKAGE}.imports").after
    after("torch", lambda torch: importlib.import_module(f"{_PACKAGE}.{module}").start())


def _run_the_hidden_sitecustomize() -> None:
    others = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if "XENT_RECORDER" in os.environ:
    _start_after_torch("hooks")
if "XENT_ON_CPU" in os.environ:
    _start_after_torch("cpu.starting")
_run_the_hidden_sitecustomize()
