"""Launching the Triton kernels of ``pair_interface.py``. Nothing here waits for the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from impls.kernels import pair_interface as at
from impls.kernels import triton_pair_kernels as kernels
from impls.kernels.interface import Rows, Upstream, row_strides
from impls.kernels.triton_backend import NARROW, TALLER, Arguments, by_name, launch, over, strides
from impls.options import Options


def statistics(rows: Rows, target: Tensor, options: Options, out: Tensor) -> None:
    if not target.numel():
        return
    arguments = by_name(options, target, out) | _rows(rows)
    _, parts = arguments["grid"]
    pieces = out if parts == 1 else out.new_empty(parts, target.numel(), at.STATISTICS)
    launch(kernels.pair_statistics_kernel, arguments["grid"], out, arguments, out=pieces, num_warps=8)
    if parts > 1:
        launch(kernels.pair_join_kernel, over(target), out, arguments, out=out, pieces=pieces, parts=parts)


def finish(messages: Tensor, ranks: int, target: Tensor, options: Options, out: Tensor) -> bool:
    if target.numel():
        own: Arguments = {"out": out, "messages": messages, "ranks": ranks, "stride": messages.numel() // ranks}
        launch(kernels.pair_finish_kernel, over(target), out, by_name(options, target, out), **own)
    return False


def mixture(rows: Rows, results: Tensor, options: Options, out: Tensor) -> None:
    if not out.numel():
        return
    arguments = by_name(options, None, out) | _rows(rows)
    pieces = out.new_empty(arguments["grid"][1], *out.shape)
    launch(kernels.pair_mixture_kernel, arguments["grid"], out, arguments, results=results, out=pieces, num_warps=8)
    torch.sum(pieces, 0, out=out)


def gradient(rows: Rows, results: Tensor, upstream: Upstream, options: Options, out: Tensor) -> None:
    to_loss, _, factor = upstream
    arguments = by_name(options, None, results) | _rows(rows, out) | strides("grad", out)
    arguments |= {"to_loss": to_loss, "loss_step": to_loss.stride(0) if to_loss.ndim else 0}
    arguments |= {"factor": results if factor is None else factor, "has_factor": int(factor is not None)}
    launch(kernels.pair_gradient_kernel, arguments["grid"], out, arguments, grad=out, results=results, num_warps=8)


def _rows(rows: Rows, *more: Tensor) -> Arguments:
    student, teacher, _ = rows
    assert teacher is not None
    *_, inner, width = student.shape
    tokens, wide = student.shape[:-1].numel(), torch.float64 in (student.dtype, teacher.dtype)
    aligned = width > NARROW and width % 8 == 0 and all(map(_is_aligned, (student, teacher, *more)))
    # As many elements as stay in registers.
    height, block = (1, (2048 if aligned else 1024) // (2 if wide else 1)) if width > NARROW else (8 * TALLER, 64)
    return {
        **{"logits": student, "teacher": teacher, "tokens": tokens, "inner": inner, "width": width},
        **strides("x", student),
        **strides("teacher", teacher),
        "grid": (triton.cdiv(tokens, height), max(1, triton.cdiv(width, block))),
        **{"WORK": tl.float64 if wide else tl.float32, "ROWS": height, "BLOCK": block, "ALIGNED": aligned},
    }


def _is_aligned(tensor: Tensor) -> bool:
    outer, inner, step = row_strides(tensor)
    return step == 1 and outer % 8 == inner % 8 == tensor.data_ptr() % 16 == 0
