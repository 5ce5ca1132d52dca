"""Trainer multiplies a router's auxiliary loss by the number of micro-batches and of ranks."""

import torch
from plain_step import IDS, SIZES, arguments, confirm, weights_of
from torch import Tensor, nn
from transformers import MixtralConfig, MixtralForCausalLM, Trainer, TrainingArguments

COEFFICIENT = 0.02
ROW = {"input_ids": IDS[0], "labels": IDS[0]}


def terms(model: nn.Module) -> list[Tensor]:
    output = model(IDS[:1], labels=IDS[:1])
    return [output.loss - COEFFICIENT * output.aux_loss, output.aux_loss]


def experiment() -> tuple[list[float], list[float]]:
    torch.manual_seed(0)
    router = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": COEFFICIENT}
    model = MixtralForCausalLM(MixtralConfig(**SIZES, **router))
    trainer = Trainer(model, TrainingArguments(**arguments(micro_batches=3)), train_dataset=[ROW] * 6)
    return weights_of(terms, model, trainer.train), [1, COEFFICIENT]


confirm(experiment, ranks=2)
