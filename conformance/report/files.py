"""File access: reads with a size limit, a check that a path can be written, and atomic writes."""

import itertools
import os
import shutil
import tempfile
from pathlib import Path

from conformance.core.errors import UsageError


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


def is_regular(path: str | os.PathLike[str]) -> bool:
    """Return whether writing to ``path`` would replace a file, as opposed to making one or adding to a stream."""
    streams = "/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/"  # which the shell may have sent to a file
    return os.path.isfile(path) and not os.path.abspath(path).startswith(streams)


def write(path: str | os.PathLike[str], text: str) -> None:
    """Write ``text``, creating folders as needed. A regular file is replaced atomically, and keeps its permissions.

    This overwrites whatever file is there. To spare the user's own files, call ``outputs.write`` instead.
    """
    data = text.encode(errors="replace")
    try:
        if os.path.exists(path) and not is_regular(path):
            with open(path, "ab") as stream:
                stream.write(data)
            return
        file = Path(path).resolve()
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".conformance-", dir=file.parent) as folder:
            draft = Path(folder, file.name)
            draft.write_bytes(data)
            if file.exists():
                shutil.copymode(file, draft)
            draft.replace(file)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
