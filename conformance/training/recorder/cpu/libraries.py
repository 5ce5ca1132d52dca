"""What single libraries need beyond torch's stand-ins."""

from typing import Any

from .. import imports
from .common import change_arguments, note, nothing, on_cpu


def stand_in() -> None:
    imports.after("deepspeed.comm.torch", _deepspeed)
    imports.after("torchaudio._extension.utils", _torchaudio)
    imports.after("bitsandbytes", lambda module: note("bitsandbytes"))
    imports.after("transformers.modeling_utils", _transformers)
    imports.after("axolotl.utils.bench", _axolotl)


def _deepspeed(module: Any) -> None:
    note("deepspeed")
    module.build_shm_op = nothing


def _torchaudio(module: Any) -> None:
    """Its extension links against CUDA. Without it torchaudio still imports, and refuses what needs it."""
    note("torchaudio")
    module._load_lib = lambda name: False


def _transformers(module: Any) -> None:
    """A ``device_map`` may name a GPU by its index, which ``torch.device`` refuses if there is none."""
    if hasattr(module, "is_accelerator_device"):
        change_arguments(module, "is_accelerator_device", device=on_cpu)


def _axolotl(module: Any) -> None:
    """It logs a GPU's memory by that GPU's index too."""
    change_arguments(module, "get_gpu_memory_usage", device=lambda device: on_cpu(device, "queries"))
