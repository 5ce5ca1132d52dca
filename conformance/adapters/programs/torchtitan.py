"""``python -m torchtitan.train``, on its own debug models."""

from pathlib import Path

from conformance.adapters.programs import tiny
from conformance.adapters.programs.launching import OFFLINE, SCRIPTS, quoted, torchrun
from conformance.training.programs.declaration import ROWS, STEPS, Split, program

_LENGTH = 32
_FSDP2 = "--parallelism.data_parallel_shard_degree 2"
_TENSOR = "--parallelism.tensor_parallel_degree 2"
_PIPELINE = "--parallelism.pipeline_parallel_degree 2"
_SPLITS = [
    Split("fsdp2", 2, _FSDP2, data_ranks=2, micro_batches=2, level="quick"),
    Split("tensor", 2, _TENSOR, level="quick"),
    Split("pipeline", 2, _PIPELINE, level="quick"),
]


@program(_SPLITS, env=OFFLINE, note="CUDA graphs are off; the rows are laid out so that each split reads the same ones")
def torchtitan_train(folder: Path, split: Split) -> str:
    return f'PYTHONPATH="$PYTHONPATH":{quoted(SCRIPTS)} ' + torchrun(
        split,
        "-m torchtitan.train --module torchtitan_configs --config llama3_debugmodel",
        f"--hf_assets_path {quoted(tiny.write_tokenizer(folder / 'tokenizer'))}",
        f"--dataloader.dataset_path {quoted(_write_documents(folder, split.data_ranks))}",
        f"--training.steps {STEPS} --training.seq_len {_LENGTH} --training.disable_cuda_graphs",
        f"--training.global_batch_size {ROWS} --training.local_batch_size {split.rows}",
        "--training.mixed_precision_param float32" * (split.dtype == "fp32"),
    )


def _write_documents(folder: Path, ranks: int) -> Path:
    """Write two documents for each row. Each rank reads one stretch of the file, so a step's rows are dealt out."""
    rows = sorted(range(ROWS * STEPS), key=lambda row: row % ranks)
    cuts = ((row, 3 + 7 * row % 23) for row in rows)
    texts = [tiny.text(2 * row + part, size) for row, cut in cuts for part, size in enumerate((cut, _LENGTH - 2 - cut))]
    return tiny.write_json_lines(folder / f"data-{ranks}" / "train.jsonl", ({"text": text} for text in texts)).parent
