"""DeepSpeed's engine at each stage of ZeRO, and with Ulysses sequence parallelism.

The engine leaves the loss to its user. These steps divide by the global count, so that any error is the engine's.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

from conformance.adapters.trainers import batches, tiny_models
from conformance.adapters.trainers.batches import Batch
from conformance.core.declaration import Shard
from conformance.training.declared.declaration import Trainer, trainer

LossAndGradients = tuple[Tensor, dict[str, Tensor]]


def _join(shard: Shard) -> None:
    """Initialise DeepSpeed's distributed state, without building its shared-memory extension."""
    import deepspeed

    with mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None):
        deepspeed.init_distributed(auto_mpi_discovery=False)


_SHARED: dict[str, Any] = {
    "supports": {"accumulation"},
    "dtypes": {"fp32"},  # the engine has its own mixed precision, and turns the caller's autocast off
    "max_norm": 1.0,  # the default of gradient_clipping
    "setup": _join,
    "cpu_env": {"DS_ACCELERATOR": "cpu"},
    "imports": "deepspeed",
}
_NOTE = (
    "fp32 only, with torch's AdamW; on a CPU, DeepSpeed's CPU accelerator, which has no streams, and "
    "whose shared-memory extension is not built"
)


def _zero(stage: int) -> Trainer:
    """Return a trainer that runs one data-parallel step of DeepSpeed's engine at this ZeRO stage."""

    @trainer(name=f"deepspeed_zero{stage}", note=_NOTE, **_SHARED)
    def step(model: nn.Module, batch: Batch, shard: Shard, micro_batches: int = 1) -> LossAndGradients:
        rows: Any = batches.own_rows(batch, shard)
        size, losses = len(rows) // micro_batches, []
        scale = micro_batches * shard.world_size / batches.count_tokens(batch)  # the engine averages over both
        with _engine(model, stage, size, micro_batches) as engine:
            for part in DataLoader(rows, size):
                ids, labels = (part[key].to(shard.device) for key in ("input_ids", "labels"))
                losses.append(batches.next_token_loss(engine(ids), labels, "sum") * scale)
                engine.backward(losses[-1])
                engine.step()
            return batches.mean_over_ranks(torch.stack(losses).mean(), shard), _gradients(model)

    return step


def _ulysses(stage: int) -> Trainer:
    """Return a trainer that runs one step with Ulysses sequence parallelism on two ranks, at this ZeRO stage."""

    # Each rank loads rows of its own, and on more than two the suite's rows do not divide into equal micro-batches.
    @trainer(
        name=f"deepspeed_ulysses_zero{stage}",
        mesh_dims={"sp"},
        world_sizes={2},
        model=tiny_models.llama,
        env=tiny_models.OFFLINE,
        note=f"{_NOTE}; on a CPU, a copy of each micro-batch stands in for its move to the GPU",
        **_SHARED,
    )
    def step(model: nn.Module, batch: Batch, shard: Shard, micro_batches: int = 1) -> LossAndGradients:
        from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPDataLoaderAdapter

        positions = torch.arange(batch["labels"].shape[1])
        rows: Any = [row | {"position_ids": positions} for row in batches.own_rows(batch, shard)]
        size, steps, losses = len(rows) // micro_batches, micro_batches * shard.world_size, []
        scale = steps / batches.count_tokens(batch)  # the engine averages over the steps, and sums over sp
        with _ulysses_attention(model, size, shard) as mpu, _engine(model, stage, size, steps, mpu) as engine:
            group = mpu.get_sequence_parallel_group()
            loader = DataLoader(rows, size)
            for part in UlyssesSPDataLoaderAdapter(loader, shard.rank, group, shard.world_size, shard.device):
                # The loader gives strided slices on the CPU. A copy makes them contiguous, as the move to a GPU does.
                keys = "input_ids", "position_ids", "shift_labels"
                ids, places, labels = (part[key].to(shard.device, copy=True) for key in keys)
                logits = engine(input_ids=ids, position_ids=places).logits
                losses.append(F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") * scale)
                engine.backward(losses[-1])
                engine.step()
            return batches.mean_over_ranks(torch.stack(losses).mean(), shard) * shard.world_size, _gradients(model)

    return step


deepspeed_zero1, deepspeed_zero2, deepspeed_zero3 = map(_zero, (1, 2, 3))
deepspeed_ulysses_zero2, deepspeed_ulysses_zero3 = map(_ulysses, (2, 3))


@contextlib.contextmanager
def _engine(model: nn.Module, stage: int, rows: int, steps: int, mpu: Any = None) -> Iterator[Any]:
    """Yield an engine that accumulates over ``steps`` micro-batches of ``rows`` rows."""
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": rows,
        "gradient_accumulation_steps": steps,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 100_000},  # the default takes 2 GB on each rank
    }
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], betas=(0.0, 0.999))
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config, mpu=mpu)
    try:
        yield engine
    finally:
        engine.destroy()


def _gradients(model: nn.Module) -> dict[str, Tensor]:
    """Return the unsharded gradients that DeepSpeed gave its optimizer, by parameter name.

    They are read from Adam's first moments, which equal the gradients because ``_engine`` sets beta1 = 0.
    """
    from deepspeed.utils import safe_get_full_optimizer_state

    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    return {name: safe_get_full_optimizer_state(each, "exp_avg") for name, each in trained.items()}


@contextlib.contextmanager
def _ulysses_attention(model: nn.Module, rows: int, shard: Shard) -> Iterator[Any]:
    """Register Ulysses attention as transformers' "sdpa", and yield the ``mpu`` object that holds its process groups.

    The original SDPA is restored on exit, since the single-process reference needs it.
    """
    from deepspeed.runtime.sequence_parallel import parallel_state_sp
    from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    with contextlib.ExitStack() as undo:
        if parallel_state_sp._SEQUENCE_PARALLEL_GROUP is not None:  # it refuses to make its groups twice
            undo.enter_context(mock.patch.object(parallel_state_sp, "initialize_sequence_parallel"))
        undo.callback(ALL_ATTENTION_FUNCTIONS.__setitem__, "sdpa", ALL_ATTENTION_FUNCTIONS["sdpa"])
        yield UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", shard.world_size, rows)
