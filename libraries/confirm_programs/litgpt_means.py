"""LitGPT's fine-tuning gives a token more weight when its micro-batch has fewer."""

from pathlib import Path

import torch
from lightning import Fabric
from litgpt import GPT, Config
from litgpt.args import EvalArgs, TrainArgs
from litgpt.finetune.full import fit
from plain_program import ROWS, confirm, row_losses, weights_of
from tokenizers import Tokenizer, models
from torch.utils.data import DataLoader


def experiment() -> tuple[list[float], list[float]]:
    torch.manual_seed(0)
    model, here = GPT(Config(block_size=8, padded_vocab_size=32, n_layer=1, n_head=2, n_embd=16)), Path()
    Tokenizer(models.WordLevel()).save("tokenizer.json")
    loader = DataLoader([{**row, "token_counts": {"raw": 8, "raw_plus_prompt_template": 8}} for row in ROWS])

    def step() -> None:
        fabric = Fabric(accelerator="cpu", devices=1)
        wrapped, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=1))
        scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer, factor=1)
        state = {"model": wrapped, "optimizer": optimizer, "scheduler": scheduler, "iter_num": 0, "step_count": 0}
        train = TrainArgs(global_batch_size=2, micro_batch_size=1, epochs=1)
        fit(fabric, state, loader, loader, 1, False, here, here, train, EvalArgs(), data=None)

    return weights_of(row_losses, model, step), [1 / 8, 1 / 8]


confirm(experiment, ranks=1)
