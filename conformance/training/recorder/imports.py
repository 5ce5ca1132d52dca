"""Running code once the script has imported a module, without importing it for the script."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def after(name: str, then: Callable[[Any], None]) -> None:
    """Call ``then`` with the module ``name`` as soon as that has loaded."""
    if name in sys.modules:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, then))


class _Finder:
    """An import hook that leaves finding its module to the others."""

    def __init__(self, name: str, then: Callable[[Any], None]) -> None:
        self._name, self._then = name, then

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or spec.loader is None:
            return spec
        load = spec.loader.exec_module

        def load_and_go_on(module: ModuleType) -> None:
            load(module)
            sys.meta_path.remove(self)
            self._then(module)

        spec.loader.exec_module = load_and_go_on
        return spec
