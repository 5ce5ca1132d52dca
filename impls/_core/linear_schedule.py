"""The ``Schedule`` of a loss that is fused with a linear head. A *single pass* computes the gradients in forward."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from impls._core.arguments import Keywords, LinearInputs, product_dtype
from impls._core.groups import Groups
from impls.kernels import torch_internals
from impls.kernels.options import Options
from impls.kernels.pair_interface import REVERSE_KL

# Limits on the default chunk, in tokens. Each chunk reads the weight and its gradient once, and a GPU needs a large
# chunk to amortise that. A CPU gains nothing from more than the smallest.
SMALLEST_CHUNK, LARGEST_CPU_CHUNK, LARGEST_GPU_CHUNK = 512, 512, 4096


class Schedule(NamedTuple):
    """How a fused loss will run. It holds only what a custom op can take."""

    chunk_size: int = 0  # in tokens
    skips_ignored: bool = False  # whether ignored tokens are left out of the matrix products
    single_pass: bool = False  # whether forward makes the gradients too, with an all-gather for each chunk
    reduces_hidden: bool = False  # whether the hidden states get a gradient, which backward all-reduces
    dtype: torch.dtype = torch.float32  # in which ``F.linear`` would multiply
    teacher_dtype: torch.dtype = torch.float32  # the same for a teacher's head
    gradient_scale: float = 1.0  # a single pass multiplies its gradients by this, and backward divides them again
    group_name: str | None = None  # of the group over which a single pass all-gathers


def plan(
    hidden: Tensor,
    target: Tensor,
    keywords: Keywords,
    options: Options,
    *,
    groups: Groups,
    teacher: LinearInputs | None,
    weighted: bool,
) -> Schedule:
    """Choose a fused loss's schedule. ``weighted`` says whether the mean gives each token a weight of its own.

    All ranks must choose alike, so nothing here may depend on the weight: not on its width, nor on whether it trains.
    """
    if not isinstance(keywords.recompute, bool):
        raise TypeError(f"recompute must be True or False, got {keywords.recompute!r}")
    dtype, chunk_size = product_dtype(hidden), keywords.chunk_size
    single_pass = torch.is_grad_enabled() and not keywords.recompute and options.reduction != "none"
    gradient_scale = 1.0
    if single_pass and dtype == torch.float16:
        # A single pass rounds the logits' gradient before the loss scale is known. To avoid underflow, it lifts that
        # gradient's maximum, 1 / temperature, to 2^15. So it cannot be used with options that change the maximum.
        has_known_maximum = options.class_weight is None and not options.z_loss and options.divergence != REVERSE_KL
        single_pass = has_known_maximum and not weighted and options.token_temperature is None
        gradient_scale = 2.0**15 * options.temperature
    return Schedule(
        chunk_size=default_chunk_size(target.numel(), target.is_cpu) if chunk_size is None else int(chunk_size),
        skips_ignored=_skips_ignored(target, keywords.skip_ignored, options),
        single_pass=single_pass,
        reduces_hidden=torch.is_grad_enabled() and hidden.requires_grad,
        dtype=dtype,
        teacher_dtype=dtype if teacher is None else product_dtype(teacher.hidden),
        gradient_scale=gradient_scale,
        group_name=groups[0].group_name if groups and single_pass else None,
    )


def default_chunk_size(tokens: int, on_cpu: bool) -> int:
    """Return the default tokens per chunk: 512 on a CPU, and otherwise a quarter of them, from 512 to 4096.

    It must not depend on a rank's number of classes. A chunk takes at most 5/3 of the bytes per logit that unfused
    logits and their gradient do (10 against 6, in 16-bit distillation). So from 2048 tokens on, where a chunk has a
    quarter of the tokens, it takes under half their memory.
    """
    quarter = (tokens + 255) // 256 * 64  # rounded up to whole tiles of a product
    return min(max(quarter, SMALLEST_CHUNK), LARGEST_CPU_CHUNK if on_cpu else LARGEST_GPU_CHUNK)


def _skips_ignored(target: Tensor, skip_ignored: bool | None, options: Options) -> bool:
    """Return whether to drop ignored tokens. That reads the target on the host, which no trace or CUDA graph can do."""
    if not (skip_ignored is None or isinstance(skip_ignored, bool)):
        raise TypeError(f"skip_ignored must be True, False or None, got {skip_ignored!r}")
    if not options.ignores or not (target.is_cpu if skip_ignored is None else skip_ignored):
        return False
    if torch.compiler.is_compiling() or get_proxy_mode() is not None or not torch_internals.is_plain(target):
        return False
    return not (target.device.type == "cuda" and torch.cuda.is_current_stream_capturing())
