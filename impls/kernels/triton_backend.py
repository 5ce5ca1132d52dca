"""Launching the Triton kernels: tile shapes and arguments. Nothing here waits for the device."""

import contextlib
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from impls.kernels import interface as at
from impls.kernels import triton_rows, triton_tokens
from impls.kernels.interface import Rows, Upstream
from impls.options import Options

INTERPRETED = not isinstance(triton_rows.statistics_kernel, triton.JITFunction)
# Rows are split until there are about this many programs: several for each multiprocessor of a large GPU.
# The interpreter runs programs one after another, so there it is only enough to exercise the splitting.
PROGRAMS = 24 if INTERPRETED else 1024
MAX_PARTS = 32
NARROW = 256  # rows up to this width share a program
TALLER = 32 if INTERPRETED else 1  # the interpreter's time goes by the number of programs, not by their size
TOKENS = 512 if INTERPRETED else 128  # to a program that works on tokens

Arguments = dict[str, Any]


def header(target: Tensor, start: int, size: int, options: Options, out: Tensor) -> None:
    arguments = by_name(options, target, out)
    launch(triton_tokens.header_kernel, (1,), out, arguments, out=out, start=start, size=size)


def statistics(rows: Rows, target: Tensor, width: int | None, options: Options, out: Tensor) -> None:
    arguments = by_name(options, target, out) | _rows(rows, options, out)
    tiles, parts = arguments["grid"]
    joined = out if width is None else out[at.HEADER :]
    pieces = joined if parts == 1 else out.new_empty(parts, joined.numel())
    own: Arguments = {"header": out, "shard_width": -1 if width is None else width, "out": pieces, "num_warps": 8}
    launch(triton_rows.statistics_kernel, (1 + tiles, parts), out, arguments, **own)
    if parts > 1:
        launch(triton_tokens.join_kernel, over(target), out, arguments, out=joined, pieces=pieces, parts=parts)


def finish(messages: Tensor, ranks: int, target: Tensor, options: Options, out: Tensor) -> bool:
    if target.numel():
        own: Arguments = {"out": out, "messages": messages, "ranks": ranks, "stride": messages.numel() // ranks}
        launch(triton_tokens.finish_kernel, over(target), out, by_name(options, target, out), **own)
    return False


def total(parts: Tensor, length: int | None, options: Options, loss: Tensor, factor: Tensor) -> None:
    stride = parts.shape[-1]
    arguments = {"loss": loss, "factor": factor, "parts": parts, "count": parts.numel() // stride, "stride": stride}
    own: Arguments = {"length": -1 if length is None else length, "mean": int(options.reduction == "mean")}
    launch(triton_tokens.total_kernel, (1,), loss, arguments, vocab_size=options.vocab_size, **own)


def gradient(rows: Rows, results: Tensor, upstream: Upstream | None, options: Options, out: Tensor) -> None:
    arguments = by_name(options, None, results) | _rows(rows, options, results, out) | strides("grad", out)
    to_loss, to_entropy, factor = upstream or (None, None, None)
    stand_in = results.view(at.working_dtype(rows.logits.dtype)) if to_loss is None else to_loss
    for name, given in (("loss", to_loss), ("entropy", to_entropy)):
        arguments[f"to_{name}"] = stand_in if given is None else given
        arguments[f"has_{name}"] = int(given is not None)
        arguments[f"{name}_step"] = given.stride(0) if given is not None and given.ndim else 0
    arguments |= {"factor": results if factor is None else factor, "has_factor": int(factor is not None)}
    launch(triton_rows.gradient_kernel, arguments["grid"], out, arguments, grad=out, results=results, num_warps=8)


def by_name(options: Options, target: Tensor | None, stand_in: Tensor) -> Arguments:
    """Every option under its own name, for any kernel that has such a parameter. ``stand_in`` is any fp64 tensor."""
    weights, temperature = options.class_weight, options.token_temperature
    return {name: int(value) if isinstance(value, bool) else value for name, value in options._asdict().items()} | {
        "class_weight": stand_in if weights is None else weights,
        "class_count": 0 if weights is None else len(weights),
        "token_temperature": stand_in if temperature is None else temperature,
        "per_token": int(temperature is not None),
        "spreads": int(at.spreads(options)),
        "count": at.statistics_count(options),
        "target": target,
        "tokens": 0 if target is None else target.numel(),
        "TOKENS": TOKENS,
    }


def _rows(rows: Rows, options: Options, stand_in: Tensor, out: Tensor | None = None) -> Arguments:
    """The rows, and one of three tilings: narrow rows together, or one to a program, in vectors if they can be."""
    logits = rows.logits
    *_, inner, width = logits.shape
    tokens, wide = logits.shape[:-1].numel(), logits.dtype == torch.float64
    plain = not (options.softcap or options.with_entropy or at.spreads(options))
    # As many elements to a step as stay in registers.
    vector = _vector([logits] if out is None else [logits, out]) if width > NARROW else 0
    elements = (1024 if not vector else 4096 if plain else 2048) // (4 if wide else 1)
    height, block = (1, elements) if width > NARROW else ((4 if wide else 8) * TALLER, 64)
    tiles, blocks = triton.cdiv(tokens, height), max(1, triton.cdiv(width, block))
    steps = triton.cdiv(blocks, min(MAX_PARTS, max(1, PROGRAMS // tokens)) if width > NARROW and tokens else 1)
    return {
        "logits": logits,
        "soft_labels": rows.soft_labels,
        "class_weight": stand_in if rows.class_weight is None else rows.class_weight,
        "weighs": int(rows.class_weight is not None),
        **{"tokens": tokens, "inner": inner, "width": width, "steps": steps},
        **strides("x", logits),
        **strides("soft", rows.soft_labels),
        "grid": (tiles, triton.cdiv(blocks, steps)),
        "PLAIN": plain and width > NARROW,  # narrow rows are too little work to earn code of their own
        "WORK": tl.float64 if wide else tl.float32,
        **{"ROWS": height, "BLOCK": block, "VECTOR": vector},
    }


def _vector(tensors: list[Tensor]) -> int:
    """How many elements fill 16 bytes in all of them, or 0 if their rows don't reach such a boundary together."""
    vector = 16 // min(tensor.element_size() for tensor in tensors)
    aligned = all(tensor.stride(-1) == 1 and tensor.data_ptr() % 16 == 0 for tensor in tensors)
    offsets = {
        tuple(stride % vector for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1)
        for tensor in tensors
    }
    return vector if aligned and len(offsets) == 1 else 0


def strides(name: str, tensor: Tensor | None) -> Arguments:
    outer, inner, step = (0, 0, 0) if tensor is None else at.row_strides(tensor)
    return {f"{name}_outer": outer, f"{name}_inner": inner, f"{name}_step": step}


def over(target: Tensor) -> tuple[int]:
    return (triton.cdiv(target.numel(), TOKENS),)


def launch(kernel: Any, grid: tuple[int, ...], on: Tensor, shared: Arguments, num_warps: int = 4, **own: Any) -> None:
    arguments = shared | own
    # The interpreter computes with numpy, which would warn of the infinities in masked lanes.
    context: contextlib.AbstractContextManager[Any] = (
        np.errstate(all="ignore") if INTERPRETED else torch.cuda.device_of(on)
    )
    with context:
        # Fusion is safe because the peak is subtracted before any scaling: no product meets its own rounding.
        kernel[grid](*[arguments[name] for name in kernel.arg_names], num_warps=num_warps, enable_fp_fusion=True)
