"""Trainer gives a token more weight when its rank has fewer."""

from plain_step import NAME, ROWS, arguments, confirm, llama, row_losses, weights_of
from transformers import Trainer, TrainingArguments


def experiment() -> tuple[list[float], list[float]]:
    model, options = llama(), {"average_tokens_across_devices": False} if NAME == "hf-trainer-local-count" else {}
    trainer = Trainer(model, TrainingArguments(**arguments(micro_batches=1), **options), train_dataset=ROWS)
    return weights_of(row_losses, model, trainer.train), [1 / 8, 1 / 8]


confirm(experiment, ranks=2)
