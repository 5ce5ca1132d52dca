"""What all stand-ins need: to tell that they were used, and to know a CUDA device and a caller when they see one."""

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch

from .. import patching
from . import LACKING, VARIABLE

# These must know that there is no GPU. All other code is told that there is one.
_INSIDERS = {"torch", "triton", "bitsandbytes", __name__.partition(".")[0]}
_noted: set[str] = set()


def note(stand_in: str) -> None:
    if stand_in not in _noted:
        _noted.add(stand_in)
        with contextlib.suppress(FileNotFoundError):  # the run is over
            Path(os.environ[VARIABLE], stand_in).touch()


vars(note)["_dynamo_marked_constant"] = True  # as torch.compiler.assume_constant_result does, which is slow to import


def refuse(what: str) -> NoReturn:
    """Raise, and do not end the run: a library may be trying out what there is."""
    raise NotImplementedError(f"{LACKING} {what}")


def on_cpu(device: Any, stand_in: str = "tensors") -> Any:
    """Return the CPU for any way to name a CUDA device, and anything else as it is."""
    if isinstance(device, str) and device.startswith("cuda"):
        note(stand_in)
        return "cpu"
    if type(device) is int or (isinstance(device, torch.device) and device.type == "cuda"):
        note(stand_in)
        return torch.device("cpu")
    return device


def for_scripts(owner: Any, name: str, ours: Callable[..., Any], stand_in: str) -> None:
    """Replace a function for every caller but torch itself."""
    original = getattr(owner, name, None)

    def either(*args: Any, **kwargs: Any) -> Any:
        is_ours = not torch.compiler.is_compiling() and _package_of_caller() not in _INSIDERS
        if not is_ours:
            return original(*args, **kwargs)  # type: ignore[misc]
        note(stand_in)
        return ours(*args, **kwargs)

    if original is not None:
        setattr(owner, name, functools.update_wrapper(either, original))


def _package_of_caller() -> str:
    return sys._getframe(2).f_globals.get("__name__", "").partition(".")[0]


def change_arguments(owner: Any, name: str, **changes: Callable[[Any], Any]) -> None:
    """Pass each of these arguments of a function, or its default, through its change."""
    signature = inspect.signature(getattr(owner, name))

    def changed(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        call.arguments.update({key: changes[key](call.arguments[key]) for key in changes.keys() & call.arguments})
        return original(*call.args, **call.kwargs)

    patching.replace(owner, name, changed)


def nothing(*args: Any, **kwargs: Any) -> None:
    return None
