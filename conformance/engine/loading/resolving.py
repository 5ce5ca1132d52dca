"""Resolution of what a user asks to check (files, modules, listed names or adapter objects) into implementations."""

import os
import pickle
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any, Generic

from conformance.core import pickling
from conformance.core.declaration import D, Declaration
from conformance.core.errors import BrokenPlugin, NoAdapter, UsageError
from conformance.core.settings import DEFAULT_TIMEOUT
from conformance.engine.loading import drift, reading
from conformance.engine.loading.names import Listed
from conformance.engine.loading.references import Reference
from conformance.ranks.processes import child
from conformance.ranks.processes.timeouts import import_timeout

Requested = str | os.PathLike[str] | Declaration
DEFAULTS = "impls"  # the name that stands for all default implementations


@dataclass(frozen=True)
class Implementation(Generic[D]):
    """One loss or training step to check: its declaration, its name in reports, and how the ranks load it."""

    name: str
    spec: str  # what names it on a command line
    declaration: D  # if it comes from a user's file, the user's functions are left out of it
    reference: Reference
    strict: bool = False
    version: str | None = None  # of its library, if it is listed
    env: Mapping[str, str] = field(default_factory=dict)  # environment variables that importing its module set
    notes: tuple[str, ...] = ()
    reading: str | None = None  # if it is a plain function, a sentence on what it was taken to compute
    source: str | None = None  # the name of the user's file or module that holds it, without folders or ".py"
    was_named_whole: bool = False  # whether that was requested with all of its adapters

    def environment(self, on_cpu: bool) -> dict[str, str]:
        """Return the environment variables to set on the ranks."""
        return {**self.env, **self.declaration.env, **(self.declaration.cpu_env if on_cpu else {})}

    def is_interpreted(self, on_cpu: bool) -> bool:
        """Return whether its Triton kernels run in the interpreter, thousands of times slower than compiled."""
        return self.environment(on_cpu).get("TRITON_INTERPRET") == "1"


AnyImplementation = Implementation[Any]


def resolve(
    requests: Iterable[Requested],
    listed: Sequence[Listed],
    *,
    problems: list[str] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    infer: Callable[[str], AnyImplementation] | None = None,
) -> list[AnyImplementation]:
    """Return the requested implementations, with unique names. With no request, return the default ones in ``listed``.

    If another package's entry in ``listed`` fails to load, its error is appended to ``problems``, or raised if that is
    None. ``infer``, if given, builds the implementation for a request that names a function with no ``@adapter``.
    """
    found: dict[object, AnyImplementation] = {}
    for requested in list(requests) or [DEFAULTS]:
        try:
            loaded = _load(requested, listed, import_timeout(timeout))
        except NoAdapter:
            if infer is None:
                raise
            loaded = [infer(str(requested))]
        except BrokenPlugin as error:
            if problems is None:
                raise
            problems.append(str(error))
            continue
        for one in loaded:
            found.setdefault((one.reference.file or one.spec, one.reference.attribute or one.declaration), one)
    # Results are told apart by name, so no two may share one.
    unique = list(found.values())
    for rename in (
        lambda one, number: one.reference.attribute or one.name,
        lambda one, number: one.spec,
        lambda one, number: f"{one.name}#{number}",
    ):
        counts = Counter(one.name for one in unique)
        unique = [replace(one, name=rename(one, n)) if counts[one.name] > 1 else one for n, one in enumerate(unique, 1)]
    return unique


def _load(requested: Requested, listed: Sequence[Listed], timeout: float) -> list[AnyImplementation]:
    if not isinstance(requested, str | os.PathLike):
        return [_from_object(requested, timeout)]
    spec = os.fspath(requested)
    entries = [entry for entry in listed if spec == entry.name or (spec == DEFAULTS and entry.default)]
    if entries:
        return [_from_listed(entry.require(), timeout) for entry in entries]
    return _from_module(spec, timeout, [DEFAULTS, *(entry.name for entry in listed)])


