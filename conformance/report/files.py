"""Reading files of a bounded size, and writing them so that a failure loses neither the run nor the old file."""

import itertools
import os
import shutil
from pathlib import Path

from conformance.core.errors import UsageError

_INPUTS = (".py", ".toml", ".pt", ".npz", ".safetensors")


def read(path: str | os.PathLike[str], kind: str, limit: int) -> bytes:
    with open(path, "rb") as file:
        too_big = os.fstat(file.fileno()).st_size > limit
        data = b"" if too_big else b"".join(itertools.islice(iter(lambda: file.read(2**20), b""), limit // 2**20 + 1))
    if too_big or len(data) > limit:
        raise UsageError(f"{path} is too big for a {kind}: the limit is {limit // 2**20:,} MiB")
    return data


def check_writable(path: str | os.PathLike[str]) -> None:
    """Refuse before the run what would fail after it. Missing folders are made on writing."""
    file = Path(path).absolute()
    if file.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder")
    nearest = next(parent for parent in (file, *file.parents) if parent.exists())
    if (nearest != file and not nearest.is_dir()) or not os.access(nearest, os.W_OK):
        raise UsageError(f"cannot write {path}: {nearest} is not a writable folder")


def check_output(path: str | os.PathLike[str]) -> None:
    """``check --json my_adapters.py`` is an easy slip."""
    check_writable(path)
    if Path(path).suffix in _INPUTS and Path(path).is_file():
        raise UsageError(f"will not overwrite {path}, which looks like an input: name a file for the output")


def check_script(path: str | os.PathLike[str]) -> None:
    check_writable(path)
    if Path(path).is_file() and (text := read(path, "script", 2**28)) and b"torchrun --standalone" not in text[:2000]:
        raise UsageError(f"will not overwrite {path}, which is no script of an earlier replay")


def write(path: str | os.PathLike[str], text: str) -> None:
    """Replace the file in one step."""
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
