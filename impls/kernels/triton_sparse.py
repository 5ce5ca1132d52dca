"""The Triton kernels for k of a linear head's logits per token (``sparse_interface.py``). There is no host sync.

A program holds a ``[ROWS, ENTRIES, FEATURES]`` block of running sums, and joins them once, after its loop.
"""

# Triton reads annotations as its own types, and has none for a tensor.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor
from triton.language import int64 as i64

from impls.kernels.triton_backend import INTERPRETED, launch, strides
from impls.kernels.triton_tokens import kernel

# The interpreter's time goes by the number of programs, not by their size.
BLOCK = {"ROWS": 128, "ENTRIES": 8, "FEATURES": 64} if INTERPRETED else {"ROWS": 1, "ENTRIES": 8, "FEATURES": 256}


def products(hidden: Tensor, weight: Tensor, columns: Tensor, out: Tensor) -> None:
    (tokens, k), tensors = columns.shape, {"hidden": hidden, "weight": weight, "columns": columns, "out": out}
    arguments = BLOCK | tensors | strides("hidden", hidden) | strides("weight", weight)
    grid = triton.cdiv(tokens, BLOCK["ROWS"]), triton.cdiv(k, BLOCK["ENTRIES"])
    launch(products_kernel, grid, out, arguments, tokens=tokens, k=k, features=hidden.shape[1])


def weighted_rows(source: Tensor, rows: Tensor, factors: Tensor, starts: Tensor, out: Tensor) -> None:
    tensors = {"source": source, "rows": rows, "factors": factors, "starts": starts, "out": out}
    count, features = out.shape
    grid = triton.cdiv(count, BLOCK["ROWS"]), triton.cdiv(features, BLOCK["FEATURES"])
    launch(weighted_rows_kernel, grid, out, BLOCK | tensors | strides("source", source), count=count, features=features)


@kernel
def products_kernel(
    out, hidden, weight, columns, tokens: i64, k: i64, features: i64, hidden_inner: i64, hidden_col: i64,
    weight_inner: i64, weight_col: i64, ROWS: tl.constexpr, ENTRIES: tl.constexpr, FEATURES: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(i64) * ROWS + tl.arange(0, ROWS)[:, None, None]
    slot = tl.program_id(1).to(i64) * ENTRIES + tl.arange(0, ENTRIES)[None, :, None]
    exists = (token < tokens) & (slot < k)
    column = tl.load(columns + token * k + slot, exists, -1)
    sums = tl.zeros([ROWS, ENTRIES, FEATURES], out.dtype.element_ty)
    for first in range(0, features, FEATURES):
        feature = first + tl.arange(0, FEATURES)[None, None, :].to(i64)
        state = tl.load(
            hidden + token * hidden_inner + feature * hidden_col, (token < tokens) & (feature < features), 0.0
        )
        row = tl.load(weight + column * weight_inner + feature * weight_col, (column >= 0) & (feature < features), 0.0)
        sums += state.to(sums.dtype) * row.to(sums.dtype)
    tl.store(out + token * k + slot, tl.where(column >= 0, tl.sum(sums, 2, keep_dims=True), 0.0), exists)


@kernel
def weighted_rows_kernel(
    out, source, rows, factors, starts, count: i64, features: i64, source_inner: i64, source_col: i64,
    ROWS: tl.constexpr, ENTRIES: tl.constexpr, FEATURES: tl.constexpr,
):  # fmt: skip
    own = tl.program_id(0).to(i64) * ROWS + tl.arange(0, ROWS)[:, None, None]
    feature = tl.program_id(1).to(i64) * FEATURES + tl.arange(0, FEATURES)[None, None, :]
    start, stop = tl.load(starts + own, own < count, 0), tl.load(starts + own + 1, own < count, 0)
    sums = tl.zeros([ROWS, ENTRIES, FEATURES], factors.dtype.element_ty)
    for first in range(0, tl.max(stop - start), ENTRIES):
        entry = start + first + tl.arange(0, ENTRIES)[None, :, None]
        row = tl.load(rows + entry, entry < stop, -1)
        values = tl.load(source + row * source_inner + feature * source_col, (row >= 0) & (feature < features), 0.0)
        sums += tl.load(factors + entry, row >= 0, 0.0) * values.to(sums.dtype)
    total = tl.sum(sums, 1, keep_dims=True).to(out.dtype.element_ty)
    tl.store(out + own * features + feature, total, (own < count) & (feature < features))
