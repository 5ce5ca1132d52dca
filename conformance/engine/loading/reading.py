"""Finding the ``@adapter`` and ``@trainer`` declarations in a module. A user's module is read in a child process."""

import os
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, NoReturn

import cloudpickle

from conformance.core import pickling, registry
from conformance.core.declaration import Declaration
from conformance.core.errors import NoAdapter, UsageError, suggest
from conformance.engine.loading import references
from conformance.engine.loading.references import Reference

_SUITE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep


@dataclass(frozen=True)
class Found:
    """An adapter or a trainer that was found in a module, with the reference by which a rank loads it again."""

    declaration: Declaration
    reference: Reference
    env: dict[str, str]  # the environment variables that importing its module set


def split_spec(spec: str) -> tuple[str, str]:
    """Split "source:attribute" into the file or module and the attribute, which is "" if none is named."""
    source, colon, attribute = spec.rpartition(":")
    return (source, attribute) if colon and not os.path.isfile(spec) else (spec, "")


def declarations_in(spec: str, names: Sequence[str] = ()) -> list[Found]:
    """Import the module in ``spec``, and return the declaration that ``spec`` names, or all of them if it names none.

    If there is no such module, the error suggests the nearest of ``names``, which ``conformance list`` shows.
    """
    (source, attribute), before = split_spec(spec), dict(os.environ)
    with registry.listening() as made:
        module, reference = open_module(source, names if source == spec else None)
    declared = {name: value for name, value in vars(module).items() if isinstance(value, Declaration)}
    if attribute and attribute not in declared:
        if not hasattr(module, attribute.partition(".")[0]):
            raise UsageError(f"{source} has no adapter {attribute!r}{suggest(attribute, declared)}")
        raise NoAdapter(f"{spec} is not an adapter: `conformance init {spec}` writes one")
    held = {id(part) for value in declared.values() for part in (value, value.function)}
    lost = [value.name for value, home in made if home == module.__name__ and id(value) not in held]
    if lost and not attribute:
        raise UsageError(
            f"{source} has adapters with no module-level name, so they would not be checked: {', '.join(lost)}. "
            f"Give each a name of its own, with @conformance.adapter outermost, or name one as {source}:NAME"
        )
    if not declared:
        raise UsageError(
            f"{source} has no adapters: decorate a function with @conformance.adapter or @conformance.trainer, "
            f"or name one as {source}:NAME"
        )
    attributes: dict[Declaration, str] = {}
    for name, value in declared.items():
        if attribute in ("", name):
            attributes.setdefault(value, name)
    env = dict(os.environ.items() - before.items())
    return [Found(value, replace(reference, attribute=name), env) for value, name in attributes.items()]


def pickled_declarations(spec: str, names: Sequence[str]) -> bytes:
    """Pickle the result of ``declarations_in`` for the suite's main process, which must never import the user's module.

    Functions that only the ranks call are left out. Any other, such as an adapter's ``split``, is pickled by value.
    """
    references.distrust_stale_bytecode()
    stripped = []
    for found in declarations_in(spec, names):
        functions = {name: value for name, value in vars(found.declaration).items() if callable(value)}
        for name in functions.keys() - found.declaration.CODE:
            home = sys.modules.get(getattr(getattr(functions[name], "func", functions[name]), "__module__", ""))
            if home and not home.__name__.startswith("conformance."):
                cloudpickle.register_pickle_by_value(home)
        stand_ins: dict[str, Any] = dict.fromkeys(functions.keys() & found.declaration.CODE, only_on_the_ranks)
        stripped.append(replace(found, declaration=replace(found.declaration, **stand_ins)))
    return pickling.dumps(stripped)


def reference_to(source: str) -> Reference:
    """Return a reference to a file path or a dotted module name, without importing the module."""
    is_path = source.endswith(".py") or os.sep in source
    if is_path and not os.path.isfile(source):
        raise UsageError(f"there is no file {source}")
    return references.to_file(source) if is_path else references.to_module(source)


def open_module(source: str, names: Sequence[str] | None = None) -> tuple[ModuleType, Reference]:
    """Import a dotted name or a path, and return the module and its reference.

    Raises ``UsageError`` if that fails. ``names`` is None if the user wrote "source:attribute". Otherwise it has the
    names in ``conformance list``, and the error suggests the nearest if there is no such module.
    """
    reference = reference_to(source)
    try:
        module = reference.open()
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            if names is not None:
                hint = suggest(source, names)
                raise UsageError(f"{source!r} is not a file, a module or a name in `conformance list`{hint}") from None
            raise UsageError(f"there is no module {source!r}") from None
        own = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith((_SUITE, "<frozen"))]
        where = f" ({own[-1].filename}:{own[-1].lineno})" if own else ""
        kind = "" if isinstance(error, UsageError) else f"{type(error).__name__}: "
        # A function's own module may still load, though the package around it does not.
        in_a_package = names is None and any(os.path.basename(frame.filename) == "__init__.py" for frame in own[:1])
        raise (NoAdapter if in_a_package else UsageError)(f"cannot import {source}{where}: {kind}{error}") from None
    return module, replace(reference, file=getattr(module, "__file__", None))


def only_on_the_ranks(*arguments: Any, **keywords: Any) -> NoReturn:
    raise RuntimeError("a bug in the suite: its main process called a user's function, which only the ranks may call")
