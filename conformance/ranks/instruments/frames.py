"""Telling the stack frames of the implementation under test from the suite's and torch's."""

import functools
import inspect
import linecache
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType

import torch

from conformance.ranks.instruments.observation import Raised

_SUITE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_ADAPTERS = f"{_SUITE}adapters{os.sep}"
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STDLIB = sysconfig.get_path("stdlib") + os.sep
_FRAMES_SHOWN = 4


def _is_ours(path: str) -> bool:
    return path.startswith(_SUITE) and not path.startswith(_ADAPTERS)


@functools.cache
def is_plumbing(path: str) -> bool:
    """Return whether a source file belongs to Python, torch, Triton or the suite, and not to the implementation."""
    standard = path.startswith(_STDLIB) and "-packages" not in path
    installed = any(f"-packages{os.sep}{name}" in path for name in (f"triton{os.sep}", "typing_extensions"))
    return standard or installed or _is_ours(path) or path.startswith((_TORCH, "<frozen", "<string>"))


def own_frames() -> Iterator[FrameType]:
    """Iterate over the implementation's frames on the current stack, innermost first."""
    return (frame for frame, _ in traceback.walk_stack(sys._getframe()) if not is_plumbing(frame.f_code.co_filename))


def caller() -> str:
    """Return "file:line" of the implementation's innermost frame, or a fixed phrase if only autograd is running."""
    frame = next(own_frames(), None)
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else "a step of autograd"


def quoted(frame: FrameType) -> str:
    """Return "file:line: text" for the line that a frame is running, or ran last."""
    path, number = frame.f_code.co_filename, frame.f_lineno
    return f"{os.path.basename(path)}:{number}: {linecache.getline(path, number).strip()}".removesuffix(": ")


def line() -> str:
    """Return the text of the line that the implementation is running, or "" if it has no frame on the stack."""
    frame = next(own_frames(), None)
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno) if frame else ""


def direct_caller() -> FrameType | None:
    """Return the innermost frame outside the suite if it is the implementation's, and otherwise None."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if not _is_ours(frame.f_code.co_filename):
            return None if is_plumbing(frame.f_code.co_filename) else frame
    return None


def source(frame: FrameType) -> str:
    """Return the source of the frame's function, or only of its current line if it is at module level."""
    if frame.f_code.co_name == "<module>":
        return linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    return _function_source(frame.f_code)


def file_source(frame: FrameType) -> str:
    return "".join(linecache.getlines(frame.f_code.co_filename))


@functools.cache
def _function_source(code: CodeType) -> str:
    try:
        return inspect.getsource(code)
    except (OSError, SyntaxError):
        return ""


def raised(error: BaseException, phase: str, stranded: bool = False) -> Raised:
    """Summarise an exception as a ``Raised``, keeping the implementation's last few frames of its traceback."""
    stack = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in stack if not is_plumbing(frame.filename)] or stack[-1:]
    lines = [f"  {frame.filename}:{frame.lineno} in {frame.name}: {frame.line}" for frame in own[-_FRAMES_SHOWN:]]
    text = "\n".join(str(error).strip().splitlines()[:6])[:1000]
    return Raised(
        phase,
        type(error).__name__,
        text,
        f"{os.path.basename(own[-1].filename)}:{own[-1].lineno}",
        "\n".join(lines),
        stranded,
    )


def from_dump(dump: str) -> list[str]:
    """Extract the implementation's frames from a ``faulthandler`` dump, as lines of text, innermost first."""
    found = re.findall(r'File "(.*)", line (\d+) in (.*)', dump)
    own = [frame for frame in found if not is_plumbing(frame[0])] or found[:1]
    return [f"  {path}:{line} in {name}" for path, line, name in own[:_FRAMES_SHOWN]]
