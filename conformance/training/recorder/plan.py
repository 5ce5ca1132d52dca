"""What the runner asks of the recorder, and the notices with which the recorder answers. It does not import torch."""

import json
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

VARIABLE = "XENT_RECORDER"  # holds the plan, as JSON
NOTICES = "notices"  # the folder, in a run's own, to which a process writes one of these:
LARGE = "large"  # it has made a gradient large, and goes on
REJECTS_LARGE = "rejects-large"  # it keeps throwing that gradient away
ENOUGH = "enough"  # it has reached a step beyond the last
REFUSED = "refused"  # it cannot be recorded

KNOWN_SHARDS = "must be a DTensor, or Megatron's, DeepSpeed's or FSDP1's"
SAME_NAMES = f"Both must keep the same names, also in a pipeline's stages, and each shard {KNOWN_SHARDS}"
OWN_SCALER = "in fp16, Megatron and DeepSpeed skip steps by a loss scaler of their own. Use bf16 or fp32"
ROUNDOFFS = {"fp32": 2.0**-24, "tf32": 2.0**-11, "fp16": 2.0**-11, "bf16": 2.0**-8, "bf32": 2.0**-8}
OF_PRODUCTS = ("tf32", "bf32")  # fp32 tensors, which a matrix product rounds to 11 or 8 bits


@dataclass(frozen=True)
class Plan:
    """One run of a command, or one call of a declared step."""

    steps: int  # how many to record
    folder: str = ""  # where to write them, which the runner fills in
    follow: str | None = None  # the folder of the run whose weights and gradients this one is given
    tests_clip: bool = True  # whether the first step's gradient is made large, so that a clip takes effect
    weight_rounding: float = 0.0  # change each weight by up to this fraction; the sign picks one of two opposite ways
    loss_rounding: float = 0.0  # change the loss's gradient by this fraction
    probe: float | None = None  # a factor for the loss's gradient in every step, in place of a command's two
    sketches: bool = True  # whether activations are recorded, by which a fault is located
    watches_only: bool = False  # whether weights and optimizers are left alone, since the gradients are handed in


class Refusal(Exception):
    """The script cannot be recorded. The message says why, to its user."""


def one_rounding(precision: str) -> float:
    """Return the fraction by which to change a value so that it differs as after one rounding in ``precision``.

    Sums in fp32 gather several roundings, where narrower formats sum in fp32 and round once.
    """
    return ROUNDOFFS[precision] * (8 if precision == "fp32" else 1)


def notify(plan: Plan, kind: str, text: str = "", ranks: int = 1) -> None:
    notice = json.dumps({"kind": kind, "text": text, "ranks": ranks})
    write_whole(Path(plan.folder, NOTICES, f"{os.getpid()}-{kind}.json"), notice.encode())


def stop(plan: Plan, kind: str, text: str = "", ranks: int = 1) -> NoReturn:
    """Leave a notice, and wait for the runner to end this process. To exit would look like a crash to other ranks."""
    notify(plan, kind, text, ranks)
    while os.path.isdir(plan.folder):
        time.sleep(1)
    os._exit(1)  # the runner has gone, and could not end it


def write_whole(path: str | Path, *parts: bytes | memoryview) -> None:
    """Write a file under another name first, so that no reader sees a part of it."""
    draft = f"{path}.{os.getpid()}.draft"
    try:
        with open(draft, "wb") as file:
            file.writelines(parts)
        os.replace(draft, path)
    except BaseException:
        Path(draft).unlink(missing_ok=True)  # which on a full disk makes room for the notice that says so
        raise
