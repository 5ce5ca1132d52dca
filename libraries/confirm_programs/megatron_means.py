"""By default, Megatron's schedules give a token more weight when its micro-batch has fewer."""

import torch
import torch.nn.functional as F
from megatron.core.pipeline_parallel.schedules import backward_step, forward_step
from megatron.core.transformer import TransformerConfig
from plain_program import IDS, LABELS, confirm, row_losses, weights_of
from torch import nn


def experiment() -> tuple[list[float], list[float]]:
    model = nn.Sequential(nn.Embedding(32, 8), nn.Linear(8, 32))
    config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1)
    model.set_input_tensor, model.model_type = lambda tensor: None, None

    def forward(row: int, model: nn.Module) -> tuple:
        labels = LABELS[row, 1:]
        count = (labels != -100).sum()
        return model(IDS[row, :-1]), lambda logits: (F.cross_entropy(logits, labels, reduction="sum"), count, {})

    def step() -> None:
        """Call the two halves of a micro-batch as each schedule does, since the schedules themselves need CUDA."""
        for row in range(2):
            loss, _ = forward_step(forward, row, model, 2, None, [], config, cp_group_size=1)
            backward_step(None, loss, None, config)
        torch.optim.SGD(model.parameters(), lr=1).step()

    return weights_of(row_losses, model, step), [1 / 8, 1 / 8]


confirm(experiment, ranks=1)
