"""A character GPT with tied embeddings; --fast checkpoints the blocks and compiles the model."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

TEXT = b"the rain came down the hill at dusk and the river took it all the way to the sea. " * 8


class Block(nn.Module):
    def __init__(self, n):
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(n), nn.LayerNorm(n)
        self.c_attn, self.c_proj = nn.Linear(n, 3 * n), nn.Linear(n, n)
        self.mlp = nn.Sequential(nn.Linear(n, 4 * n), nn.GELU(), nn.Linear(4 * n, n))

    def forward(self, x):
        b, t, n = x.shape
        q, k, v = (z.view(b, t, 4, n // 4).transpose(1, 2) for z in self.c_attn(self.ln_1(x)).split(n, 2))
        x = x + self.c_proj(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(b, t, n))
        return x + self.mlp(self.ln_2(x))


class GPT(nn.Module):
    def __init__(self, recompute, n=32):
        super().__init__()
        self.recompute = recompute
        self.wte, self.wpe = nn.Embedding(128, n), nn.Embedding(16, n)
        self.h = nn.ModuleList([Block(n), Block(n)])
        self.ln_f, self.lm_head = nn.LayerNorm(n), nn.Linear(n, 128, bias=False)
        self.wte.weight = self.lm_head.weight

    def forward(self, idx, targets):
        x = self.wte(idx) + self.wpe.weight
        for block in self.h:
            x = checkpoint(block, x, use_reentrant=False) if self.recompute else block(x)
        return F.cross_entropy(self.lm_head(self.ln_f(x)).flatten(0, 1), targets.flatten())


parser = argparse.ArgumentParser()
parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
parser.add_argument("--fast", action="store_true")
args = parser.parse_args()
torch.manual_seed(1337)
model = GPT(args.fast)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.9, 0.95), fused=args.fast)
if args.fast:
    model = torch.compile(model, backend="aot_eager")
windows, rng = torch.tensor(list(TEXT)).unfold(0, 17, 1), torch.Generator().manual_seed(0)
for it in range(8):
    rows = windows[torch.randint(len(windows), (8,), generator=rng)]
    with torch.autocast("cpu", torch.bfloat16, enabled=args.dtype == "bf16"):
        loss = model(rows[:, :-1], rows[:, 1:])
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(f"iter {it}: loss {loss.item():.4f}")
