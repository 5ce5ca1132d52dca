"""A training loop on DeepSpeed's engine, as its tutorial has it, with a tiny transformer and rows of uneven length."""

import argparse

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

VOCABULARY, WIDTH, LENGTH, IGNORED = 101, 36, 16, -100


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(2))
        self.norm, self.lm_head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.embed_tokens(tokens)
        for layer in self.layers:
            hidden = layer(hidden)
        return self.lm_head(self.norm(hidden))


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, False), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 75), nn.GELU(), nn.Linear(75, WIDTH))

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm(hidden)).chunk(3, -1)
        hidden = hidden + self.out(F.scaled_dot_product_attention(query, key, value, is_causal=True))
        return hidden + self.mlp(hidden)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--config", required=True)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model = Model()
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=arguments.config)
    rows, ranks, parts = engine.train_batch_size(), dist.get_world_size(), engine.gradient_accumulation_steps()
    for step in range(arguments.steps):
        generator = torch.Generator().manual_seed(step)
        tokens = torch.randint(VOCABULARY, (rows, LENGTH + 1), generator=generator).to(engine.device)
        prompts = torch.randint(LENGTH, (rows, 1), generator=generator)
        labels = tokens[:, 1:].masked_fill((torch.arange(LENGTH) < prompts).to(engine.device), IGNORED)
        scale = ranks * parts / (labels != IGNORED).sum()  # the engine averages over ranks and micro-batches
        for own in torch.arange(rows).view(parts, ranks, -1)[:, dist.get_rank()]:
            logits = engine(tokens[own, :-1]).float()
            engine.backward(F.cross_entropy(logits.flatten(0, 1), labels[own].flatten(), reduction="sum") * scale)
            engine.step()


if __name__ == "__main__":
    main()
