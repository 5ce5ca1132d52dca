"""Launching the Triton kernels: tile shapes and arguments. Nothing here waits for the device."""

import contextlib
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from impls.kernels import checksums, tiles, triton_rows, triton_tokens
from impls.kernels import interface as at
from impls.kernels.interface import Rows, Upstream, Valid
from impls.kernels.options import Options
from impls.kernels.tiles import Tile

INTERPRETED = not isinstance(triton_rows.statistics_kernel, triton.JITFunction)
# Rows are split until there are about this many programs: several for each multiprocessor of a large GPU.
# The interpreter runs programs one after another, so there it is only enough to exercise the splitting.
PROGRAMS = 24 if INTERPRETED else 1024
MAX_PARTS = 32
NARROW = 256  # rows up to this width share a program
TALLER = 32 if INTERPRETED else 1  # the interpreter's time goes by the number of programs, not by their size
TOKENS = 512 if INTERPRETED else 128  # for each program of a per-token kernel
THREAD_REGISTERS, PROGRAM_REGISTERS = 255, 65536  # the most that a thread, and all of a program's, can launch with

Arguments = dict[str, Any]


def header(target: Tensor, start: int, size: int, options: Options, out: Tensor) -> None:
    arguments = by_name(options, target, out) | _compared(options, out)
    launch(triton_tokens.header_kernel, (1,), out, arguments, out=out, start=start, size=size)


def statistics(
    rows: Rows, target: Tensor, width: int | None, options: Options, out: Tensor, tile: Tile | None = None
) -> None:
    """Launch the kernels that write each token's softmax statistics on this shard into ``out``.

    With a ``width``, HEADER numbers for checking this rank's arguments come first. The tuner passes ``tile`` to
    override the stored launch shape.
    """
    moved = [rows.logits] if rows.packed is None else [rows.logits, rows.packed.codes]
    arguments = by_name(options, target, out) | _rows("statistics", rows, options, out, moved, tile)
    programs, parts = arguments["grid"]
    joined = out if width is None else out[at.HEADER :]
    pieces = joined if parts == 1 else out.new_empty(parts, joined.numel())
    own: Arguments = {"header": out, "shard_width": -1 if width is None else width, "out": pieces}
    own |= {"left_out": rows.left_out, "left_out_count": 0 if rows.left_out is None else rows.left_out.shape[-1]}
    own |= _compared(options, out)
    # Under a soft cap, packing too needs each row's largest logit as it was before the cap.
    predicts = options.with_predictions or (rows.packed is not None and bool(options.softcap))
    own |= {"predicts": int(predicts), "PREDICTS": predicts and arguments["KIND"] != "general"}
    launch(triton_rows.statistics_kernel, (1 + programs, parts), out, arguments, **own)
    if parts > 1:
        join(pieces, options, joined)


def join(pieces: Tensor, options: Options, out: Tensor) -> None:
    tokens = out.numel() // at.STATISTICS
    own: Arguments = {"out": out, "pieces": pieces, "parts": len(pieces), "tokens": tokens}
    launch(triton_tokens.join_kernel, (triton.cdiv(tokens, TOKENS),), out, by_name(options, None, out), **own)


def finish(messages: Tensor, ranks: int, target: Tensor, options: Options, out: Tensor) -> Valid:
    return launch_finish(triton_tokens.finish_kernel, messages, ranks, target, options, out)


