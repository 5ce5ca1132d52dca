"""A model with several layers, which a pipeline can cut and in which a fault can be located."""

import torch
from torch import nn

WIDTH = 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 24), nn.GELU(), nn.Linear(24, WIDTH))

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Layered(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.embed = nn.Embedding(vocab_size, WIDTH)
        self.layers = nn.ModuleDict({str(index): Block() for index in range(4)})
        self.head = nn.Linear(WIDTH, vocab_size)

    def forward(self, x):
        x = self.embed(x) if self.embed else x
        for layer in self.layers.values():
            x = layer(x)
        return self.head(x) if self.head else x


class WithABuffer(Layered):
    """Its forward centres the embeddings on a running mean, and then updates that mean."""

    def __init__(self, vocab_size):
        super().__init__(vocab_size)
        self.register_buffer("mean", torch.zeros(WIDTH))
        self.register_buffer("pending", torch.zeros(WIDTH))
        self.embed.register_forward_hook(self.centre)

    def centre(self, module, inputs, output):
        self.pending += output.detach().mean((0, 1))
        return output - self.mean.clone()
