"""References: picklable descriptions from which another process loads a user's ``@adapter`` or ``@trainer``."""

import contextlib
import hashlib
import importlib
import importlib.machinery
import importlib.util
import linecache
import os
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, ModuleType

from conformance.core.declaration import Declaration
from conformance.core.errors import UsageError


@dataclass(frozen=True)
class Reference:
    """Where to load an adapter from: a module's attribute, a pickle of the whole adapter, or generated source."""

    module: str | None
    file: str | None
    attribute: str = ""
    root: str | None = None  # goes first on the path, so that the file's neighbours come before anything installed
    pickled: bytes | None = None
    changes: tuple[tuple[str, str, bytes], ...] = ()  # the user's monkeypatches: (module, dotted name, pickled value)
    source: str | None = None  # the code of a generated module, which has no file

    def load(self) -> Declaration:
        """Import the adapter, apply ``changes``, and return the adapter. Call only on a rank or in a child process."""
        if self.source is not None:
            return self._from_source(self.source)
        module = None
        if self.module:
            distrust_stale_bytecode()
            module = self.open()
        for owner, dotted, value in self.changes:
            *path, name = dotted.split(".")
            holder: object = importlib.import_module(owner)
            for step in path:
                holder = getattr(holder, step)
            setattr(holder, name, pickle.loads(value))
        return getattr(module, self.attribute) if self.pickled is None else pickle.loads(self.pickled)

    def _from_source(self, source: str) -> Declaration:
        distrust_stale_bytecode()
        if self.root and self.root not in sys.path:
            sys.path.insert(0, self.root)
        module, path = ModuleType(self.attribute), f"{self.attribute}.py"
        sys.modules[self.attribute] = module  # where torch.compile looks for its globals
        linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
        exec(compile(source, path, "exec"), vars(module))
        return getattr(module, self.attribute)

    def open(self) -> ModuleType:
        """Import and return the module, with ``root`` first on ``sys.path``."""
        assert self.module is not None
        if self.root and sys.path[:1] != [self.root]:
            sys.path.insert(0, self.root)
        importlib.invalidate_caches()
        if self.module in sys.modules or self.file is None or _location(self.module) == Path(self.file).resolve():
            return importlib.import_module(self.module)
        spec = importlib.util.spec_from_file_location(self.module, self.file)
        if spec is None or spec.loader is None:
            raise UsageError("it is not a Python file")
        module = sys.modules[self.module] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[self.module]
            raise
        return module


def to_file(path: str) -> Reference:
    """Return a reference that imports a file as Python or pytest would: by its own name, with its folder on the path.

    If that name is taken or cannot be imported, the module gets a unique name instead.
    """
    file = Path(path).resolve()
    root, parts = file.parent, [] if file.stem == "__init__" else [file.stem]
    while (root / "__init__.py").exists():
        root, parts = root.parent, [root.name, *parts]
    name, top = ".".join(parts), parts[0]
    taken = top in sys.modules and not str(getattr(sys.modules[top], "__file__", "")).startswith(f"{root}{os.sep}")
    if taken or "." in file.stem or top in sys.stdlib_module_names:
        name = f"{file.stem}_{hashlib.sha256(bytes(file)).hexdigest()[:8]}".replace(".", "_")
    return Reference(name, str(file), root=str(root))


def to_module(name: str) -> Reference:
    """Return a reference to an installed module, or else to one in the working directory."""
    installed = _location(name.partition(".")[0], packages=True) is not None
    return Reference(name, None, root=None if installed else os.getcwd())


def _location(name: str, packages: bool = False) -> Path | None:
    with contextlib.suppress(ImportError, ValueError):
        if (spec := importlib.util.find_spec(name)) and (spec.origin or packages):
            return Path(spec.origin or "").resolve()
    return None


def distrust_stale_bytecode() -> None:
    """Patch this process's importer to recompile a source that was saved just after its bytecode was cached.

    Python validates bytecode by the source's size and its mtime in whole seconds, so it would miss a quick edit. The
    patch is never undone, because a loss may import lazily. So call this only on a rank or in a child process.
    """
    loader = importlib.machinery.SourceFileLoader
    if "get_code" in vars(loader):
        return
    cached_code = loader.get_code

    def get_code(self: importlib.machinery.SourceFileLoader, name: str) -> CodeType | None:
        source = self.get_filename(name)
        with contextlib.suppress(OSError):
            lag = os.stat(source).st_mtime_ns - os.stat(importlib.util.cache_from_source(source)).st_mtime_ns
            if 0 <= lag < 10**9:
                return self.source_to_code(self.get_data(source), source)
        return cached_code(self, name)

    loader.get_code = get_code  # type: ignore[method-assign,assignment]
