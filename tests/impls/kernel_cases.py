"""Random rows on which a back end must agree with torch ops in fp64."""

import math
import random

import torch

from impls import kernels

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def agree_on_random_rows(backend, trials, seed=0):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    for _ in range(trials):
        width = rng.choice([1, 3, 8, 17, 600, 1023, 2048, 2049, 4099, 9001])
        dtype, tokens, step = rng.choice(DTYPES), (rng.randint(1, 2), rng.randint(1, 3)), rng.choice([1, 1, 1, 2])
        logits = (torch.randn(*tokens, width * step) * rng.choice([1, 8])).to(dtype)[..., ::step]
        spread, moment, softcap = rng.random() < 0.5, rng.random() < 0.5, rng.choice([None, None, 5.0])
        if not spread:
            logits[..., : rng.randrange(width)] = -math.inf
        real = rng.choice([width, rng.randint(1, width)]) if spread else width
        weights = rng.choice([None, torch.rand(width).to(dtype), torch.rand(*tokens, width)]) if spread else None
        inverse = rng.choice([None, torch.rand(tokens).double() + 0.5])
        column = torch.tensor([rng.choice([-1, 0, 1, real - 1, real, 2**33]) for _ in range(math.prod(tokens))])
        rows = (column.view(tokens), weights, inverse, real, softcap, spread, moment)

        stats, right = kernels.row_stats(logits, *rows, backend), kernels.row_stats(logits.double(), *rows, "torch")
        torch.testing.assert_close(stats, right, rtol=2e-5, atol=2e-5)
        backward = torch.randn(4, *tokens).double() * (torch.rand(tokens) < 0.8), rng.random() < 0.5
        grad = kernels.row_grad(logits, *rows, backend, stats[0], *backward)
        right = kernels.row_grad(logits.double(), *rows, "torch", right[0], *backward)
        torch.testing.assert_close(grad.double(), right, rtol=max(2e-5, torch.finfo(dtype).eps), atol=2e-5)
