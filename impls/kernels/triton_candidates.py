"""The Triton kernels for a softmax over k classes per token, which ``candidate_interface.py`` specifies."""

# Triton reads annotations as its own types, and has none for a tensor.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton.language as tl
from torch import Tensor
from triton.language import float64 as f64
from triton.language import int32 as i32
from triton.language import int64 as i64

from impls.kernels import candidate_interface as candidate
from impls.kernels import checksums, options, sparse_interface
from impls.kernels.candidate_interface import Located
from impls.kernels.options import Options
from impls.kernels.triton_backend import by_name, strides
from impls.kernels.triton_blocks import row_offset
from impls.kernels.triton_tokens import is_kept, kernel, scramble
from impls.kernels.triton_top_k import launch_over_entries
from impls.kernels.triton_top_k_kernels import entries, is_repeat, own_tokens


def locate(ids: Tensor, sorted_ids: Tensor, target: Tensor, has_target: bool, width: int, options: Options) -> Located:
    tokens = len(ids)
    checksum = ids.new_empty(tokens, dtype=torch.float64)
    located = Located(torch.empty_like(ids), ids.new_empty(tokens), ids.new_empty(tokens), checksum)
    arguments = by_name(options, target, checksum) | located._asdict()
    own = {"ids": ids, "sorted_ids": sorted_ids, "has_target": int(has_target), "width": width}
    launch_over_entries(locate_kernel, ids, arguments, **own)
    return located


def gather(logits: Tensor, columns: Tensor, out: Tensor) -> None:
    own = {"out": out, "logits": logits, "columns": columns, "inner": logits.shape[-2]}
    launch_over_entries(gather_kernel, columns, strides("x", logits), **own)


def scatter(values: Tensor, columns: Tensor, width: int, out: Tensor) -> None:
    launch_over_entries(scatter_kernel, columns, {}, out=out, values=values, columns=columns, width=width)


@kernel
def locate_kernel(
    columns, slots, reported, checksum, ids, sorted_ids, target, tokens: i64, k: i32, width: i64, vocab_start: i64,
    has_target: i32, ignores: i32, ignore_index: i64, TOKENS: tl.constexpr, CLASSES: tl.constexpr,
):  # fmt: skip
    token, live = own_tokens(tokens, TOKENS)
    label = tl.load(target + token, live, 0)
    kept = is_kept(label, ignores, ignore_index)
    zeros = tl.zeros([TOKENS, CLASSES], i64)
    places, repeats, sums = zeros + k, zeros, zeros
    for first in range(0, k, CLASSES):
        entry, here = entries(token, live, first, k, CLASSES)
        class_id = tl.load(ids + entry, here, candidate.PADDING)
        is_class, column = class_id != candidate.PADDING, class_id - vocab_start
        is_needed = is_class & kept & (column >= 0) & (column < width)
        tl.store(columns + entry, tl.where(is_needed, column, sparse_interface.NOTHING), here)
        is_target = is_class & tl.where(has_target != 0, class_id == label, True)
        places = tl.minimum(places, tl.where(is_target, entry - token * k, k))
        repeats |= is_repeat(sorted_ids, entry, here, token * k).to(i64)
        sums += scramble(class_id - candidate.PADDING)

    slot = tl.min(places, 1, keep_dims=True)
    has_slot = live & (slot < k)
    own_column = tl.load(ids + token * k + slot, has_slot, 0) - vocab_start
    slot = tl.where(has_slot & (own_column >= 0) & (own_column < width), slot, sparse_interface.NOTHING)
    tl.store(slots + token, tl.where(kept, slot, candidate.IGNORED), live)
    lowest, highest = tl.load(sorted_ids + token * k, live, 0), tl.load(sorted_ids + token * k + k - 1, live, 0)
    one_id = tl.where(has_slot & (tl.max(repeats, 1, keep_dims=True) == 0), highest, -1)
    one_id = tl.where(lowest < candidate.PADDING, tl.maximum(lowest, options.NO_ID + 1), one_id)
    tl.store(reported + token, tl.where(kept, one_id, options.NO_ID), live)
    tl.store(checksum + token, ((tl.sum(sums, 1, keep_dims=True) + label) & checksums.LOW_BITS).to(f64), live)


@kernel
def gather_kernel(
    out, logits, columns, tokens: i64, k: i32, inner: i64, x_outer: i64, x_inner: i64, x_col: i64,
    TOKENS: tl.constexpr, CLASSES: tl.constexpr,
):  # fmt: skip
    token, live = own_tokens(tokens, TOKENS)
    row = logits + row_offset(token, inner, x_outer, x_inner)
    for first in range(0, k, CLASSES):
        entry, here = entries(token, live, first, k, CLASSES)
        column = tl.load(columns + entry, here, sparse_interface.NOTHING)
        tl.store(out + entry, tl.load(row + column * x_col, column >= 0, 0.0), here)


@kernel
def scatter_kernel(out, values, columns, tokens: i64, k: i32, width: i64, TOKENS: tl.constexpr, CLASSES: tl.constexpr):
    token, live = own_tokens(tokens, TOKENS)
    for first in range(0, k, CLASSES):
        entry, here = entries(token, live, first, k, CLASSES)
        column = tl.load(columns + entry, here, sparse_interface.NOTHING)
        tl.store(out + token * width + column, tl.load(values + entry, here, 0.0), column >= 0)
