"""Launching the Triton distillation kernels of ``pair_interface.py``. Nothing here waits for the device."""

import torch
from torch import Tensor

from impls.kernels import pair_interface as at
from impls.kernels import triton_pair_kernels as kernels
from impls.kernels.interface import Rows, Upstream, Valid
from impls.kernels.options import Options
from impls.kernels.tiles import Tile
from impls.kernels.triton_backend import (
    Arguments,
    by_name,
    launch,
    launch_finish,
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
    arguments = by_name(options, target, out) | _rows("pair_statistics", sides, options, tile)
    _, parts = arguments["grid"]
    pieces = out if parts == 1 else out.new_empty(parts, target.numel(), at.STATISTICS)
    launch(kernels.pair_statistics_kernel, arguments["grid"], out, arguments, out=pieces)
    if parts > 1:
        own: Arguments = {"out": out, "pieces": pieces, "parts": parts}
        launch(kernels.pair_join_kernel, over(target), out, by_name(options, target, out), **own)


def finish(messages: Tensor, ranks: int, target: Tensor, options: Options, out: Tensor) -> Valid:
    return launch_finish(kernels.pair_finish_kernel, messages, ranks, target, options, out)


def mixture(rows: Rows, results: Tensor, options: Options, out: Tensor, tile: Tile | None = None) -> None:
    if not out.numel():
        return
    arguments = by_name(options, None, out) | _rows("pair_mixture", _sides(rows), options, tile)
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
    arguments = by_name(options, None, results) | _rows(name, [*_sides(rows), out], options, tile, kind)
    arguments |= strides("grad", out) | upstream_arguments(upstream, results)
    launch(kernels.pair_gradient_kernel, arguments["grid"], out, arguments, grad=out, results=results)


def _sides(rows: Rows) -> list[Tensor]:
    """Return the student's logits and the teacher's."""
    assert rows.soft_labels is not None
    return [rows.logits, rows.soft_labels]


def _rows(name: str, moved: list[Tensor], options: Options, tile: Tile | None, kind: str = "plain") -> Arguments:
    """Return a distillation kernel's arguments for the logits: tensors, strides, launch shape and kernel variant.

    ``moved`` lists the tensors that it reads or writes, starting with the two models' logits. Wide, aligned rows with
    no soft cap get code that is compiled for ``kind`` alone. All others get the KIND "general", in which the soft cap
    and the divergence are branches, and which may use every register.
    """
    logits, other, *_ = moved
    arguments = tiling(name, moved, tile) | {"logits": logits, "other": other}
    is_tuned = arguments["is_tuned"] and not options.softcap
    arguments |= {"KIND": kind if is_tuned else "general", "is_tuned": is_tuned}
    return arguments | strides("x", logits) | strides("other", other)
