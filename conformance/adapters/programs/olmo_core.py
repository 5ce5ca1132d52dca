"""OLMo-core's Trainer and train modules, on its smallest OLMo 2."""

import random
from array import array
from pathlib import Path

from conformance.adapters.programs import tiny
from conformance.adapters.programs.launching import OFFLINE, SCRIPTS, quoted, torchrun
from conformance.training.programs.declaration import ROWS, STEPS, Split, program

_LENGTH = 32  # as in the script
_DDP, _FSDP2 = (f"'train_module.dp_config={{name: {name}}}'" for name in ("ddp", "fsdp"))
_TENSOR = f"{_FSDP2} 'train_module.tp_config={{degree: 2}}'"
_STAGES = "degree: 2, schedule: CustomInterleaved1F1B, use_custom_stage_implementation: true"
_PIPELINE = f"'train_module.pp_config={{{_STAGES}}}'"
_BF16 = f"{_FSDP2} train_module.dp_config.param_dtype=bfloat16"  # the only dtype that its pipeline sends
_UNMASKED = "dataset.label_mask_paths=null"  # as in pretraining, where each row has as many labels
_SPLITS = [
    Split("accumulation", 1, micro_batches=4),
    Split("ddp", 2, _DDP, data_ranks=2),
    Split("fsdp2", 2, _FSDP2, data_ranks=2, micro_batches=2, level="quick"),
    Split("tensor", 2, _TENSOR, level="quick"),
    Split("pipeline", 2, _PIPELINE, micro_batches=4, shared=_BF16, dtype="bf16"),
    Split("ddp_unmasked", 2, _DDP, data_ranks=2, micro_batches=2, shared=_UNMASKED),
    Split("fsdp2_unmasked", 2, _FSDP2, data_ranks=2, micro_batches=2, shared=_UNMASKED),
]
_NOTE = (
    "with AdamW, clipping at 1 and no checkpoints; prompts are masked unless it says unmasked; the pipeline has its "
    "custom stages and schedule, since it refuses the default"
)


@program(_SPLITS, env=OFFLINE, note=_NOTE)
def olmo_core_train(folder: Path, split: Split) -> str:
    tokens, mask = _write_rows(folder)
    return torchrun(
        split.ranks,
        quoted(SCRIPTS / "olmo_core_train.py"),
        quoted(f"dataset.paths=[{tokens}]"),
        quoted(f"dataset.label_mask_paths=[{mask}]"),
        f"dataset.dtype=uint16 data_loader.global_batch_size={ROWS * _LENGTH}",
        f"train_module.rank_microbatch_size={split.rows * _LENGTH}",
        split.all_flags,
    )


def _write_rows(folder: Path) -> tuple[Path, Path]:
    """Write the tokens of one epoch, and which of them are labels, as flat arrays."""
    draw, tokens, mask = random.Random(0), folder / "tokens.npy", folder / "mask.npy"
    tokens.write_bytes(array("H", draw.choices(range(3, tiny.VOCABULARY), k=ROWS * STEPS * _LENGTH)))
    prompts = draw.choices(range(1, _LENGTH), k=ROWS * STEPS)
    mask.write_bytes(bytes(at >= prompt for prompt in prompts for at in range(_LENGTH)))
    return tokens, mask
