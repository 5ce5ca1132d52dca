"""A case's whole tensors, made on the CPU from its seed: the ranks and the oracle see the same bits."""

import math
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformance.cases import logits_file, patterns
from conformance.cases.case import Case
from conformance.cases.patterns import Array, Canvas
from conformance.declaration import DTYPES

TORCH_DTYPES: dict[str, torch.dtype] = {short: getattr(torch, long) for short, long in DTYPES.items()}

# Past exp's range, yet small enough that logits a few units apart stay distinct.
OFFSETS = {"fp16": 1000.0, "bf16": 120.0, "fp32": 1e4, "fp64": 1e9}
CLASSIC_SEED = 1234


@dataclass(frozen=True)
class Inputs:
    """Unsharded, with the classes last."""

    tensors: dict[str, Tensor]  # what has a gradient: logits, or hidden and weight; and bias
    target: Tensor
    options: dict[str, Any]  # as passed, but for the bias
    upstream: dict[str, Tensor]  # by returned value


def make(case: Case, seed: int, group: int = 0, variant: int = 0, bad: bool = False) -> Inputs:
    """The inputs of one group. Another ``variant`` has other values; ``bad`` plants a bad class id."""
    classic = case.rows == "classic"
    rng = np.random.default_rng([0 if classic else seed, zlib.crc32(case.name.encode()), group, variant])
    dtype, count = TORCH_DTYPES[case.dtype], math.prod(case.tokens)
    canvas = patterns.canvas(rng, count, case.class_edges, case.real_classes, _scale(case))
    arrays: dict[str, Array]
    if case.file:
        rows, ids = logits_file.read(case)
        arrays = {"logits": _pad(case, rows)}
    else:
        if case.layout == "linear":
            arrays, rows = _factors(case, canvas)
        else:
            rows = _classic(canvas, CLASSIC_SEED + group) if classic else _rows(case, canvas)
            arrays = {"logits": _pad(case, rows)}
        ids = _target(case, canvas, rows)
    if case.options.get("bias"):
        arrays["bias"] = arrays.get("bias", 0) + rng.standard_normal(sum(case.class_sizes))
    if bad:
        ids[bad_token(case)] = _bad_id(case)

    for name in {"logits", "hidden"}.intersection(arrays):
        arrays[name] = arrays[name].reshape(*case.tokens, arrays[name].shape[-1])
    if case.targets == "soft":
        target = _round(ids.reshape(*case.tokens, -1), dtype)
    else:
        target = torch.from_numpy(ids.reshape(case.tokens)).to(torch.int32 if case.int32 else torch.int64)
    tensors = {name: _round(array, dtype) for name, array in arrays.items()}
    return Inputs(tensors, target, _options(case, rng), _upstream(case, rng, target))


def bad_token(case: Case) -> int:
    """The flat index of the token that gets the bad id."""
    return math.prod(case.tokens) * 2 // 3


def _bad_id(case: Case) -> int:
    classes = case.real_classes
    ids = {"end": classes, "negative": -1, "far": 3 * classes + 5, "wraps": 2**32 + 1, "minus_100": -100}
    return ids[str(case.bad_id)]


def _round(array: Array, dtype: torch.dtype) -> Tensor:
    """Round to ``dtype``; what is finite stays so."""
    limit = torch.finfo(dtype).max
    return torch.from_numpy(np.where(np.isinf(array), array, np.clip(array, -limit, limit))).to(dtype)


def _scale(case: Case) -> float:
    if math.isfinite(case.scale):
        return case.scale
    # Rows reach 6 times the scale. Leave their differences finite, and sums of those over a row or over
    # the tokens; fp16 has too little range for that, and is summed in fp32 by any sound loss.
    terms = 1 if case.dtype == "fp16" else max(case.real_classes, math.prod(case.tokens))
    scale = torch.finfo(TORCH_DTYPES[case.dtype]).max / (16 * terms)
    # The hidden gradient multiplies by the weight once more, and so does its bound.
    return min(scale / 8, 1e100) if case.layout == "linear" else scale


def _classic(canvas: Canvas, seed: int) -> Array:
    generator = torch.Generator().manual_seed(seed)
    normal = torch.randn(canvas.count, canvas.classes, generator=generator, dtype=torch.float32, device="cpu")
    return normal.double().numpy() * canvas.scale


