"""Trainer gives a token more weight when its micro-batch has fewer."""

from plain_step import ROWS, arguments, confirm, llama, row_losses, weights_of
from transformers import Trainer, TrainingArguments


def experiment() -> tuple[list[float], list[float]]:
    model = llama()
    trainer = Trainer(model, TrainingArguments(**arguments(micro_batches=2)), train_dataset=ROWS)
    return weights_of(row_losses, model, trainer.train), [1 / 8, 1 / 8]


confirm(experiment, ranks=1)
