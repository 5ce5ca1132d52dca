"""Running one Triton kernel of ``impls`` with one tile, in a process that ``tuning.py`` has started.

A tile is a launch configuration: block size, warps and stages. The table maps each kernel's name to its tile.
"""

import functools
import itertools
import math
import os
import timeit
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from conformance.ranks.instruments import interpreter
from impls import kernels
from impls._core import products
from impls._core.arguments import Keywords, checked
from impls.kernels import pairs
from impls.kernels.interface import CODES, HEADER, MOMENT, TOP, Packed, Rows, Upstream
from impls.kernels.tiles import Tile

SHAPES = ((8192, 128256), (8192, 50257))  # bf16 logits, whose rows are aligned in one and not in the other
PACKED_SHAPES = ((2048, 5376), (8192, 5376))  # a fused head's tile of 128,256 classes
SMALL = (1, 4099)  # takes the same compiled code
# The options that select each kernel of the table, by the end of its name.
OPTIONS: dict[str, dict[str, Any]] = {
    "entropy": {"with_entropy": True},
    "softcap": {"softcap": 30.0},
    "smoothing": {"label_smoothing": 0.1},
    "general": {"softcap": 30.0, "with_entropy": True},
    "reverse_kl": {"divergence": "reverse_kl"},
    "jsd": {"divergence": "jsd"},
    "mixture": {"divergence": "jsd"},
}
DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # fp64 logits take no tuned tile


class Use(NamedTuple):
    """The dtypes and options of one compiled variant of a kernel. All share one tile; the default variant is timed."""

    logits: torch.dtype = torch.bfloat16
    gradient: torch.dtype = torch.bfloat16
    teacher: torch.dtype = torch.bfloat16
    soft_labels: torch.dtype | None = None
    softcap: float | None = None  # of a divergence; a cross-entropy's has an entry of its own
    leaves_out: bool = False  # a teacher's top k
    predicts: bool = False
    packed: str | None = None  # for a fused head's packed logits, the name in OPTIONS of any option


TIMED = Use()


class Trial(NamedTuple):
    kernel: str  # its name in the table
    tile: Tile
    default: Tile
    device: torch.device


def start(device: torch.device) -> None:
    """Prepare a tuning worker before it imports Triton: select its GPU, or on a CPU turn on Triton's interpreter."""
    os.environ["TRITON_INTERPRET"] = str(int(device.type == "cpu"))
    interpreter.mend()
    torch.set_num_threads(1)
    if device.index is not None and device.type == "cuda":
        torch.cuda.set_device(device)


def uses(kernel: str) -> list[Use]:
    """List the kernel's compiled variants. The widest dtypes come first, since they need the most shared memory."""
    predicts = [True, False] if kernel.startswith("statistics") and not kernel.endswith("general") else [False]
    if kernel.endswith("packed"):
        kinds = itertools.product(DTYPES[1:], predicts, ("", "entropy", "smoothing", "softcap"))
        return [Use(gradient=dtype, predicts=predicting, packed=name) for dtype, predicting, name in kinds]
    is_pair = kernel.startswith("pair")
    dtypes = [(dtype, dtype) for dtype in DTYPES]
    if "gradient" in kernel:
        dtypes += [(torch.float32, dtype) for dtype in DTYPES[1:]]  # a fused loss's chunk
    combinations: Iterable[tuple[Any, ...]] = itertools.product(
        dtypes,
        DTYPES if is_pair else [TIMED.teacher],
        [torch.float64, *DTYPES, None] if kernel.endswith("general") else [None],
        [30.0, None] if is_pair else [None],
        [True, False] if kernel in ("statistics", "statistics_softcap") else [False],
        predicts,
    )
    packed = [Use(gradient=dtype, packed="general") for dtype in DTYPES[1:] if kernel.endswith("general")]
    return [Use(logits, gradient, *others) for (logits, gradient), *others in combinations] + packed


def build(trial: Trial) -> str | None:
    """Compile and launch every kernel that would use the tile. Return why this GPU cannot run one, if it cannot."""
    for use in uses(trial.kernel):
        if fault := build_one(trial, use):
            return f"{fault}, in {use}"
    return None


def build_one(trial: Trial, use: Use = TIMED) -> str | None:
    """Compile one kernel by running it on one row. Return why this GPU cannot run it, if it cannot.

    Before a launch, Triton compares the kernel's shared memory, and its registers times its threads, with the GPU's.
    """
    from triton.errors import TritonError

    try:
        launcher(trial.kernel, SMALL, trial.device, use)[0](trial.tile)
    except TritonError as error:
        if trial.tile == trial.default:
            raise RuntimeError(f"{trial.kernel} does not run with its default tile: {error}") from None
        return str(error).strip().partition("\n")[0]
    return None


