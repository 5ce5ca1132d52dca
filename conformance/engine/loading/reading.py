"""Reading of the adapter declarations in a module. For a user's module, this runs in a child process."""

import os
import sys
import traceback
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, NoReturn

import cloudpickle

from conformance import adapters
from conformance.core import pickling, registry
from conformance.core.declaration import Adapter, Trainer
from conformance.core.errors import NoAdapter, UsageError, suggest
from conformance.engine.loading import references
from conformance.engine.loading.references import Reference

_SUITE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep


@dataclass(frozen=True)
class Found:
    """An adapter found in a module, with the reference by which a rank loads it again."""

    adapter: Adapter
    reference: Reference
    env: dict[str, str]  # the environment variables that importing its module set


def split_spec(spec: str) -> tuple[str, str]:
    """Split "source:attribute" into the file or module and the attribute, which is "" if none is named."""
    source, colon, attribute = spec.rpartition(":")
    return (source, attribute) if colon and not os.path.isfile(spec) else (spec, "")


def adapters_in(spec: str) -> list[Found]:
    """Import the module in ``spec``, and return the adapter that ``spec`` names, or all of them if it names none."""
    (source, attribute), before = split_spec(spec), dict(os.environ)
    with registry.listening() as made:
        module, reference = open_module(source, bare=source == spec)
    declared = {name: value for name, value in vars(module).items() if isinstance(value, Adapter)}
    if attribute and attribute not in declared:
        if not hasattr(module, attribute.partition(".")[0]):
            raise UsageError(f"{source} has no adapter {attribute!r}{suggest(attribute, declared)}")
        raise NoAdapter(f"{spec} is not an adapter: `conformance init {spec}` writes one")
    held = {id(each) for value in declared.values() for each in (value, value.function)}
    if not attribute and (
        lost := [each.name for each, home in made if home == module.__name__ and id(each) not in held]
    ):
        raise UsageError(
            f"{source} has adapters with no module-level name, so they would not be checked: {', '.join(lost)}. "
            f"Give each a name of its own, with @conformance.adapter outermost, or name one as {source}:NAME"
        )
    if not declared:
        raise UsageError(
            f"{source} has no adapters: decorate a function with @conformance.adapter or @conformance.trainer, "
            f"or name one as {source}:NAME"
        )
    names: dict[Adapter, str] = {}
    for name, value in declared.items():
        if attribute in ("", name):
            names.setdefault(value, name)
    env = dict(os.environ.items() - before.items())
    return [Found(value, replace(reference, attribute=name), env) for value, name in names.items()]


def declarations_in(spec: str) -> bytes:
    """Return the result of ``adapters_in`` pickled, without the adapters' functions, which only the ranks run."""
    references.distrust_stale_bytecode()
    found = adapters_in(spec)
    for rule in {each.adapter.split for each in found}:
        home = sys.modules.get(getattr(getattr(rule, "func", rule), "__module__", ""))
        if home and not home.__name__.startswith("conformance."):  # the runner calls `split`, but must not import it
            cloudpickle.register_pickle_by_value(home)
    return pickling.dumps([replace(each, adapter=_without_code(each.adapter)) for each in found])


def reference_to(source: str) -> Reference:
    """Return a reference to a file path or a dotted module name, without importing the module."""
    is_path = source.endswith(".py") or os.sep in source
    if is_path and not os.path.isfile(source):
        raise UsageError(f"there is no file {source}")
    return references.to_file(source) if is_path else references.to_module(source)


def open_module(source: str, bare: bool = False) -> tuple[ModuleType, Reference]:
    """Import a dotted name or a path, and return the module and its reference.

    Raises ``UsageError`` if that fails. ``bare`` means that the user gave no ":attribute", so that ``source`` may be a
    misspelt name from ``conformance list``.
    """
    reference = reference_to(source)
    try:
        module = reference.open()
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            if bare:
                hint = suggest(source, adapters.names())
                raise UsageError(f"{source!r} is not a file, a module or a name in `conformance list`{hint}") from None
            raise UsageError(f"there is no module {source!r}") from None
        own = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith((_SUITE, "<frozen"))]
        where = f" ({own[-1].filename}:{own[-1].lineno})" if own else ""
        kind = "" if isinstance(error, UsageError) else f"{type(error).__name__}: "
        # A function's own module may still load, though the package around it does not.
        in_a_package = not bare and any(os.path.basename(frame.filename) == "__init__.py" for frame in own[:1])
        raise (NoAdapter if in_a_package else UsageError)(f"cannot import {source}{where}: {kind}{error}") from None
    return module, replace(reference, file=getattr(module, "__file__", None))


def _without_code(adapter: Adapter) -> Adapter:
    if isinstance(adapter, Trainer):
        functions = [name for name in ("model", "batch", "reference") if callable(getattr(adapter, name))]
        adapter = replace(adapter, **dict.fromkeys(functions, _on_the_ranks))  # type: ignore[arg-type]
    return replace(
        adapter,
        function=_on_the_ranks,
        setup=adapter.setup and _on_the_ranks,
        context=adapter.context and _on_the_ranks,
    )


def _on_the_ranks(*arguments: Any, **keywords: Any) -> NoReturn:
    raise RuntimeError("this adapter's code is loaded only on the ranks")
