"""ZeRO-2 keeps only the last micro-batch's gradient."""

import os

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
import torch.nn.functional as F
from plain_program import IDS, LABELS, confirm, row_losses, weights_of
from torch import nn

deepspeed.comm.torch.build_shm_op = lambda: None  # an extension that takes a minute to build


def experiment() -> tuple[list[float], list[float]]:
    model = nn.Sequential(nn.Embedding(32, 8), nn.Linear(8, 32))

    def step() -> None:
        config = {"train_batch_size": 2, "gradient_accumulation_steps": 2, "gradient_clipping": 0.0}
        config |= {"zero_optimization": {"stage": 2, "reduce_bucket_size": 1000}, "zero_allow_untested_optimizer": True}
        engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 1), config=config)
        for ids, labels in zip(IDS, LABELS, strict=True):
            engine.backward(F.cross_entropy(engine(ids[:-1]), labels[1:], reduction="sum") / 4)  # the engine halves it
            engine.step()

    return [abs(round(weight, 6)) for weight in weights_of(row_losses, model, step)], [1 / 8, 1 / 8]


confirm(experiment, ranks=1)
