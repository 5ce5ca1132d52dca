"""LLaMA-Factory's supervised fine-tuning, from the module that ``llamafactory-cli train`` starts on each rank."""

from pathlib import Path

from conformance.adapters.programs import tiny, tiny_llama
from conformance.adapters.programs.launching import OFFLINE, quoted, torchrun
from conformance.training.programs.declaration import ROWS, STEPS, Split, program

# The rows that are prepared together are packed together, so each rank gets one pack in a step.
_PACKING = f"--neat_packing True --cutoff_len 96 --preprocessing_batch_size {ROWS // 2} --per_device_train_batch_size 1"
_LORA = "--finetuning_type lora"  # whose frozen weights are never in fp32 on a GPU
_SPLITS = [
    Split("accumulation", 1, micro_batches=4),
    Split("ddp", 2, data_ranks=2, micro_batches=2, level="quick"),
    Split("neat_packing", 2, f"{_PACKING} --flash_attn disabled", data_ranks=2, level="quick"),
    Split("lora", 2, data_ranks=2, micro_batches=2, shared=_LORA, dtype="bf16"),
    Split("lora_neat_packing", 2, _PACKING, data_ranks=2, shared=_LORA, dtype="bf16"),
]
_NOTE = (
    "all weights are tuned unless it says LoRA; no shuffling, and the empty template; a pack has 4 rows; packing "
    "in fp32 has eager attention, since torch's refuses the fp16 mask that it gets"
)


@program(_SPLITS, env=OFFLINE, note=_NOTE)
def llamafactory_train(folder: Path, split: Split) -> str:
    rows = tiny.write_json_lines(folder / "rows.jsonl", tiny_llama.examples(ROWS * STEPS))
    tiny.write_json_lines(folder / "dataset_info.json", [{"rows": {"file_name": rows.name}}])
    return torchrun(
        split.ranks,
        "-m llamafactory.launcher --stage sft --do_train --finetuning_type full",
        f"--model_name_or_path {quoted(tiny_llama.write_model(folder / 'llama'))} --template empty",
        f"--dataset_dir {quoted(folder)} --dataset rows --cache_dir cache --disable_shuffling",
        tiny_llama.trainer_flags(split),
        split.all_flags,
    )
