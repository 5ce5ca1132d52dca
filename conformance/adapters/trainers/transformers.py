"""The ``Trainer`` of transformers, from 4.45 on."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.data import SequentialSampler

from conformance.adapters.trainers import batches, tiny_models
from conformance.adapters.trainers.batches import Batch
from conformance.core.declaration import Shard
from conformance.training.declared.declaration import trainer

NOTE = "the rows are not shuffled"
MOE_NOTE = "every pair of rows has the same tokens, so that no split changes the router's statistics"
DEFAULTS: dict[str, Any] = {"supports": {"accumulation"}, "max_norm": 1.0}  # which is that of max_grad_norm
_SHARED: dict[str, Any] = DEFAULTS | {"env": tiny_models.OFFLINE, "imports": "transformers.trainer"}


@trainer(model=tiny_models.llama, note=NOTE, **_SHARED)
def hf_trainer(model: nn.Module, batch: Batch, shard: Shard, micro_batches: int = 1, **options: Any) -> float:
    """Run one step of transformers' ``Trainer``, with ``options`` as extra arguments, and return the logged loss."""
    from transformers import Trainer, TrainingArguments

    rows = batches.in_turn(batches.rows(batch), shard.world_size, micro_batches)
    with one_step(len(rows), shard, micro_batches) as settings:
        return train_in_order(Trainer(model, TrainingArguments(**settings, **options), train_dataset=rows))


@trainer(model=tiny_models.llama, note=NOTE, **_SHARED)
def hf_trainer_local_count(model: nn.Module, batch: Batch, shard: Shard, micro_batches: int = 1) -> float:
    return hf_trainer(model, batch, shard, micro_batches, average_tokens_across_devices=False)


@trainer(
    model=tiny_models.mixtral, batch=batches.repeated_pair, reference="self", note=f"{NOTE}; {MOE_NOTE}", **_SHARED
)
def hf_trainer_moe(model: nn.Module, batch: Batch, shard: Shard, micro_batches: int = 1) -> float:
    return hf_trainer(model, batch, shard, micro_batches)


def _fsdp_on_cpus(shard: Shard) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which, on a CPU, accelerate chooses FSDP when it is given the plugin, as it does on a GPU."""
    from accelerate.state import AcceleratorState, DistributedType

    initialize = AcceleratorState.__init__

    def with_fsdp(state: Any, *arguments: Any, fsdp_plugin: Any = None, **keywords: Any) -> None:
        initialize(state, *arguments, fsdp_plugin=fsdp_plugin, **keywords)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    if shard.device.type != "cpu":
        return contextlib.nullcontext()
    return mock.patch.object(AcceleratorState, "__init__", with_fsdp)


@trainer(
    model=tiny_models.llama,
    note=f"{NOTE}; on a CPU, accelerate's state is told to use FSDP, which it chooses only on an accelerator",
    **_SHARED,
)
def hf_trainer_fsdp2(model: nn.Module, batch: Batch, shard: Shard, micro_batches: int = 1) -> float:
    with _fsdp_on_cpus(shard):
        loss = hf_trainer(model, batch, shard, micro_batches, fsdp=True)
    if not isinstance(model, FSDPModule):
        raise RuntimeError("with fsdp=True, this version of Trainer did not shard the model with FSDP2")
    return loss


@contextlib.contextmanager
def one_step(rows: int, shard: Shard, micro_batches: int) -> Iterator[dict[str, Any]]:
    """Yield ``TrainingArguments`` keywords for one optimizer step over a global batch of ``rows`` rows.

    On exit, reset accelerate's global state, restore the environment variables and delete the output folder.
    """
    from accelerate.state import AcceleratorState, GradientState

    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        try:
            yield {
                "output_dir": folder,
                "max_steps": 1,
                "per_device_train_batch_size": rows // shard.world_size // micro_batches,
                "gradient_accumulation_steps": micro_batches,
                "use_cpu": shard.device.type == "cpu",
                "logging_steps": 1,  # only a logged loss is averaged over the ranks
                "save_strategy": "no",
                "report_to": [],
                "disable_tqdm": True,
            }
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


def train_in_order(built: Any) -> float:
    """Run the Hugging Face trainer ``built`` without shuffling its data, and return the loss that it logs.

    Its sampler is replaced, because older versions have no argument that turns shuffling off.
    """
    built._get_train_sampler = lambda *_: SequentialSampler(built.train_dataset)
    return built.train().training_loss
