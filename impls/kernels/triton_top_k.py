"""Launching the Triton top-k distillation kernels of ``top_k_interface.py``. Nothing here waits for the device."""

from typing import Any

import torch
import triton
from torch import Tensor

from impls.kernels import triton_top_k_kernels as kernels
from impls.kernels.interface import Upstream
from impls.kernels.options import Options
from impls.kernels.top_k_interface import Teacher
from impls.kernels.triton_backend import TALLER, Arguments, by_name, launch, strides, upstream_arguments

TOKENS, CLASSES = 4 * TALLER, 32  # for each program, which has one warp for each token


def choose(
    logits: Tensor, teacher: Teacher, ids: Tensor, sorted_ids: Tensor, target: Tensor, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    chosen, reported = torch.empty_like(teacher.log_probs), ids.new_empty(len(ids))
    checksum = chosen.new_empty(len(ids))
    arguments = by_name(options, target, chosen) | teacher._asdict() | strides("x", logits)
    arguments |= {"student": logits, "inner": logits.shape[-2], "width": logits.shape[-1], "checksum": checksum}
    launch_over_entries(
        kernels.choose_kernel, chosen, arguments, chosen=chosen, reported=reported, ids=ids, sorted_ids=sorted_ids
    )
    return chosen, reported, checksum


def divergence(chosen: Tensor, teacher: Teacher, target: Tensor, options: Options, results: Tensor) -> Tensor:
    top_k_dlogits = torch.empty_like(teacher.log_probs)
    arguments = by_name(options, target, results) | teacher._asdict()
    arguments |= {"chosen": chosen, "ranks": len(chosen), "rank_stride": chosen.stride(0)}
    launch_over_entries(
        kernels.divergence_kernel, top_k_dlogits, arguments, results=results, top_k_dlogits=top_k_dlogits
    )
    return top_k_dlogits


def put(columns: Tensor, top_k_dlogits: Tensor, results: Tensor, upstream: Upstream, out: Tensor) -> None:
    arguments = upstream_arguments(upstream, results) | {"out": out, "width": out.shape[-1]}
    launch_over_entries(
        kernels.put_kernel, top_k_dlogits, arguments, columns=columns, top_k_dlogits=top_k_dlogits, results=results
    )


def launch_over_entries(kernel: Any, shaped: Tensor, shared: Arguments, **own: Any) -> None:
    """Launch a kernel with a program for every TOKENS tokens, and the arguments in ``shared`` and ``own``.

    ``shaped`` is any ``[tokens, k]`` tensor, which gives the sizes and the device.
    """
    tokens, k = shaped.shape
    if tokens:
        sizes = {"tokens": tokens, "k": k, "TOKENS": TOKENS, "CLASSES": CLASSES}
        launch(kernel, (triton.cdiv(tokens, TOKENS),), shaped, shared | sizes, **own)
