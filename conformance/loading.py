"""From what a user names to adapters, and to references by which ranks find them again."""

import contextlib
import hashlib
import importlib
import importlib.util
import os
import sys
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType

from conformance import adapters
from conformance.declaration import Adapter
from conformance.errors import BrokenPlugin, UsageError, suggest


@dataclass(frozen=True)
class Reference:
    """An adapter as a module's attribute, or pickled whole if it is no such thing."""

    module: str | None
    file: str | None
    attribute: str = ""
    pickled: bytes | None = None

    def load(self) -> Adapter:
        module = _import(self.module, self.file) if self.module else None
        if self.pickled is None:
            return getattr(module, self.attribute)
        import cloudpickle

        return cloudpickle.loads(self.pickled)


@dataclass(frozen=True)
class Implementation:
    name: str
    spec: str  # what names it on a command line
    adapter: Adapter
    reference: Reference
    strict: bool = False
    version: str | None = None  # of its library, if it is listed
    env: Mapping[str, str] = field(default_factory=dict)  # what importing its module set

    def environment(self, on_cpu: bool) -> dict[str, str]:
        """The variables that its ranks get."""
        return {**self.env, **self.adapter.env, **(self.adapter.cpu_env if on_cpu else {})}


def resolve(
    subjects: Iterable[str | os.PathLike[str] | Adapter], problems: list[str] | None = None
) -> list[Implementation]:
    """The implementations that these specs, names and adapters stand for; ours if there are none.

    Given ``problems``, another package's broken name is added to them instead of raising.
    """
    found: dict[int, Implementation] = {}
    for subject in list(subjects) or ["impls"]:
        try:
            each = _from_spec(os.fspath(subject)) if isinstance(subject, str | os.PathLike) else [_from_object(subject)]
        except BrokenPlugin as error:
            if problems is None:
                raise
            problems.append(str(error))
            continue
        for implementation in each:
            found.setdefault(id(implementation.adapter), implementation)
    # Results are told apart by name, so no two may share one.
    unique = list(found.values())
    for rename in (
        lambda each, _: each.reference.attribute or each.name,
        lambda each, _: each.spec,
        lambda each, n: f"{each.name}#{n}",
    ):
        counts = Counter(each.name for each in unique)
        unique = [
            replace(each, name=rename(each, n)) if counts[each.name] > 1 else each for n, each in enumerate(unique, 1)
        ]
    return unique


def _from_spec(spec: str) -> list[Implementation]:
    return [_from_listed(entry.require()) for entry in adapters.lookup(spec)] or _from_module(spec)


def _from_listed(entry: adapters.Listed) -> Implementation:
    try:
        found, *others = _from_module(entry.target)
        if others:
            raise UsageError(f"{entry.target} has several adapters; name one, as module:adapter")
    except UsageError as error:
        if entry.foreign:
            raise BrokenPlugin(f"{entry.name}, from the package {entry.distribution}, is broken: {error}") from None
        raise
    version = f"{entry.distribution} {entry.version}"
    return replace(found, name=entry.name, spec=entry.name, strict=entry.strict, version=version)


def _from_module(spec: str) -> list[Implementation]:
    source, colon, attribute = spec.rpartition(":")
    if not colon or os.path.isfile(spec):
        source, attribute = spec, ""
    with _own_environment(source) as env:
        module = open_module(source, bare=not colon)
    declared = {name: value for name, value in vars(module).items() if isinstance(value, Adapter)}
    if attribute and attribute not in declared:
        if not hasattr(module, attribute):
            raise UsageError(f"{source} has no adapter {attribute!r}{suggest(attribute, declared)}")
        raise UsageError(f"{spec} is not an adapter: decorate it with @conformance.adapter(layout=...)")
    if not declared:
        raise UsageError(f"{source} has no adapters: decorate a function with @conformance.adapter(layout=...)")
    return [
        Implementation(
            name if value.name == "<lambda>" else value.name,
            f"{source}:{name}",
            value,
            Reference(module.__name__, module.__file__, name),
            env=env,
        )
        for name, value in declared.items()
        if attribute in ("", name)
    ]


def _from_object(subject: object) -> Implementation:
    if not isinstance(subject, Adapter):
        raise UsageError(f"{subject!r} is not an adapter: decorate it with @conformance.adapter(layout=...)")
    module = sys.modules.get(getattr(subject.function, "__module__", None) or "")
    file = getattr(module, "__file__", None)
    attribute = next((name for name, value in vars(module).items() if value is subject), "") if module else ""
    spec = f"{os.path.relpath(file)}:{attribute}" if file and attribute else f"FILE.py:{subject.name}"
    # Importing a main script would run it again.
    importable = module.__name__ if module and file and module.__name__ != "__main__" else None
    if importable and attribute:
        return Implementation(subject.name, spec, subject, Reference(importable, file, attribute))
    from conformance import pickling

    try:
        pickled = pickling.dumps(subject)
    except Exception as error:
        raise UsageError(f"cannot send {subject.name} to the ranks ({error}): define it in a module") from None
    return Implementation(subject.name, spec, subject, Reference(importable, file, pickled=pickled))


_set_by_import: dict[str, dict[str, str]] = {}


@contextlib.contextmanager
def _own_environment(source: str) -> Iterator[dict[str, str]]:
    """Variables that an adapter's module sets belong to its ranks alone, not to the next implementation's."""
    before, changed = dict(os.environ), _set_by_import.setdefault(source, {})
    try:
        yield changed
    finally:
        changed.update(os.environ.items() - before.items())
        for name in changed.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)


def open_module(source: str, bare: bool = False) -> ModuleType:
    """Import a dotted name or a path, or say why not."""
    is_path = source.endswith(".py") or os.sep in source
    if is_path and not os.path.isfile(source):
        raise UsageError(f"there is no file {source}")
    if not is_path and "" not in sys.path and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # as `python -m conformance` has it
    try:
        return _import_file(Path(source).resolve()) if is_path else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            if bare:
                hint = suggest(source, adapters.names())
                raise UsageError(f"{source!r} is no listed name, file or module{hint}") from None
            raise UsageError(f"there is no module {source!r}") from None
        stack = traceback.extract_tb(error.__traceback__)
        own = [f for f in stack if not f.filename.startswith((os.path.dirname(__file__) + os.sep, "<frozen"))]
        where = f" ({own[-1].filename}:{own[-1].lineno})" if own else ""
        kind = "" if isinstance(error, UsageError) else f"{type(error).__name__}: "
        raise UsageError(f"cannot import {source}{where}: {kind}{error}") from None


def _import_file(file: Path) -> ModuleType:
    """Under its own name and beside its neighbours, as Python or pytest would import it."""
    root, parts = file.parent, [] if file.stem == "__init__" else [file.stem]
    while (root / "__init__.py").exists():
        root, parts = root.parent, [root.name, *parts]
    if str(root) not in sys.path:
        sys.path.append(str(root))
    importlib.invalidate_caches()
    name = ".".join(parts)
    if _location(name) != file:  # another module has the name
        name = f"{file.stem}_{hashlib.sha256(bytes(file)).hexdigest()[:8]}".replace(".", "_")
    return _import(name, str(file))


def _import(name: str, file: str | None) -> ModuleType:
    if name in sys.modules or file is None or _location(name) == Path(file).resolve():
        return importlib.import_module(name)
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise UsageError("it is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _location(name: str) -> Path | None:
    with contextlib.suppress(ImportError, ValueError):
        if (spec := importlib.util.find_spec(name)) and spec.origin:
            return Path(spec.origin).resolve()
    return None
