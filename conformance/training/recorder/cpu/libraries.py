"""What single libraries need beyond torch's stand-ins."""

from typing import Any

from .. import imports
from .common import note, nothing


def stand_in() -> None:
    imports.after("deepspeed.comm.torch", _deepspeed)
    imports.after("torchaudio._extension.utils", _torchaudio)
    imports.after("bitsandbytes", lambda module: note("bitsandbytes"))


def _deepspeed(module: Any) -> None:
    note("deepspeed")
    module.build_shm_op = nothing


def _torchaudio(module: Any) -> None:
    """Its extension links against CUDA. Without it torchaudio still imports, and refuses what needs it."""
    note("torchaudio")
    module._load_lib = lambda name: False
