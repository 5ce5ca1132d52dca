"""Axolotl's supervised fine-tuning, from the module that ``axolotl train`` starts on each rank."""

import zlib
from pathlib import Path
from typing import Any

from conformance.adapters.programs import tiny, tiny_llama
from conformance.adapters.programs.launching import OFFLINE, quoted, torchrun
from conformance.training.programs.declaration import ROWS, STEPS, Split, program

# A split's flags are keys of this table. It shares "even" with its reference for rows of one length.
_SETTINGS: dict[str, dict[str, Any]] = {
    "fsdp2": {"fsdp_version": 2, "fsdp_config": {"auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}},
}
_SPLITS = [
    Split("accumulation", 1, micro_batches=4, level="quick"),
    Split("ddp", 2, data_ranks=2, micro_batches=2, level="quick"),
    Split("fsdp2", 2, "fsdp2", data_ranks=2, micro_batches=2),
    Split("ddp_even", 2, data_ranks=2, micro_batches=2, shared="even"),
    Split("fsdp2_even", 2, "fsdp2", data_ranks=2, micro_batches=2, shared="even"),
]
_NOTE = "no mixed precision, no shuffling, no loader workers, and no telemetry"


@program(_SPLITS, env=OFFLINE | {"AXOLOTL_DO_NOT_TRACK": "1", "HF_HOME": "cache"}, note=_NOTE)
def axolotl_train(folder: Path, split: Split) -> str:
    examples = tiny_llama.examples(ROWS * STEPS, even=split.shared == "even")
    rows = tiny.write_json_lines(folder / f"{split.shared}rows.jsonl", examples)
    config = {
        "base_model": str(tiny_llama.write_model(folder / "llama")),
        "datasets": [{"path": str(rows), "ds_type": "json", "type": "alpaca"}],
        "dataset_num_proc": 1,
        "dataloader_num_workers": 0,
        "shuffle_merged_datasets": False,
        "curriculum_sampling": True,
        "micro_batch_size": split.rows,
        "gradient_accumulation_steps": split.micro_batches,
        "max_steps": STEPS,
        "learning_rate": 0.001,
        "bf16": False,
        "fp16": False,
    }
    for word in split.flags.split():
        config |= _SETTINGS[word]
    path = tiny.write_json_lines(folder / f"{zlib.crc32(repr(split).encode())}.yaml", [config])
    return torchrun(split.ranks, "-m axolotl.cli.train", quoted(path))