def _rows(case: Case, canvas: Canvas) -> Array:
    return patterns.ROWS[case.rows](canvas) + case.offset * OFFSETS[case.dtype]


def _pad(case: Case, rows: Array) -> Array:
    """Add the columns past the real ones: winners where the loss must mask them, else far too low."""
    extra = sum(case.class_sizes) - rows.shape[1]
    if not extra:
        return rows
    top = rows.max(1, keepdims=True)
    fill = np.maximum(top, 0) + 3 if case.vocab_size else top - np.abs(top) / 16 - 200
    return np.concatenate([rows, np.repeat(fill, extra, axis=1)], axis=1)


def _factors(case: Case, canvas: Canvas) -> tuple[dict[str, Array], Array]:
    """Hidden states and a weight whose product has the case's rows, and that product."""
    rng, total = canvas.rng, sum(case.class_sizes)
    if case.rows in ("normal", "classic", "repeated") and math.isfinite(case.scale):
        hidden = rng.standard_normal((1 if case.rows == "repeated" else canvas.count, case.hidden))
        hidden = np.resize(hidden, (canvas.count, case.hidden))
        weight = rng.standard_normal((total, case.hidden)) * canvas.scale / math.sqrt(case.hidden)
        if case.offset:
            hidden[:, -1], weight[:, -1] = 1, case.offset * OFFSETS[case.dtype]
        return {"hidden": hidden, "weight": weight}, hidden @ weight[: canvas.classes].T
    # Any other pattern is put in the weight, and each token's hidden state picks its row.
    rows = _rows(case, canvas)
    masked = np.isinf(rows[0])
    rows = np.where(np.isinf(rows), case.offset * OFFSETS[case.dtype], rows)
    arrays = {"hidden": np.eye(canvas.count), "weight": np.ascontiguousarray(_pad(case, rows).T)}
    if masked.any():
        arrays["bias"] = np.where(np.pad(masked, (0, total - len(masked))), -math.inf, 0)
    return arrays, np.where(masked, -math.inf, rows)


def _target(case: Case, canvas: Canvas, rows: Array) -> Array:
    if case.targets == "soft":
        return patterns.soft_labels(canvas)
    ids = patterns.targets(canvas, case.targets, rows, np.finfo(np.float64).min)
    if case.ignored:
        ids[patterns.IGNORED[case.ignored](canvas.rng, canvas.count)] = case.options["ignore_index"]
    return ids


def _options(case: Case, rng: np.random.Generator) -> dict[str, Any]:
    dtype = TORCH_DTYPES[case.dtype]
    options: dict[str, Any] = {name: value for name, value in case.options.items() if name != "bias"}
    if options.get("class_weight"):
        weight = rng.uniform(0.2, 3, case.real_classes)
        weight[3::17] = 0
        options["class_weight"] = _round(weight, dtype)
    if options.get("temperature") is True:
        options["temperature"] = _round(rng.uniform(0.5, 2, case.tokens), dtype)
    if case.vocab_size:
        options["vocab_size"] = case.vocab_size
    if case.reduction != "none":
        options["reduction"] = case.reduction
    return options


def _upstream(case: Case, rng: np.random.Generator, target: Tensor) -> dict[str, Tensor]:
    """Rounded to the case's dtype, so that it has the same value whichever dtype the result has."""
    upstream = {}
    for name in case.returns:
        if name == "softmax" or case.only_output not in (None, name):
            continue
        shape = () if name == "loss" and case.reduction != "none" else case.tokens
        values = np.asarray(rng.uniform(0.5, 2, shape) * rng.choice([-1, 1], shape))
        if case.upstream in ("unit", "tiny"):
            values = np.full(shape, 2.0**-12 if case.upstream == "tiny" else 1.0)
        elif case.upstream_memory == "broadcast":
            values = np.full(shape, 0.75)
        elif case.upstream_memory == "row_broadcast":
            values[:] = values[..., :1]
        elif values.size > 1:
            values.reshape(-1)[5::9] = 0
        values = values * (1024 if case.upstream == "large" else 1)
        if name != "loss" and case.ignored:  # only the loss is defined at ignored tokens
            values = values * (target.numpy() != case.options["ignore_index"])
        upstream[name] = _round(np.asarray(values), TORCH_DTYPES[case.dtype])
    return upstream
