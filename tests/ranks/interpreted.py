"""Kernels whose bf16 results must be those of torch's own bf16 ops. Run as a script, with the interpreter on."""

import torch
import triton
import triton.language as tl

from conformance.ranks.instruments import interpreter

interpreter.mend()
from triton.language.extra.libdevice import tanh  # noqa: E402


@triton.autotune([triton.Config({"N": 16}), triton.Config({"N": 16}, num_warps=8)], key=[])
@triton.jit
def kernel(a, b, wide, out, total, scale, steps, N: tl.constexpr):
    at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    x, y = tl.load(a + at), tl.load(b + at)
    tl.store(out + at, tl.load(wide + at))
    tl.store(out + N * N + at, x * y - x)
    tl.store(out + 2 * N * N + at, tl.where(x < y, -x, x + 1.5))
    tl.store(out + 3 * N * N + at, x * scale)
    tl.store(out + 4 * N * N + at, tl.max(x, 1)[:, None] + tl.zeros_like(x))
    tl.store(out + 5 * N * N + at, tl.dot(x, y))
    tl.store(out + 6 * N * N + at, tanh(x.to(tl.float32)))
    tl.store(out + 7 * N * N + at, tl.sum(x.to(tl.int32).to(tl.bfloat16), 0)[None, :] + tl.zeros_like(x))
    for _ in range(steps):
        tl.atomic_add(total + tl.zeros([4], tl.int32), tl.full([4], 1.0, tl.bfloat16))


if __name__ == "__main__":
    torch.manual_seed(0)
    a, b = ((4 * torch.randn(16, 16)).bfloat16() for _ in range(2))
    wide = torch.randn(16, 16)
    wide[0, :6] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, 1e-40, torch.nan, -torch.inf])
    out, total = torch.empty(8, 16, 16).bfloat16(), torch.tensor([250.0]).bfloat16()
    kernel[(1,)](a, b, wide, out, total, 0.3, 3)
    right = [wide, a * b - a, torch.where(a < b, -a, a + 1.5), a.float() * 0.3, a.amax(1, True), a.float() @ b.float()]
    right += [a.float().tanh(), a.int().sum(0)]
    for got, expected in zip(out, right, strict=True):
        torch.testing.assert_close(got, expected.bfloat16().expand(16, 16), rtol=0, atol=0, equal_nan=True)
    assert total.item() == 256  # past which adding 1 rounds back down
