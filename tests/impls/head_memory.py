"""Count what a fused head allocates at real sizes. ``python -m tests.impls.head_memory`` prints the docs' table."""

import contextlib
import itertools
from unittest import mock

import torch
from torch.profiler import profile

import impls
from impls._core import products
from impls.kernels import headers
from tests.impls import rehearsal
from tests.impls.rehearsal import as_if_on_a_gpu


def do_nothing(*arguments, **keywords):
    """Unlike a mock, this keeps no tensor alive."""


def share_of_the_unfused(sizes, dtype, gpu, **options):
    """Return the peak beyond the inputs and their gradients, over the unfused logits and gradient, at a real size.

    Everything is allocated, but no product and no kernel runs, so little of that memory is ever touched.
    """
    tokens, features, classes = sizes
    hidden, weight = (torch.empty(rows, features, dtype=dtype, requires_grad=True) for rows in (tokens, classes))
    with (
        as_if_on_a_gpu() if gpu else contextlib.nullcontext(),
        rehearsal.recording_launches(computes=False),
        mock.patch.object(products, "write", do_nothing),
        mock.patch.object(headers, "require_valid", do_nothing),
        profile(profile_memory=True) as recorded,
    ):
        loss = impls.linear_cross_entropy(hidden, weight, torch.zeros(tokens).long(), **options)
        torch.autograd.grad(loss.sum(), (hidden, weight))
    peak = max(itertools.accumulate(rehearsal.allocations(recorded)))
    return (peak - hidden.nbytes - weight.nbytes) / (2 * tokens * classes * dtype.itemsize)


if __name__ == "__main__":
    for count in (2048, 8192, 32768):
        unfused = 4 * count * 128256 / 1e9
        ways = {"reduction": "mean"}, {}, {"recompute": True}
        shares = [1, *(share_of_the_unfused((count, 4096, 128256), torch.bfloat16, True, **way) for way in ways)]
        print(f"| {count:,} |", *(f"{share * unfused:.2f} |" for share in shares))