def _from_listed(entry: Listed, timeout: float) -> AnyImplementation:
    try:
        found, *others = _from_module(entry.target, timeout)
        if others:
            raise UsageError(f"{entry.target} has several adapters; name one, as module:adapter")
    except UsageError as error:
        if entry.foreign:
            raise BrokenPlugin(f"{entry.name}, from the package {entry.distribution}, is broken: {error}") from None
        raise UsageError(str(error)) from None  # not `NoAdapter`, or its name would be taken for a plain function's
    found = replace(found, name=entry.name, spec=entry.name, source=entry.name, was_named_whole=False)
    return replace(found, strict=entry.strict, version=f"{entry.distribution} {entry.version}")


def _from_module(spec: str, timeout: float, names: Sequence[str] = ()) -> list[AnyImplementation]:
    """Load ``spec``, a file or module with an optional ":name". If it is missing, suggest the nearest of ``names``."""
    source = reading.split_spec(spec)[0]
    if source.startswith("conformance.") and reading.reference_to(source).file is None:  # ours import no library here
        declared = [replace(found, env={}) for found in reading.declarations_in(spec)]
    else:
        declared = pickle.loads(
            child.run(f"cannot import {source}", timeout, reading.pickled_declarations, spec, names)
        )
    return [
        Implementation(
            name=found.reference.attribute if found.declaration.name == "<lambda>" else found.declaration.name,
            spec=f"{source}:{found.reference.attribute}",
            declaration=found.declaration,
            reference=found.reference,
            env=found.env,
            source=os.path.basename(source).removesuffix(".py").rpartition(".")[2],
            was_named_whole=source == spec,
        )
        for found in declared
    ]


def _from_object(requested: object, timeout: float) -> AnyImplementation:
    """Build an implementation from an adapter object that was passed to ``conformance.check``."""
    if not isinstance(requested, Declaration):
        raise UsageError(
            f"{requested!r} is not an adapter: decorate it with @conformance.adapter or @conformance.trainer, or name "
            "it as 'module:function'"
        )
    module = sys.modules.get(getattr(requested.function, "__module__", None) or "")
    file = getattr(module, "__file__", None)
    attribute = next((name for name, value in vars(module).items() if value is requested), "") if module else ""
    spec = f"{os.path.relpath(file)}:{attribute}" if file and attribute else f"FILE.py:{requested.name}"
    # Importing a main script would run it again.
    importable = module.__name__ if module and file and module.__name__ != "__main__" else None
    reference = Reference(importable, file, attribute)
    if not (importable and attribute):
        reference = Reference(importable, file, pickled=_pickled(requested, requested.name))
    reference = _with_monkeypatches(requested, reference, timeout)
    changed = ", ".join(f"{owner}.{name}" for owner, name, _ in reference.changes)
    notes = (f"the ranks were given the caller's {changed}, which a fresh import does not give",) if changed else ()
    return Implementation(requested.name, spec, requested, reference, notes=notes)


def _with_monkeypatches(requested: Declaration, reference: Reference, timeout: float) -> Reference:
    """Return ``reference`` with the user's monkeypatches added, so that the ranks run the code that is in memory.

    Raises ``UsageError`` if a difference from a fresh import cannot be sent, as when the adapter's file was edited.
    """
    held = drift.names_in_reach(requested)
    digests = {name: digest for name, (_, digest) in held.items()}
    doing = f"cannot import {requested.name} in a new process, as each rank must"
    while names := child.run(doing, timeout, drift.differing, reference, digests):
        sent = {(owner, name) for owner, name, _ in reference.changes}
        stuck = [name for name in names if name in sent or not name[0]]
        if stuck:
            raise UsageError(
                f"{'.'.join(filter(None, stuck[0]))} of {requested.name} differs from a fresh import, which is what "
                "the ranks would run: was its file edited since it was imported? Reload it, or name the file"
            )
        changes = [(name[0], name[1], _pickled(held[name][0], f"the changed {'.'.join(name)}")) for name in names]
        reference = replace(reference, changes=(*reference.changes, *changes))
    return reference


def _pickled(value: object, name: str) -> bytes:
    if isinstance(value, FunctionType) and hasattr(value, "__wrapped__"):
        # A wrapper has the name of the function it wraps, and would be pickled by that name. A copy goes by value.
        original = value
        value = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, value.__closure__)
        value.__kwdefaults__ = original.__kwdefaults__
    try:
        return pickling.dumps(value)
    except Exception as error:
        raise UsageError(f"cannot pickle {name} for the ranks ({error}): define it in an importable module") from None
