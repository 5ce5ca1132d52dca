"""The language model that a trainer gets unless it declares its own."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH = 24


class TinyModel(nn.Module):
    """An embedding, one residual MLP and a linear head. It mixes no tokens, so any split of the positions is valid."""

    def __init__(self, vocab_size: int, tied: bool = False) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocab_size, WIDTH)
        self.norm = nn.RMSNorm(WIDTH, eps=1e-6)
        self.up = nn.Linear(WIDTH, vocab_size)  # as wide as the vocabulary, so that it divides by tp too
        self.down = nn.Linear(vocab_size, WIDTH, bias=False)
        self.head = nn.Linear(WIDTH, vocab_size, bias=False)
        with torch.no_grad():
            self.norm.weight.uniform_(0.1, 0.2)
            self.down.weight.mul_(1.5)
            for table in (self.embed, self.head):
                table.weight.normal_(std=0.15)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, hidden: bool = False) -> Tensor:
        """Return the ``[B, S, V]`` logits, or with ``hidden`` the ``[B, S, 24]`` input of the head, for a fused loss.

        ``attention_mask`` is accepted and has no effect.
        """
        states = self.embed(input_ids)
        states = states + self.down(F.gelu(self.up(self.norm(states))))
        return states if hidden else self.head(states)
