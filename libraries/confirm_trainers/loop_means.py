"""A loop that is handed each micro-batch's mean loss gives a token more weight when its micro-batch has fewer."""

import torch
from plain_step import NAME, ROWS, confirm, llama, row_losses, weights_of
from torch import Tensor, nn
from torch.utils.data import DataLoader


def with_accelerate(model: nn.Module) -> None:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1), DataLoader(ROWS))
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()


def with_lightning(model: nn.Module) -> None:
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def training_step(self, batch: dict[str, Tensor]) -> Tensor:
            return model(**batch).loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(model.parameters(), lr=1)

    Trainer(accelerator="cpu", accumulate_grad_batches=2, max_steps=1, barebones=True).fit(Module(), DataLoader(ROWS))


def experiment() -> tuple[list[float], list[float]]:
    model, step = llama(), {"accelerate": with_accelerate, "lightning": with_lightning}[NAME]
    return weights_of(row_losses, model, lambda: step(model)), [1 / 8, 1 / 8]


confirm(experiment, ranks=1)
