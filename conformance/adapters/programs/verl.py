"""verl's ``sft_trainer`` with its FSDP engine, on a tiny Llama."""

from importlib import import_module
from pathlib import Path

from conformance.adapters.programs import tiny_llama
from conformance.adapters.programs.launching import OFFLINE, quoted, torchrun
from conformance.training.programs.declaration import ROWS, STEPS, Split, program

_FIXED = "data.use_dynamic_bsz=False"  # or else the micro-batches are cut by tokens
_SPLITS = [
    Split("accumulation", 1, _FIXED, micro_batches=4),
    Split("fsdp", 2, _FIXED, data_ranks=2, micro_batches=2, level="quick"),
    Split("fsdp2_by_tokens", 2, "engine.strategy=fsdp2 data.max_token_len_per_gpu=40", data_ranks=2, level="quick"),
]
_NOTE = (
    "in fp32, with torch's attention in place of FlashAttention, and no loader workers; micro-batches are cut by rows "
    "unless it says by tokens"
)


@program(_SPLITS, env=OFFLINE, note=_NOTE)
def verl_train(folder: Path, split: Split) -> str:
    return torchrun(
        split.ranks,
        "-m verl.trainer.sft_trainer",
        f"model.path={quoted(tiny_llama.write_model(folder / 'llama'))}",
        "+model.override_config.attn_implementation=sdpa",
        f"data.train_files={quoted(_write_chats(folder / 'chats.parquet'))} data.num_workers=0",
        f"data.train_batch_size={ROWS} data.micro_batch_size_per_gpu={split.rows}",
        "trainer.total_epochs=1 trainer.logger=console",
        "+engine.mixed_precision.param_dtype=fp32" * (split.dtype == "fp32"),
        split.all_flags,
    )


def _write_chats(path: Path) -> Path:
    chats = [
        [{"role": "user", "content": row["instruction"]}, {"role": "assistant", "content": row["output"]}]
        for row in tiny_llama.examples(ROWS * STEPS)
    ]
    import_module("pyarrow.parquet").write_table(import_module("pyarrow").table({"messages": chats}), path)
    return path
