"""``--device cpu``: stand-ins with which a script that was written for CUDA and NCCL runs on CPUs and gloo.

This module is the runner's side of it, and does not import torch. ``starting`` is the script's.
"""

import re
from pathlib import Path

VARIABLE = "XENT_ON_CPU"  # a folder, in which a process leaves an empty file for each stand-in that it has used
LACKING = "--device cpu has no stand-in for"
STAND_INS = {
    "queries": "asked about CUDA, torch describes one GPU for each rank, with no memory in use",
    "tensors": (
        "tensors for CUDA are on the CPU and say so: code that asks, as with is_cuda, takes its CPU path, and a move "
        "between devices makes no copy"
    ),
    "fsdp1": "FSDP1 is given the CPU as its device",
    "pinning": "pinned memory is ordinary memory",
    "streams": "CUDA's streams and events do nothing, so a missing wait cannot show",
    "random": "all random numbers are the CPU's, and a seed for CUDA alone does nothing",
    "autocast": "the CPU's autocast runs in place of CUDA's, and keeps fewer operations in fp32",
    "scaler": "the loss scaler is the CPU's",
    "gloo": "gloo runs in place of NCCL",
    "collectives": "the forms of collectives that gloo lacks are built from those that it has",
    "compile": "code under torch.compile runs uncompiled, so the compiler is not judged",
    "flex": "FlexAttention runs in torch's unfused form, which applies the mask's function to every block",
    "apex": "Megatron's LayerNorm calls torch's kernel in place of Apex's",
    "deepspeed": "DeepSpeed runs on its CPU accelerator, without its shared-memory extension",
    "bitsandbytes": "bitsandbytes is told that there is no GPU, and so has its kernels for CPUs",
    "torchaudio": "torchaudio is imported without its compiled extension",
}
# The errors of a script that has met a limit of the stand-ins, each with a group that names it,
_LIMITS = re.compile(
    rf"Error: {LACKING} (.+)"
    r"|Error: Could not run '(\S+)' with arguments from the '\w*CPU' backend"
    r"|Error: (\"\w+\" not implemented for '(?:Half|BFloat16|Float8\w+)')"
    r"|Error: (.*(?:ProcessGroupGloo|[Bb]ackend gloo) does not support .+|Cannot use .+ with Gloo)"
    r"|Error: No viable backend for (scaled_dot_product_attention)"
    r"|Error: If (capturable=True), params"
    r"|Error: Type (fp16) is not supported on your device"
    r"|Exception: You requested (gpu: .+)"
)
# and of one that has reached for CUDA itself.
_NO_CUDA = re.compile(
    r"Error: .*(?:not compiled with CUDA|not linked with support for cuda|from the 'CUDA' backend|CUDA_HOME"
    r"|No CUDA GPUs are available|Found no NVIDIA driver|libcuda|NCCL built in|has no attribute '(?:_cuda_|\w*NCCL))"
)
_FRAME = re.compile(r'File "(.+)", line (\d+), in .+\n(?:(?:\[\w+\]: )?    (.+))?')


def environment(folder: Path) -> dict[str, str]:
    """Return the variables under which a command gets the stand-ins, and sees no GPU even if there is one."""
    return {VARIABLE: str(folder), "CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}


def used(folder: Path) -> tuple[str, ...]:
    return tuple(text for name, text in STAND_INS.items() if (folder / name).exists())


def advice(what: str, has_stand_ins: bool) -> str:
    if not has_stand_ins:
        return "if there is none, try --device cpu"
    return "put CUDA_VISIBLE_DEVICES=0,1 before it, for two" if what.startswith("gpu: ") else f"{LACKING} that"


def lacking(output: str, has_stand_ins: bool = True) -> str | None:
    """Return what a command that has failed needed a GPU for, if its output shows that."""
    uncaught = "".join(re.findall(r"^\[rank\d+\]: .*\n", output, re.MULTILINE))  # as torch marks a rank's traceback
    output = uncaught or output.partition("failed (exitcode: ")[0].rpartition("Traceback (most recent call last)")[2]
    if has_stand_ins and (found := _LIMITS.search(output)):
        return next(filter(None, found.groups()))
    if not (found := _NO_CUDA.search(output)):
        return None
    frames = _FRAME.findall(output[: found.start()])
    own = [frame for frame in frames if not {"torch", "recorder"} & set(Path(frame[0]).parts)]
    return "{2} ({0}, line {1})".format(*own[-1]) if own else found[0]
