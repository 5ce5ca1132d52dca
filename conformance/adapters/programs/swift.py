"""ms-swift's supervised fine-tuning, from the module that ``swift sft`` starts on each rank."""

from pathlib import Path

from conformance.adapters.programs import tiny, tiny_llama
from conformance.adapters.programs.launching import OFFLINE, quoted, torchrun
from conformance.training.programs.declaration import ROWS, STEPS, Split, program

_FLASH, _ONLY_FLASH = "--attn_impl flash_attn", "it packs rows only with FlashAttention"
_SPLITS = [
    Split("accumulation", 1, micro_batches=4),
    Split("ddp", 2, data_ranks=2, micro_batches=2, level="quick"),
    Split("sequence", 2, "--sequence_parallel_size 2", micro_batches=2, level="quick"),
    Split("lora", 2, data_ranks=2, micro_batches=2, shared="--tuner_type lora"),
    Split("padding_free", 2, "--padding_free True", 2, shared=_FLASH, dtype="bf16", why_not_on_cpu=_ONLY_FLASH),
]
_CACHES = {"MODELSCOPE_CACHE": "cache", "HF_HOME": "cache"}  # in the run's folder
_NOTE = "all weights are tuned unless it says LoRA; no shuffling, no loader workers, and the default template"


@program(_SPLITS, env=OFFLINE | _CACHES, note=_NOTE)
def swift_train(folder: Path, split: Split) -> str:
    return torchrun(
        split.ranks,
        "-m swift.cli.sft --tuner_type full --check_model False",
        f"--model {quoted(tiny_llama.write_model(folder / 'llama'))} --model_type llama --template default",
        f"--dataset {quoted(tiny.write_json_lines(folder / 'rows.jsonl', tiny_llama.examples(ROWS * STEPS)))}",
        "--dataset_shuffle False --train_dataloader_shuffle False --dataloader_num_workers 0",
        f"--torch_dtype {'bfloat16' if split.dtype == 'bf16' else 'float32'}",
        tiny_llama.trainer_flags(split),
        split.all_flags,
    )
