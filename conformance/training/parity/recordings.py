"""A reference on disk, for later comparisons. ``docs/check-training/parity.md`` describes the format."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from conformance.core.errors import UsageError
from conformance.training.judge.noise import Changes, Noise
from conformance.training.parity.commands import Run
from conformance.training.parity.reference import Reference
from conformance.training.recorder import records, steps, store

FORMAT = 1
INDEX = "recording.json"


@contextlib.contextmanager
def scratch_for(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder on the disk of ``folder``, which must be new or empty."""
    _require_free(folder)
    parent = next(parent for parent in (folder.resolve(), *folder.resolve().parents) if parent.exists())
    with tempfile.TemporaryDirectory(prefix=".conformance-", dir=parent) as scratch:
        yield Path(scratch)


def save(reference: Reference, folder: Path) -> None:
    """Turn the reference's temporary folder into a recording, and move it to ``folder``."""
    run = reference.run
    for claim in (run.folder / records.FOLDER).glob("*.claim"):
        claim.unlink()
    content = {"command": run.command, "is_cut": run.is_cut, "noise": reference.noise, "steps": _checksums(run.folder)}
    content = json.loads(json.dumps(content | {"stand_ins": run.stand_ins}, default=vars))
    (run.folder / INDEX).write_text(json.dumps({"format": FORMAT, "checksum": _checksum(content), **content}))
    _require_free(folder, but=run.folder.parents)
    folder.resolve().mkdir(parents=True, exist_ok=True)
    for name in (store.FOLDER, records.FOLDER, INDEX):  # not the folder itself, which may be a mount point
        os.rename(run.folder / name, folder / name)


def load(folder: Path) -> Reference:
    """Read a recording, and check all of it. Raises ``UsageError`` if it is damaged, or of a later format."""
    if not (folder / INDEX).is_file():
        raise UsageError(f"{folder} is not a recording: it has no {INDEX}. `conformance record` makes one")
    try:
        content = json.loads((folder / INDEX).read_bytes())
        found = content.pop("format")
        if type(found) is int and found > FORMAT:
            raise UsageError(f"{folder} is a recording of format {found}, and this release reads {FORMAT}: upgrade it")
        if found != FORMAT or content.pop("checksum") != _checksum(content):
            raise ValueError(f"{INDEX} has been changed")
        return _read(folder.absolute(), content)
    except UsageError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        why = f"{INDEX} is unreadable" if isinstance(error, json.JSONDecodeError | UnicodeError) else error
        raise UsageError(f"the recording {folder} is damaged: {why}. Record it again") from None


def _read(folder: Path, content: dict[str, Any]) -> Reference:
    for name, _ in sorted(_checksums(folder).items() ^ content["steps"].items()):
        raise ValueError(f"{records.FOLDER}/{name} is missing or has been changed")
    taken, tensors = steps.read(folder), store.Store(folder)
    for digest in sorted({digest for step in taken for rank in step.ranks for digest in rank.digests()}):
        try:
            is_intact = digest.isalnum() and store.digest(tensors.load(digest)) == digest
        except (OSError, ValueError, LookupError, TypeError, RuntimeError):
            is_intact = False
        if not is_intact:
            raise ValueError(f"{store.FOLDER}/{digest}.safetensors is missing or has been changed")
    fields = content["noise"]
    changes = {key: fields[key] and Changes(**fields[key]) for key in ("of_weights", "of_backward")}
    noise = Noise(**fields | changes)
    stand_ins = tuple(content.get("stand_ins", ()))
    return Reference(Run(content["command"], folder, taken, noise.outputs[0], content["is_cut"], stand_ins), noise)


def _require_free(folder: Path, but: Container[Path] = ()) -> None:
    if folder.exists() and (not folder.is_dir() or any(path not in but for path in folder.resolve().iterdir())):
        raise UsageError(f"{folder} was left alone, as it is not an empty folder: name a new one, or delete this one")


def _checksums(folder: Path) -> dict[str, str]:
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in sorted(records.files(folder))}


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