def measure(trial: Trial) -> float:
    """Return the kernel's geometric mean time over the shapes, or NaN if the default tile gives another result."""
    from triton.testing import do_bench

    times = []
    shapes = PACKED_SHAPES if trial.kernel.endswith("packed") else SHAPES
    for shape in shapes if trial.device.type == "cuda" else (SMALL,):
        launch, out = launcher(trial.kernel, shape, trial.device)
        results = []
        for tile in (trial.default, trial.tile):
            out.fill_(math.nan)
            launch(tile)
            results.append(out[:: max(1, len(out) // 16)].double().clone())
        # A sum's order, and so a last bit, may differ. In bf16 that is 1 part in 128.
        if not torch.allclose(results[0], results[1], rtol=2**-6 if out.dtype == torch.bfloat16 else 1e-4, atol=1e-7):
            return math.nan
        timed = functools.partial(launch, trial.tile)
        times.append(do_bench(timed, 1, 8, return_mode="median") if out.is_cuda else timeit.timeit(timed, number=1))
    return math.prod(times) ** (1 / len(times))


@functools.cache
def _logits(shape: tuple[int, int], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return random bf16 student and teacher logits of this shape, and an uninitialised buffer for a gradient."""
    generator = torch.Generator(device).manual_seed(0)
    student, teacher = (torch.randn(shape, generator=generator, dtype=torch.bfloat16, device=device) for _ in range(2))
    return student, teacher, torch.empty_like(student)


def launcher(
    kernel: str, shape: tuple[int, int], device: torch.device, use: Use = TIMED
) -> tuple[Callable[[Tile], None], Tensor]:
    """Return ``(launch, output)`` for timing the named Triton kernel on random logits of this shape.

    ``launch(tile)`` runs the kernel with that launch configuration, and writes to the ``[tokens, n]`` ``output``.
    """
    from impls.kernels import triton_backend, triton_pairs

    student, teacher, gradient = _logits(shape, device)
    student, teacher, gradient = student.to(use.logits), teacher.to(use.teacher), gradient.to(use.gradient)
    tokens, width = shape
    target, one = torch.arange(tokens, device=device), torch.ones((), device=device)
    given = next((options for end, options in OPTIONS.items() if (use.packed or kernel).endswith(end)), {})
    options = checked(
        student, width, replace(Keywords(backend="triton", softcap=use.softcap, with_predictions=use.predicts), **given)
    )
    is_pair = kernel.startswith("pair")
    soft_labels = None if use.soft_labels is None else teacher.to(use.soft_labels).softmax(-1)
    rows = Rows(student, teacher if is_pair else soft_labels, None, target[:, None] if use.leaves_out else None)
    if use.packed is not None or kernel.endswith("packed"):
        student = products.buffer(student, tokens, width, torch.float32).copy_(student)
        gradient = products.buffer(student, tokens, width, use.gradient)
        packed = Packed(products.buffer(student, tokens, width, CODES), student.new_empty(tokens, 2))
        kernels.write_statistics(student, None, target, width, options, kernels.empty_message(target), packed)
        rows = Rows(student if "statistics" in kernel else packed.codes, None, None, packed=packed)

    if "statistics" in kernel:
        message = pairs.empty_message(target) if is_pair else kernels.empty_message(target)
        out = message[HEADER:].view(tokens, -1)
        if is_pair:
            return lambda tile: triton_pairs.statistics(rows, target, options, out, tile), out
        used = out[:, : TOP if options.with_entropy else MOMENT]
        return lambda tile: triton_backend.statistics(rows, target, None, options, out.view(-1), tile), used

    if is_pair:
        results = pairs.finish_pair(pairs.summarize_pair(student, teacher, target, options), target, options)
    else:
        results = kernels.finish(kernels.summarize(student, None, target, options), target, options)
    if "mixture" in kernel:
        out = results.new_empty(tokens, 2)
        return lambda tile: triton_pairs.mixture(rows, results, options, out, tile), out
    upstream = Upstream(one, one if options.with_entropy else None)
    write = triton_pairs.gradient if is_pair else triton_backend.gradient
    return lambda tile: write(rows, results, upstream, options, gradient, tile), gradient
