"""OLMo-core's pipeline train module crashes in its first forward, on the rank with the last stage."""

import time
from types import SimpleNamespace

import torch
from olmo_core.config import DType
from olmo_core.distributed.parallel import PipelineScheduleType
from olmo_core.nn.transformer import TransformerConfig
from olmo_core.optim import AdamWConfig
from olmo_core.train.train_module import (
    TransformerDataParallelConfig,
    TransformerPipelineParallelConfig,
    TransformerTrainModuleConfig,
)
from plain_program import IDS, confirm
from torch.multiprocessing import ProcessRaisedException

ERROR = "AssertionError: Last stage output must be LMOutputWithLoss"
# The schedule makes a stream that it does not use, and asks for the device on which to greet its neighbours.
torch.cuda.Stream, torch.cuda.current_device = torch.cpu.Stream, torch.cpu.current_device


def experiment() -> tuple[list[float], list[float]]:
    schedule = PipelineScheduleType.custom_interleaved_1F1B  # it refuses torch's schedules, its default among them
    stages = TransformerPipelineParallelConfig(degree=2, schedule=schedule, use_custom_stage_implementation=True)
    model = TransformerConfig.olmo2_1M(vocab_size=32, dtype=DType.bfloat16).build()
    parallel = {"pp_config": stages, "dp_config": TransformerDataParallelConfig("fsdp")}
    module = TransformerTrainModuleConfig(8, 8, AdamWConfig(), **parallel).build(model)
    module._trainer = SimpleNamespace(global_batch_size=2 * IDS.numel(), dp_process_group=module.dp_process_group)
    module.pre_train()
    try:
        module.train_batch({"input_ids": IDS.repeat(2, 1)}, dry_run=True)  # as Trainer.fit starts
    except RuntimeError:  # the other rank has crashed, and its error must be the first
        time.sleep(60)
    return [], []


try:
    confirm(experiment, ranks=2)
except ProcessRaisedException as crash:
    if ERROR not in str(crash):
        raise
    print(f"RESULT {ERROR} || a gradient")
