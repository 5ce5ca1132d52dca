"""Telling an implementation's stack frames from the suite's and torch's."""

import os
import re
import sysconfig
import traceback

import torch

from conformance.observation import Raised

_RUNNER = os.path.dirname(__file__) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STDLIB = sysconfig.get_path("stdlib") + os.sep
_FRAMES_SHOWN = 4


def is_plumbing(path: str) -> bool:
    standard = path.startswith(_STDLIB) and "-packages" not in path
    return standard or path.startswith((_RUNNER, _TORCH, "<frozen", "<string>"))


def raised(error: BaseException, phase: str, stranded: bool = False) -> Raised:
    stack = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in stack if not is_plumbing(frame.filename)] or stack[-1:]
    lines = [f"  {frame.filename}:{frame.lineno} in {frame.name}: {frame.line}" for frame in own[-_FRAMES_SHOWN:]]
    text = "\n".join(str(error).strip().splitlines()[:6])[:1000]
    summary = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return Raised(phase, summary, f"{os.path.basename(own[-1].filename)}:{own[-1].lineno}", "\n".join(lines), stranded)


def from_dump(dump: str) -> list[str]:
    """The implementation's frames in what ``faulthandler`` wrote, innermost first."""
    found = re.findall(r'File "(.*)", line (\d+) in (.*)', dump)
    own = [frame for frame in found if not is_plumbing(frame[0])] or found[:1]
    return [f"  {path}:{line} in {name}" for path, line, name in own[:_FRAMES_SHOWN]]
