"""Pretraining with FSDP2: meta-device construction, rotary attention, and distributed checkpoints."""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_model_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor


class Decoder(nn.Module):
    def __init__(self, dim: int, heads: int):
        super().__init__()
        self.heads = heads
        self.input_norm, self.post_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.qkv, self.out = nn.Linear(dim, 3 * dim, bias=False), nn.Linear(dim, dim)
        self.mlp = nn.Sequential(nn.Linear(dim, 3 * dim), nn.GELU(), nn.Linear(3 * dim, dim))
        self.register_buffer("inv_freq", self.frequencies(), persistent=False)

    def frequencies(self) -> torch.Tensor:
        half = self.out.in_features // self.heads // 2
        return 10000.0 ** (-torch.arange(half) / half)

    def rotate(self, x: torch.Tensor) -> torch.Tensor:
        angle = torch.arange(x.size(-2))[:, None] * self.inv_freq
        a, b = x.float().chunk(2, -1)
        return torch.cat([a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()], -1).type_as(x)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.input_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(self.rotate(q), self.rotate(k), v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.post_norm(x))


class LanguageModel(nn.Module):
    def __init__(self, vocab: int = 75, dim: int = 32):
        super().__init__()
        self.embed = nn.Embedding(vocab, dim)
        self.layers = nn.Sequential(Decoder(dim, 2), Decoder(dim, 2))
        self.final_norm = nn.LayerNorm(dim)
        self.lm_head = nn.Linear(dim, vocab, bias=False)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.lm_head(self.final_norm(self.layers(self.embed(ids))))


def build_model(args: argparse.Namespace, world: int) -> nn.Module:
    torch.manual_seed(11)
    pretrained = LanguageModel()
    if world == 1:
        return pretrained
    with torch.device("meta"):
        model = LanguageModel()
    mesh = init_device_mesh("cpu", (world,))
    policy = MixedPrecisionPolicy(torch.bfloat16 if args.dtype == "bf16" else None, torch.float32)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    model.to_empty(device="cpu")
    weights = pretrained.state_dict()
    for name, target in model.state_dict().items():
        if isinstance(target, DTensor):
            weights[name] = distribute_tensor(weights[name], mesh, target.placements)
    model.load_state_dict(weights)
    for layer in model.layers:
        layer.inv_freq.zero_()  # stands for freshly allocated memory, and keeps the run repeatable
        if args.bug != "buffers":
            layer.inv_freq.copy_(layer.frequencies())
    return model


def build_optimizer(model: nn.Module, decay_everything: bool) -> torch.optim.Optimizer:
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(model.parameters() if decay_everything else groups, lr=1e-3, weight_decay=0.1)


def restore(model: nn.Module, optimizer: torch.optim.Optimizer, folder: Path, lazy_template: bool) -> int:
    if lazy_template:
        model_state, optim_state = model.state_dict(), {"state": {}}
    else:
        model_state, optim_state = get_state_dict(model, optimizer)
    state = {"model": model_state, "optim": optim_state, "step": 0}
    dcp.load(state, checkpoint_id=folder)
    if lazy_template:
        set_model_state_dict(model, state["model"])
    else:
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])
    return state["step"]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--save", action="store_true")
    parser.add_argument("--resume", action="store_true")
    parser.add_argument("--bug", choices=["buffers", "decay", "moments"])
    args = parser.parse_args()
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    folder = Path(os.environ.get("XENT_RUN_DIR", ".")) / "checkpoint"
    model = build_model(args, world)
    optimizer = build_optimizer(model, args.bug == "decay")
    start = restore(model, optimizer, folder, args.bug == "moments") if args.resume else 0
    for step in range(start, args.steps):
        ids = torch.randint(3, (8, 21), generator=torch.Generator().manual_seed(step)).cumsum(1).chunk(world)[rank]
        with torch.autocast("cpu", torch.bfloat16, enabled=args.dtype == "bf16" and world == 1):
            logits = model(ids[:, :-1])
        loss = F.cross_entropy(logits.float().transpose(1, 2), ids[:, 1:])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"[rank0] step {step + 1} local loss {loss.item():.4f}")
    if args.save:
        model_state, optim_state = get_state_dict(model, optimizer)
        dcp.save({"model": model_state, "optim": optim_state, "step": args.steps}, checkpoint_id=folder)
    if world > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
