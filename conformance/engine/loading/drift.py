"""Detection of differences, such as monkeypatches, between the code in the user's process and a fresh import.

The ranks import the user's adapter afresh, so they could otherwise run other code than the user has in memory.
"""

import contextlib
import dis
import functools
import hashlib
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from conformance.core.declaration import Declaration
from conformance.engine.loading.references import Reference

Name = tuple[str, str]  # a module, and a dotted name in it
# The walk does not follow these packages' code. It still notices if one of their functions was replaced.
_NOT_ENTERED = {"torch", "numpy", "triton", "conformance", "_pytest", *sys.stdlib_module_names}
_PLAIN = (bool, int, float, str, type(None))
_MOST_NAMES = 5000


def names_in_reach(adapter: Declaration) -> dict[Name, tuple[Any, str]]:
    """Find the functions, classes and plain constants that the adapter's code refers to, directly or not.

    Returns (value, digest) for each (module, dotted name). Globals that the code itself assigns are left out.
    """
    walk = _Walk()
    for field in adapter.CODE:
        walk.enter(getattr(adapter, field))
    found = {name: entry for name, entry in walk.found.items() if name not in walk.assigned}
    return found | {("", "the adapter"): (adapter.function, _digest(adapter.function) or "")}


def differing(reference: Reference, held: dict[Name, str]) -> list[Name]:
    """Import the adapter afresh, and return the names whose digests differ from ``held``, the user's process's.

    Call this only in a child process.
    """
    fresh = names_in_reach(reference.load())
    return [name for name, (_, digest) in fresh.items() if not _alike(digest, held.get(name, digest))]


def _alike(ours: str, theirs: str) -> bool:
    """Compare two digests. If ``theirs`` has no bytecode hash (it ends in "#"), compare only what comes before."""
    return ours == theirs or (theirs.endswith("#") and ours.startswith(theirs))


class _Walk:
    """A recursive walk over the code that an adapter refers to, which records a digest for each name."""

    def __init__(self) -> None:
        self.found: dict[Name, tuple[Any, str]] = {}
        self.assigned: set[Name] = set()  # globals that the walked code assigns: state, not patches
        self._seen: set[int] = set()

    def enter(self, value: Any) -> None:
        value = getattr(value, "__func__", value) if isinstance(value, staticmethod | classmethod) else value
        if id(value) in self._seen or len(self.found) > _MOST_NAMES:
            return
        self._seen.add(id(value))
        if isinstance(value, Declaration):
            self.enter(value.function)
        elif isinstance(value, functools.partial):
            for part in (value.func, *value.args, *value.keywords.values()):
                self.enter(part)
        elif isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, type) and _entered(value.__module__) and "<locals>" not in value.__qualname__:
            for name, member in vars(value).items():
                if isinstance(member, FunctionType | staticmethod) or (
                    _is_the_users(value.__module__) and name[:2] != "__"
                ):
                    self._note((value.__module__, f"{value.__qualname__}.{name}"), member)
        elif not isinstance(value, type | ModuleType) and _entered(type(value).__module__):
            self.enter(type(value))

    def _function(self, function: FunctionType) -> None:
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # the cell is empty
                self.enter(cell.cell_contents)
        home = str(function.__globals__.get("__name__"))
        if not _entered(home):
            return
        codes = list(_nested(function.__code__))
        names = {name for code in codes for name in code.co_names}
        stores = (op for code in codes for op in dis.get_instructions(code) if op.opname == "STORE_GLOBAL")
        self.assigned |= {(home, op.argval) for op in stores}
        scopes = [(home, function.__globals__), *((n, vars(sys.modules[n])) for n in names if n in sys.modules)]
        visited = set()
        while scopes:
            module, scope = scopes.pop()
            if module in visited:
                continue
            for name in names & scope.keys():
                if isinstance(scope[name], ModuleType):
                    scopes.append((scope[name].__name__, vars(scope[name])))
                elif not name.startswith("__") and (_is_the_users(module) or callable(scope[name])):
                    self._note((module, name), scope[name])
            visited.add(module)

    def _note(self, name: Name, value: Any) -> None:
        digest = _digest(value)
        if digest is not None:
            self.found[name] = value, digest
        self.enter(value)


def _entered(module: str | None) -> bool:
    """Return whether the search for names that an adapter uses should descend into this module's code."""
    return module == "__main__" or str(module).partition(".")[0] not in _NOT_ENTERED


def _is_the_users(module: str) -> bool:
    """Return whether the module is the user's own, and not an installed library, whose variables are not compared."""
    return _entered(module) and "-packages" not in str(getattr(sys.modules.get(module), "__file__", ""))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _digest(value: Any) -> str | None:
    """Return a string that identifies a value across processes, or None if such values are not compared."""
    if isinstance(value, staticmethod | classmethod):
        return _digest(value.__func__)
    if isinstance(value, Declaration):
        return _digest(value.function)
    if isinstance(value, FunctionType):
        defaults = _digest([*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()])
        named = f"{value.__code__.co_qualname} {defaults} #"
        if sys.flags.optimize or "@py_builtins" in value.__globals__:  # pytest has rewritten its asserts
            return named
        constants = (c for code in _nested(value.__code__) for c in code.co_consts if isinstance(c, _PLAIN))
        text = repr([[(code.co_code, code.co_names) for code in _nested(value.__code__)], list(constants)])
        return named + hashlib.sha256(text.encode()).hexdigest()
    if isinstance(value, dict | list | tuple):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return repr(value) if 0 < len(items) < 200 and all(type(item) in _PLAIN for item in items) else None
    if type(value) in _PLAIN:
        return repr(value)
    return getattr(value if isinstance(value, type) else type(value), "__qualname__", None) if callable(value) else None
