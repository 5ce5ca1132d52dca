"""``python -m torchtitan.train``, on the first layers of its own debug models."""

from pathlib import Path

import torch

from conformance.adapters.programs import tiny
from conformance.adapters.programs.launching import OFFLINE, SCRIPTS, quoted, torchrun
from conformance.training.programs.declaration import ROWS, STEPS, Split, program

_LONG = "--training.seq_len 256"  # so that each of two ranks has a whole block of FlexAttention's mask
_FSDP2 = "--parallelism.data_parallel_shard_degree 2"
_TENSOR = "--parallelism.tensor_parallel_degree 2"
_PIPELINE = "--parallelism.pipeline_parallel_degree 2"
_TIED, _EXPERTS = "--config tied", "--config experts"
_SPLITS = [
    Split("fsdp2", 2, _FSDP2, data_ranks=2, micro_batches=2, level="quick"),
    Split("tensor", 2, _TENSOR, level="quick"),
    Split("pipeline", 2, _PIPELINE, level="quick"),
    Split("replicated", 2, "--parallelism.data_parallel_replicate_degree 2", data_ranks=2),
    Split("context", 2, "--parallelism.context_parallel_degree 2", shared=_LONG),
    Split("pipeline_1f1b", 2, f"{_PIPELINE} --parallelism.pipeline_parallel_schedule 1F1B", micro_batches=2),
    Split("tensor_tied", 2, _TENSOR, shared=_TIED),
    Split("experts", 2, f"{_FSDP2} --parallelism.expert_parallel_degree 2", data_ranks=2, shared=_EXPERTS),
    Split("fsdp2", 2, _FSDP2, data_ranks=2, dtype="bf16"),
    Split("fsdp2_tensor", 4, f"{_FSDP2} {_TENSOR}", data_ranks=2),
    Split("fsdp2_pipeline", 4, f"{_FSDP2} {_PIPELINE}", data_ranks=2),
]
_NOTE = (
    "CUDA graphs are off; the documents are laid out so that each split reads the same rows; on a torch older than "
    "2.14, it gets spmd_backend=partial_dtensor, and dist.set_timeout under its former name"
)


@program(_SPLITS, env=OFFLINE, note=_NOTE)
def torchtitan_train(folder: Path, split: Split) -> str:
    length = 256 if split.shared == _LONG else 32
    return f'PYTHONPATH="$PYTHONPATH":{quoted(SCRIPTS)} ' + torchrun(
        split.ranks,
        "-m torchtitan.train --module torchtitan_configs --config llama",
        f"--hf_assets_path {quoted(tiny.write_tokenizer(folder / 'tokenizer'))}",
        f"--dataloader.dataset_path {quoted(_write_documents(folder, split.data_ranks, length))}",
        f"--training.steps {STEPS} --training.seq_len {length} --training.disable_cuda_graphs",
        f"--training.global_batch_size {ROWS} --training.local_batch_size {split.rows}",
        "--training.mixed_precision_param float32" * (split.dtype == "fp32"),
        "--parallelism.spmd_backend partial_dtensor" * (torch.__version__ < "2.14"),
        split.all_flags,
    )


def _write_documents(folder: Path, ranks: int, length: int) -> Path:
    """Write two documents for each row. Each rank reads one stretch of the file, so a step's rows are dealt out."""
    rows = sorted(range(ROWS * STEPS), key=lambda row: row % ranks)
    cuts = ((row, 3 + 7 * row % 23) for row in rows)
    texts = [tiny.text(2 * row + part, size) for row, cut in cuts for part, size in enumerate((cut, length - 2 - cut))]
    return tiny.write_json_lines(
        folder / f"data-{ranks}-{length}" / "train.jsonl", ({"text": text} for text in texts)
    ).parent
