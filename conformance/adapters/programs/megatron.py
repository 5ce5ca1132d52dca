"""``megatron.training.pretrain``, with Megatron's own arguments, model, schedules and optimizers."""

from pathlib import Path

from conformance.adapters.programs.launching import SCRIPTS, quoted, torchrun
from conformance.training.programs.declaration import ROWS, STEPS, Split, program

_MODEL = (
    "--num-layers 4 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --max-position-embeddings 16 --swiglu "
    "--tokenizer-type NullTokenizer --vocab-size 256 --make-vocab-size-divisible-by 64"
)
# These need Transformer Engine or Apex, and so a GPU.
_UNFUSED = (
    "--transformer-impl local --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-persist-layer-norm "
    "--no-rope-fusion"
)
_TENSOR = "--tensor-model-parallel-size 2"
_PIPELINE = "--pipeline-model-parallel-size 2"
_SHARDED = "--use-distributed-optimizer"
_PER_TOKEN = "--calculate-per-token-loss"
_EXPERTS = f"{_PER_TOKEN} --num-experts 4 --disable-bias-linear --moe-token-dispatcher-type alltoall"
_OVERLAPPED = f"{_SHARDED} --overlap-grad-reduce --overlap-param-gather"
_SPLITS = [
    Split("tensor_sequence", 2, f"{_TENSOR} --sequence-parallel", shared=_PER_TOKEN, level="quick"),
    Split("pipeline", 2, _PIPELINE, micro_batches=2, shared=_PER_TOKEN, level="quick"),
    Split("distributed_optimizer", 2, _SHARDED, 2, 2, _PER_TOKEN, level="quick"),
    Split("default_loss", 2, data_ranks=2, micro_batches=2, level="quick"),
    Split("tensor", 2, _TENSOR),
    Split("interleaved", 2, f"{_PIPELINE} --num-layers-per-virtual-pipeline-stage 1", 1, 4, _PER_TOKEN),
    Split("overlapped", 2, _OVERLAPPED, 2, 2, _PER_TOKEN),
    Split("experts", 2, f"--expert-model-parallel-size 2 {_SHARDED}", 2, shared=_EXPERTS),
    Split("tensor_sequence", 2, f"{_TENSOR} --sequence-parallel", shared=_PER_TOKEN, dtype="bf16"),
    Split("overlapped", 2, _OVERLAPPED, 2, 2, _PER_TOKEN, "bf16"),
    Split("tensor_pipeline", 4, f"{_TENSOR} --sequence-parallel {_PIPELINE}", 1, 2, _PER_TOKEN),
    Split("pipeline_distributed_optimizer", 4, f"{_PIPELINE} {_SHARDED}", 2, 2, _PER_TOKEN),
]
_NOTE = (
    f"with Megatron's own layers and none of Transformer Engine's; with {_PER_TOKEN}, but for default_loss and tensor; "
    "the build of its dataset helpers is skipped"
)


@program(_SPLITS, env={"CUDA_DEVICE_MAX_CONNECTIONS": "1"}, note=_NOTE)
def megatron_train(folder: Path, split: Split) -> str:
    return torchrun(
        split.ranks,
        quoted(SCRIPTS / "megatron_pretrain.py"),
        _MODEL,
        _UNFUSED,
        f"--train-iters {STEPS} --global-batch-size {ROWS} --micro-batch-size {split.rows} --lr 1e-3",
        "--eval-iters 0 --eval-interval 100 --log-interval 1 --num-workers 0",
        "--bf16" * (split.dtype == "bf16"),
        split.all_flags,
    )
