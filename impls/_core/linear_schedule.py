"""Choosing how a loss that is fused with a linear head will run: its ``Schedule``.

A *single pass* takes a chunk of tokens at a time, and makes the gradients in forward (``linear_chunks.py``). Otherwise
a cross-entropy takes a tile of classes at a time, and keeps the logits or makes them again (``linear_tiles.py``). Only
a single pass has other collectives, so all ranks must agree on that alone, and it may not depend on a shard's width.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from impls._core import products
from impls._core.arguments import Keywords, LinearInputs, product_dtype
from impls._core.groups import Groups
from impls.kernels import torch_internals
from impls.kernels.interface import working_dtype
from impls.kernels.options import Options
from impls.kernels.pair_interface import REVERSE_KL

# Limits on the default chunk, in tokens. Each chunk reads the weight and its gradient once, and a GPU needs a large
# chunk to amortise that. A CPU gains nothing from more than the smallest.
SMALLEST_CHUNK, LARGEST_CPU_CHUNK, LARGEST_GPU_CHUNK = 512, 512, 4096
SMALLEST_CUT_CHUNK = 2048  # a larger default chunk may be cut down to this, to make it fit

KEPT_BYTES = 2**32  # the logits that a rank keeps take less than this
LARGEST_PACKED_CAP = 64

TILES = 24  # to a shard, so that a tile's buffers take a twenty-fourth of the unfused logits and gradient
NARROWEST_TILE, WIDEST_CPU_TILE = 128, 1024  # in classes. A CPU is fastest while a tile stays in its caches
FEWEST_GPU_TILES, GPU_TILE_LOGITS = 8, 2**23  # a GPU takes wider tiles if smaller ones would leave it waiting


class Schedule(NamedTuple):
    """How a fused loss will run. It holds only what a custom op can take."""

    single_pass: bool = False  # whether forward makes the gradients too, with an all-gather for each chunk
    rules_out_single_pass: bool = True  # whether the call does, at any size; it is only compared between the ranks
    chunk_size: int = 0  # in tokens, for a single pass and for distillation
    tile_width: int = 0  # in classes, for any other
    keeps_logits: bool = False  # whether the tiles are kept for backward, or made again
    skips_ignored: bool = False  # whether ignored tokens are left out of the matrix products
    reduces_hidden: bool = False  # whether the hidden states get a gradient, which backward all-reduces
    dtype: torch.dtype = torch.float32  # in which ``F.linear`` would multiply
    teacher_dtype: torch.dtype = torch.float32  # the same for a teacher's head
    gradient_scale: float = 1.0  # a factor on a mean's or sum's gradient in its products, which backward undoes
    group_name: str | None = None  # of the group over which a single pass all-gathers


def plan(
    inputs: LinearInputs,
    target: Tensor,
    keywords: Keywords,
    options: Options,
    *,
    groups: Groups,
    teacher: LinearInputs | None,
    weighted: bool,
) -> Schedule:
    """Choose the way with the fewest products that fits half of the unfused memory, and of two such the smaller.

    ``weighted`` says whether the mean gives each token a weight of its own.
    """
    if not isinstance(keywords.recompute, bool):
        raise TypeError(f"recompute must be True or False, got {keywords.recompute!r}")
    dtype, tokens = product_dtype(inputs.hidden), target.numel()
    given = None if keywords.chunk_size is None else int(keywords.chunk_size)
    may_hold = torch.is_grad_enabled() and not keywords.recompute
    may_pass_once, gradient_scale = may_hold and options.reduction != "none", 1.0
    if may_pass_once and dtype == torch.float16:
        # A mean's gradient would underflow in fp16, so the maximum of the logits' gradient, 1 / temperature, is lifted
        # to 2^15. A single pass cannot rely on a loss scale instead, so it rules out options that change that maximum.
        has_known_maximum = options.class_weight is None and not options.z_loss and options.divergence != REVERSE_KL
        may_pass_once = has_known_maximum and not weighted and options.token_temperature is None
        gradient_scale = 2.0**15 * options.temperature if may_pass_once else 1.0

    chunk_size = default_chunk_size(tokens, target.is_cpu) if given is None else given
    is_free = given is None and teacher is None  # to choose between chunks and tiles
    may_keep, single_pass = is_free and may_hold and _can_keep(inputs, dtype, tokens, options), may_pass_once
    if is_free and may_pass_once:
        most = _largest_chunk(inputs, dtype, tokens, trains=bool(groups) or inputs.weight.requires_grad)
        # A small chunk is still faster than a fourth product. But a group's ranks may differ in `may_keep`.
        least = SMALLEST_CUT_CHUNK if groups or may_keep else SMALLEST_CHUNK
        single_pass = bool(most >= min(chunk_size, least))
        chunk_size = min(chunk_size, most) if single_pass else 0
    return Schedule(
        single_pass=single_pass,
        rules_out_single_pass=not may_pass_once,
        chunk_size=chunk_size,
        tile_width=tile_width(inputs, dtype, tokens, given, target.is_cpu),
        keeps_logits=may_keep and not single_pass,
        skips_ignored=_skips_ignored(target, keywords.skip_ignored, options),
        reduces_hidden=torch.is_grad_enabled() and inputs.hidden.requires_grad,
        dtype=dtype,
        teacher_dtype=dtype if teacher is None else product_dtype(teacher.hidden),
        gradient_scale=gradient_scale,
        group_name=groups[0].group_name if groups and single_pass else None,
    )


def _largest_chunk(inputs: LinearInputs, dtype: torch.dtype, tokens: int, trains: bool) -> int:
    """Return the most tokens to a chunk with which a single pass holds less, for each class, than kept logits would."""
    work, operand = working_dtype(dtype), products.operand_dtype(inputs.hidden, dtype)
    for_a_token = work.itemsize + (operand.itemsize if operand != work else 0)  # a logit, and its gradient
    converted = operand.itemsize if inputs.weight.dtype != operand else 0
    summed = work.itemsize if trains and inputs.weight.dtype != work else 0  # or the sum is the gradient itself
    room = tokens * dtype.itemsize - 1 - inputs.weight.shape[1] * (converted + summed)
    return room // (for_a_token * products.ALIGNMENT) * products.ALIGNMENT


def _can_keep(inputs: LinearInputs, dtype: torch.dtype, tokens: int, options: Options) -> bool:
    """Return whether there will be a backward, and the logits can be kept for it: exactly, and within the cap."""
    if not any(each is not None and each.requires_grad for each in inputs):
        return False
    is_exact = dtype.itemsize > 2 or not _packing_would_show(inputs, dtype, options)
    return is_exact and bool(tokens * inputs.weight.shape[0] * dtype.itemsize < KEPT_BYTES)


def _packing_would_show(inputs: LinearInputs, dtype: torch.dtype, options: Options) -> bool:
    """Return whether packed logits could err by more than their product does when it is rounded to ``dtype``.

    That shows where the gradient is a difference of nearly equal terms. It takes fp16's three extra bits, or a bias
    that spreads small products far apart. A soft cap makes the packing's steps coarser.
    """
    cancels = options.with_entropy or options.label_smoothing > 0 or options.z_loss > 0
    if dtype == torch.float16:
        return cancels or options.softcap > 0
    return (cancels and inputs.bias is not None) or options.softcap > LARGEST_PACKED_CAP


def tile_width(inputs: LinearInputs, dtype: torch.dtype, tokens: int, chunk_size: int | None, on_cpu: bool) -> int:
    """Return the classes to a tile. With a ``chunk_size``, a tile has no more logits than that many tokens have."""
    (width, features), tokens = inputs.weight.shape, max(tokens, 1)
    if on_cpu:
        converted = 2 * features if inputs.weight.dtype != working_dtype(dtype) else 0  # the weight and its gradient
        wanted = min(width * tokens // (TILES * (tokens + converted)), WIDEST_CPU_TILE)
    else:
        wanted = max(width // TILES, min(width // FEWEST_GPU_TILES, GPU_TILE_LOGITS // tokens))
    wanted = max(products.aligned(wanted), NARROWEST_TILE)
    if chunk_size is None:
        return wanted
    most = max(width * chunk_size // tokens, 1)
    return min(wanted, max(most - most % products.ALIGNMENT, min(most, products.ALIGNMENT)))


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
