"""LoRA on a frozen token mixer, with optional activation checkpointing and hand-averaged gradients."""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class LoraLinear(nn.Module):
    def __init__(self, inputs, outputs, r=4, alpha=8):
        super().__init__()
        self.base_layer = nn.Linear(inputs, outputs)
        self.lora_A, self.lora_B = nn.Linear(inputs, r, bias=False), nn.Linear(r, outputs, bias=False)
        nn.init.zeros_(self.lora_B.weight)
        self.scaling = alpha / r

    def forward(self, x):
        return self.base_layer(x) + self.scaling * self.lora_B(self.lora_A(x))


class MixerLayer(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.norm = nn.LayerNorm(size)
        self.up_proj, self.down_proj = LoraLinear(size, 2 * size), LoraLinear(2 * size, size)

    def forward(self, x):
        h = self.norm(x)
        return x + self.down_proj(F.gelu(self.up_proj(h + h.mean(1, keepdim=True))))


class Classifier(nn.Module):
    def __init__(self, checkpointing, input_grads):
        super().__init__()
        self.checkpointing, self.input_grads = checkpointing, input_grads
        self.embeddings = nn.Embedding(40, 32)
        self.layers = nn.ModuleList(MixerLayer(32) for _ in range(3))
        self.score = nn.Linear(32, 4)

    def forward(self, ids):
        x = self.embeddings(ids).requires_grad_(self.input_grads)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=True) if self.checkpointing else layer(x)
        return self.score(x.mean(1))


def finetune(dtype, gradient_checkpointing, bug):
    rank, world = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
    if world > 1:
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = Classifier(gradient_checkpointing, gradient_checkpointing and not bug)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = "lora_" in name or name.startswith("score")
    trainable = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=2e-3)
    for step, ids in enumerate(torch.randint(40, (8, 12, 10), generator=torch.Generator().manual_seed(8))):
        ids = ids[rank::world]
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bf16"):
            loss = F.cross_entropy(model(ids), ids[:, 0] % 4)
        loss.backward()
        if world > 1:
            for parameter in trainable:
                dist.all_reduce(parameter.grad.div_(world))
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"{step}: {loss.item():.4f}")
    if world > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--gradient-checkpointing", action="store_true")
    parser.add_argument("--bug", choices=["input-grads"])
    finetune(**vars(parser.parse_args()))
