"""The folders of a case's recordings. A launcher's ranks may be on other machines, so they get and send copies."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from conformance.training.recorder import records, store
from conformance.training.recorder.plan import Plan

Files = dict[str, bytes]  # by their paths within a recording


def make(parent: str | Path, files: Files | None = None) -> str:
    """Make a folder for a recording."""
    folder = tempfile.mkdtemp(dir=parent)
    for part in (records.FOLDER, store.FOLDER):
        Path(folder, part).mkdir()
    unpack(files or {}, folder)
    return folder


def pack(folder: str) -> Files:
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).glob("*/*")}


def unpack(files: Files, folder: str) -> None:
    for name, content in files.items():
        Path(folder, name).write_bytes(content)


@contextlib.contextmanager
def on_this_machine(plan: Plan, followed: Files | None, written: Files) -> Iterator[Plan]:
    """Yield the plan for this rank. If it got ``followed``, it works on copies, and its files end up in ``written``."""
    if followed is None:
        yield plan
        return
    with tempfile.TemporaryDirectory(prefix="conformance-") as scratch:
        own = replace(plan, folder=make(scratch), follow=plan.follow and make(scratch, followed))
        yield own
        written |= pack(own.folder)
