"""DeepSpeed's engine at each stage of ZeRO, in the loop of its tutorial."""

import zlib
from pathlib import Path
from typing import Any

from conformance.adapters.programs import tiny
from conformance.adapters.programs.launching import SCRIPTS, quoted, torchrun
from conformance.training.programs.declaration import ROWS, STEPS, Split, program

_ADAMW = {"type": "AdamW", "params": {"lr": 1e-3, "weight_decay": 0.1, "torch_adam": True}}
# A split's flags are keys of this table. Later ones override earlier ones.
_SETTINGS: dict[str, dict[str, Any]] = {
    **{f"zero{stage}": {"zero_optimization": {"stage": stage, "reduce_bucket_size": 5000}} for stage in (1, 2, 3)},
    "zero3_all_reduce": {"zero_optimization": {"stage": 3, "reduce_bucket_size": 5000, "reduce_scatter": False}},
    "bf16": {"bf16": {"enabled": True}},
    "muon": {"optimizer": {"type": "Muon", "params": {"lr": 1e-2, "torch_adam": True}}},
}
_SPLITS = [
    Split("zero0", 2, data_ranks=2, micro_batches=2),
    *(Split(f"zero{n}", 2, f"zero{n}", data_ranks=2, micro_batches=2, level="quick") for n in (1, 2, 3)),
    *(Split(f"zero{n}", 4, f"zero{n}", data_ranks=4) for n in (1, 2, 3)),
    *(Split(f"zero{n}", 2, f"zero{n}", 2, 2, shared="zero1 bf16", dtype="bf16") for n in (1, 2, 3)),
    *(Split(f"zero{n}_muon", 2, f"zero{n}", 2, 2, shared="zero1 muon") for n in (1, 2)),
    Split("zero3_muon", 2, "zero3_all_reduce", 2, 2, shared="zero1 muon"),
]
_NOTE = (
    "with torch's AdamW, and buckets so small that the tiny model needs several; Muon under ZeRO-3 has "
    "reduce_scatter off, as it demands"
)


@program(_SPLITS, note=_NOTE)
def deepspeed_train(folder: Path, split: Split) -> str:
    config = {"train_batch_size": ROWS, "gradient_accumulation_steps": split.micro_batches, "optimizer": _ADAMW}
    config["gradient_clipping"] = 1.0  # which older versions do not have by default
    for word in split.all_flags.split():
        config |= _SETTINGS[word]
    path = tiny.write_json_lines(folder / f"{zlib.crc32(repr(split).encode())}.json", [config])
    words = quoted(SCRIPTS / "deepspeed_train.py"), f"--steps {STEPS} --config {quoted(path)}"
    return torchrun(split.ranks, *words)