def launch_finish(kernel: Any, messages: Tensor, ranks: int, target: Tensor, options: Options, out: Tensor) -> Tensor:
    """Launch a kernel that merges all ranks' softmax statistics, and return whether their arguments are valid.

    It gets a program even if there are no tokens, for that check.
    """
    is_valid = out.new_empty((), dtype=torch.int32)
    own: Arguments = {"out": out, "messages": messages, "ranks": ranks, "stride": messages.numel() // ranks}
    launch(kernel, max(over(target), (1,)), out, by_name(options, target, messages), is_valid=is_valid, **own)
    return is_valid


def total(parts: Tensor, length: int | None, options: Options, loss: Tensor, factor: Tensor) -> Valid:
    stride, is_valid = parts.shape[-1], parts.new_empty((), dtype=torch.int32)
    arguments = {"loss": loss, "factor": factor, "parts": parts, "count": parts.numel() // stride, "stride": stride}
    own: Arguments = {"length": -1 if length is None else length, "mean": int(options.reduction == "mean")}
    launch(triton_tokens.total_kernel, (1,), loss, arguments, is_valid=is_valid, vocab_size=options.vocab_size, **own)
    return True if length is None else is_valid


def gradient(
    rows: Rows, results: Tensor, upstream: Upstream | None, options: Options, out: Tensor, tile: Tile | None = None
) -> None:
    arguments = by_name(options, None, results) | _rows("gradient", rows, options, results, [rows.logits, out], tile)
    arguments |= strides("grad", out)
    if upstream is None:  # the softmax, for which no upstream gradient is read
        unread = results.view(at.working_dtype(rows.logits.dtype))
        arguments |= upstream_arguments(Upstream(unread), results) | {"has_loss": 0}
    else:
        arguments |= upstream_arguments(upstream, results)
    launch(triton_rows.gradient_kernel, arguments["grid"], out, arguments, grad=out, results=results)


def upstream_arguments(upstream: Upstream, stand_in: Tensor) -> Arguments:
    """Return the upstream gradients as kernel arguments, each with a flag that says whether it is present.

    ``stand_in`` is any fp64 tensor. It is passed, and never read, in place of an absent one.
    """
    grad_loss, grad_entropy, factor = upstream
    arguments: Arguments = {"factor": stand_in if factor is None else factor, "has_factor": int(factor is not None)}
    for name, given in (("loss", grad_loss), ("entropy", grad_entropy)):
        arguments[f"grad_{name}"] = grad_loss if given is None else given
        arguments[f"has_{name}"] = int(given is not None)
        arguments[f"{name}_stride"] = given.stride(0) if given is not None and given.ndim else 0
    return arguments


def by_name(options: Options, target: Tensor | None, stand_in: Tensor) -> Arguments:
    """Return the options and the target as a dict of Triton kernel arguments, by parameter name.

    ``stand_in`` is any fp64 tensor. It is passed, and never read, in place of an absent tensor option.
    """
    weights, temperature = options.class_weight, options.token_temperature
    return {name: int(value) if isinstance(value, bool) else value for name, value in options._asdict().items()} | {
        "class_weight": stand_in if weights is None else weights,
        "class_count": 0 if weights is None else len(weights),
        "token_temperature": stand_in if temperature is None else temperature,
        "per_token": int(temperature is not None),
        "spreads": int(at.spreads(options)),
        "target": target,
        "tokens": 0 if target is None else target.numel(),
        "TOKENS": TOKENS,
    }


def _compared(options: Options, stand_in: Tensor) -> Arguments:
    """Return the kernel arguments for the checksums that the ranks compare. ``stand_in`` is as in ``by_name``."""
    of_settings, of_shape = checksums.on_the_host(options) if options.settings else (0, 0)
    return {
        "of_settings": of_settings,
        "of_shape": of_shape,
        "constants": stand_in if options.constants is None else options.constants,
        "constant_count": 0 if options.constants is None else len(options.constants),
        "token_checksum": stand_in if options.token_checksum is None else options.token_checksum,
        "has_token_checksum": int(options.token_checksum is not None),
    }


def _rows(
    kernel: str, rows: Rows, options: Options, stand_in: Tensor, moved: list[Tensor], tile: Tile | None
) -> Arguments:
    """Return the kernel arguments for the logits in ``rows``: tensors, strides, launch shape and kernel variant.

    ``moved`` lists the logits-shaped tensors that the kernel reads or writes. ``stand_in`` replaces absent class
    weights.
    """
    kind, (codes, code_grid) = _kind(rows, options), rows.packed or (None, None)
    variant = kind if codes is None or kind == "general" else "packed"
    name = kernel if variant == "plain" else f"{kernel}_{variant}"
    arguments = tiling(name, moved, tile, may_split=codes is None or kernel == "gradient")
    if not arguments["is_tuned"] and (kind != "plain" or arguments["ROWS"] > 1 or arguments["WORK"] == tl.float64):
        kind = "general"  # such rows are too rare, or too little work, to be worth a specialisation
    return arguments | {
        "logits": rows.logits,
        "soft_labels": rows.soft_labels,
        "class_weight": stand_in if rows.class_weight is None else rows.class_weight,
        "weighs": int(rows.class_weight is not None),
        **strides("x", rows.logits),
        **strides("soft", rows.soft_labels),
        **{"codes": codes, "code_grid": code_grid, "codes_inner": 0 if codes is None else codes.stride(0)},
        "reach": at.reach(options),
        "KIND": kind,
    }


def _kind(rows: Rows, options: Options) -> str:
    """Choose the row kernel's variant: "plain", the name of the one option that is on, or else "general"."""
    is_on = {"softcap": options.softcap, "entropy": options.with_entropy, "smoothing": at.spreads(options)}
    on = [name for name, value in is_on.items() if value]
    has_weights = rows.soft_labels is not None or rows.class_weight is not None
    return "general" if len(on) > 1 or has_weights else on[0] if on else "plain"


def tiling(name: str, moved: list[Tensor], tile: Tile | None, may_split: bool = True) -> Arguments:
    """Return the launch grid and block sizes for a kernel that reads or writes the logits-shaped tensors ``moved``.

    Narrow rows share a program. A wide row has its own, and uses ``tile``, or else the stored launch shape ``name``, if
    it is not fp64 and can be read in aligned 16-byte vectors.
    """
    *_, inner, width = moved[0].shape
    tokens, is_fp64 = moved[0].shape[:-1].numel(), any(tensor.dtype == torch.float64 for tensor in moved)
    vector = _vector(moved) if width > NARROW else 0
    is_tuned = bool(vector) and not is_fp64
    if width <= NARROW:
        height, tile = (4 if is_fp64 else 8) * TALLER, Tile(64, 8, 1)
    elif is_tuned:
        height, tile = 1, tile or tiles.table(moved[0].device)[name]
    else:  # as many elements to a thread as stay in registers
        height, tile = 1, Tile(256 * max(vector, 1 if is_fp64 else 4), 8, 1)
    row_blocks = max(1, triton.cdiv(width, tile.block))
    parts = min(MAX_PARTS, max(1, PROGRAMS // tokens)) if may_split and width > NARROW and tokens else 1
    blocks = triton.cdiv(row_blocks, parts)
    return {
        **{"tokens": tokens, "inner": inner, "width": width, "blocks": blocks, "is_tuned": is_tuned},
        "grid": (triton.cdiv(tokens, height), triton.cdiv(row_blocks, blocks)),
        "WORK": tl.float64 if is_fp64 else tl.float32,
        **{"ROWS": height, "LANES": tile.threads if height == 1 else height, "VECTOR": vector},
        **{"BLOCK": tile.block, "STAGES": tile.stages, "num_warps": tile.warps},
    }


def _vector(tensors: list[Tensor]) -> int:
    """Return how many elements fill 16 bytes, or 0 if the tensors' rows cannot all be read in aligned vectors."""
    vector = 16 // min(tensor.element_size() for tensor in tensors)
    aligned = all(tensor.stride(-1) == 1 and tensor.data_ptr() % 16 == 0 for tensor in tensors)
    offsets = {
        tuple(stride % vector for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1)
        for tensor in tensors
    }
    return vector if aligned and len(offsets) == 1 else 0


def strides(name: str, tensor: Tensor | None) -> Arguments:
    outer, inner, column = (0, 0, 0) if tensor is None else at.row_strides(tensor)
    return {f"{name}_outer": outer, f"{name}_inner": inner, f"{name}_col": column}


def over(target: Tensor) -> tuple[int]:
    """Return the grid of a kernel that takes ``TOKENS`` tokens in each program."""
    return (triton.cdiv(target.numel(), TOKENS),)


def launch(kernel: Any, grid: tuple[int, ...], on: Tensor, shared: Arguments, **own: Any) -> None:
    """Launch a kernel on the device of ``on``, taking each of its parameters by name from ``own`` or ``shared``."""
    arguments = {"num_warps": 4} | shared | own
    # Left to itself, NVIDIA's compiler spills a few registers to fit more programs, which only a tuned tile can use.
    most = min(THREAD_REGISTERS, PROGRAM_REGISTERS // (32 * arguments["num_warps"]))
    registers = {} if arguments.get("is_tuned") or torch.version.hip else {"maxnreg": most}
    # The interpreter computes with numpy, which would warn of the infinities in masked lanes.
    context: contextlib.AbstractContextManager[Any] = (
        np.errstate(all="ignore") if INTERPRETED else torch.cuda.device_of(on)
    )
    with context:
        # Fusion is safe because the peak is subtracted before any scaling: no product meets its own rounding.
        values = [arguments[name] for name in kernel.arg_names]
        kernel[grid](*values, num_warps=arguments["num_warps"], enable_fp_fusion=True, **registers)
