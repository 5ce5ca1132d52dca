"""What single libraries need beyond torch's stand-ins."""

from typing import Any

from .. import imports
from .common import note, nothing


def stand_in() -> None:
    imports.after("deepspeed.comm.torch", _deepspeed)


def _deepspeed(module: Any) -> None:
    note("deepspeed")
    module.build_shm_op = nothing
