"""File access: reads with a size limit, checks of output paths before a run, and atomic writes."""

import itertools
import os
import shutil
from pathlib import Path

from conformance.core.errors import UsageError

_INPUTS = (".py", ".toml", ".pt", ".npz", ".safetensors")


def read(path: str | os.PathLike[str], kind: str, limit: int) -> bytes:
    """Return the file's bytes. Raises ``UsageError``, calling the file a ``kind``, if it exceeds ``limit`` bytes."""
    with open(path, "rb") as file:
        too_big = os.fstat(file.fileno()).st_size > limit
        data = b"" if too_big else b"".join(itertools.islice(iter(lambda: file.read(2**20), b""), limit // 2**20 + 1))
    if too_big or len(data) > limit:
        raise UsageError(f"{path} is too big for a {kind}: the limit is {limit // 2**20:,} MiB")
    return data


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise ``UsageError`` now if ``path`` could not be written after the run. Its folders need not exist yet."""
    file = Path(path).absolute()
    if file.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder")
    nearest = next(parent for parent in (file, *file.parents) if parent.exists())
    if (nearest != file and not nearest.is_dir()) or not os.access(nearest, os.W_OK):
        raise UsageError(f"cannot write {path}: {nearest} is not a writable folder")


def check_output(path: str | os.PathLike[str]) -> None:
    """Raise ``UsageError`` if ``path`` is unwritable or looks like an input, as in ``--json my_adapters.py``."""
    check_writable(path)
    if Path(path).suffix in _INPUTS and Path(path).is_file():
        raise UsageError(f"will not overwrite {path}, which looks like an input: name a file for the output")


def check_script(path: str | os.PathLike[str]) -> None:
    """Raise ``UsageError`` if ``path`` is unwritable, or holds anything but an earlier replay's script."""
    check_writable(path)
    if Path(path).is_file() and (text := read(path, "script", 2**28)) and b"torchrun --standalone" not in text[:2000]:
        raise UsageError(f"will not overwrite {path}, which was not written by an earlier replay --script")


def check_test(path: str | os.PathLike[str]) -> None:
    """Raise ``UsageError`` if ``path`` is unwritable, is no Python file, or holds anything but an earlier such test."""
    check_writable(path)
    if Path(path).suffix != ".py":
        raise UsageError(f"pytest would not run {path}: give the test a name such as test_bug.py")
    if Path(path).is_file() and (text := read(path, "test", 2**28)) and b"It starts its own ranks" not in text[:200]:
        raise UsageError(f"will not overwrite {path}, which was not written by an earlier replay --test")


def write(path: str | os.PathLike[str], text: str) -> None:
    """Write ``text``, creating folders as needed. A regular file is replaced atomically, and keeps its permissions."""
    data = text.encode(errors="replace")
    try:
        if Path(path).exists() and not Path(path).is_file():  # /dev/stdout, or a pipe
            Path(path).write_bytes(data)
            return
        file = Path(path).resolve()
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_name(f".{file.name}.{os.getpid()}")
        try:
            draft.write_bytes(data)
            if file.exists():
                shutil.copymode(file, draft)
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
