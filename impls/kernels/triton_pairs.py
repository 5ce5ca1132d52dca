"""Launching the Triton kernels of ``pair_interface.py``. Nothing here waits for the device."""

import torch
from torch import Tensor

from impls.kernels import pair_interface as at
from impls.kernels import triton_pair_kernels as kernels
from impls.kernels.interface import Rows, Upstream
from impls.kernels.options import Options
from impls.kernels.tiles import Tile
from impls.kernels.triton_backend import (
    Arguments,
    by_name,
    launch,
    over,
    strides,
    tiling,
    upstream_arguments,
)


def statistics(rows: Rows, target: Tensor, options: Options, out: Tensor, tile: Tile | None = None) -> None:
    if not target.numel():
        return
    student, teacher = _sides(rows)
    sides = [student, teacher] if options.divergence == at.REVERSE_KL else [teacher, student]
    arguments = by_name(options, target, out) | _rows("pair_statistics", sides, tile)
    _, parts = arguments["grid"]
    pieces = out if parts == 1 else out.new_empty(parts, target.numel(), at.STATISTICS)
    launch(kernels.pair_statistics_kernel, arguments["grid"], out, arguments, out=pieces)
    if parts > 1:
        own: Arguments = {"out": out, "pieces": pieces, "parts": parts}
        launch(kernels.pair_join_kernel, over(target), out, by_name(options, target, out), **own)


def finish(messages: Tensor, ranks: int, target: Tensor, options: Options, out: Tensor) -> bool:
    if target.numel():
        own: Arguments = {"out": out, "messages": messages, "ranks": ranks, "stride": messages.numel() // ranks}
        launch(kernels.pair_finish_kernel, over(target), out, by_name(options, target, out), **own)
    return False


def mixture(rows: Rows, results: Tensor, options: Options, out: Tensor, tile: Tile | None = None) -> None:
    if not out.numel():
        return
    arguments = by_name(options, None, out) | _rows("pair_mixture", _sides(rows), tile)
    _, parts = arguments["grid"]
    pieces = out if parts == 1 else out.new_empty(parts, *out.shape)
    launch(kernels.pair_mixture_kernel, arguments["grid"], out, arguments, results=results, out=pieces)
    if parts > 1:
        torch.sum(pieces, 0, out=out)


def gradient(
    rows: Rows, results: Tensor, upstream: Upstream, options: Options, out: Tensor, tile: Tile | None = None
) -> None:
    kind = {at.REVERSE_KL: "reverse_kl", at.JSD: "jsd"}.get(options.divergence, "plain")
    name = "pair_gradient" if kind == "plain" else f"pair_gradient_{kind}"
    arguments = by_name(options, None, results) | _rows(name, [*_sides(rows), out], tile) | strides("grad", out)
    arguments |= upstream_arguments(upstream, results)
    own: Arguments = {"grad": out, "results": results, "KIND": kind if arguments["is_tuned"] else "general"}
    launch(kernels.pair_gradient_kernel, arguments["grid"], out, arguments, **own)


def _sides(rows: Rows) -> list[Tensor]:
    """Return the student's logits and the teacher's."""
    assert rows.soft_labels is not None
    return [rows.logits, rows.soft_labels]


def _rows(name: str, moved: list[Tensor], tile: Tile | None) -> Arguments:
    logits, other, *_ = moved
    return (
        tiling(name, moved, tile) | {"logits": logits, "other": other} | strides("x", logits) | strides("other", other)
    )
