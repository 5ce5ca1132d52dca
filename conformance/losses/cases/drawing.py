"""The random inputs that every kind of loss draws from a test case's seed: logits, and upstream gradients."""

import itertools
import math
import zlib
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from conformance.losses.cases import patterns
from conformance.losses.cases.case import Case
from conformance.losses.cases.patterns import Array, RowSource
from conformance.losses.cases.tensors import Spec, rounded

# Offsets that overflow or underflow exp, yet are small enough that logits a few units apart stay distinct.
OFFSETS = {"fp16": 1000.0, "bf16": 120.0, "fp32": 1e4, "fp64": 1e9}


def row_source(case: Case, seed: int, group: int, variant: int, scale: float) -> RowSource:
    """Create the seeded source of a case's logits. Each ``group`` of ranks and ``variant`` number gets other values."""
    problem, partition = case.problem, case.partition
    rng = np.random.default_rng(
        [0 if problem.rows == "classic" else seed, zlib.crc32(problem.name.encode()), group, variant]
    )
    ranges = [(start, min(stop, partition.classes)) for start, stop in itertools.pairwise(partition.class_edges)]
    shards = [(start, stop) for start, stop in ranges if stop > start]
    return RowSource(rng, count=partition.count, classes=partition.classes, shards=shards, scale=scale, group=group)


def offset(case: Case) -> float:
    """Return the constant added to every logit: 0, or plus or minus the dtype's entry in ``OFFSETS``."""
    return case.problem.offset * OFFSETS[case.problem.dtype]


def rows(case: Case, on: RowSource) -> Array:
    """Draw ``[tokens, classes]`` logits in the problem's pattern, with its offset and without padding."""
    return patterns.ROWS[case.problem.rows](on) + offset(case)


def padded(case: Case, real: Array) -> Array:
    """Append the padding columns to ``[tokens, classes]`` logits, giving ``[tokens, columns]``.

    If the loss is given ``vocab_size``, the padding exceeds each row's maximum, so that a failure to mask it shows.
    Otherwise the padding is too low to affect the softmax.
    """
    extra = case.partition.columns - real.shape[1]
    if not extra:
        return real
    top = real.max(1, keepdims=True)
    fill = np.maximum(top, 0) + 3 if case.partition.vocab_size else top - np.abs(top) / 16 - 200
    return np.concatenate([real, np.repeat(fill, extra, axis=1)], axis=1)


def as_tensor(case: Case, spec: Spec, array: Array) -> Tensor:
    """Convert a drawn array to the input ``spec``: restore the token axes, and round floats to the input's dtype."""
    shaped = array.reshape((*case.tokens, *array.shape[1:])) if spec.has_tokens else array
    if array.dtype.kind == "i":
        return torch.from_numpy(np.ascontiguousarray(shaped))
    return rounded(shaped, case.problem.dtypes.get(spec.name, case.problem.dtype))


def upstream(case: Case, rng: np.random.Generator, results: Iterable[Spec], kept: Tensor) -> dict[str, Tensor]:
    """Draw the upstream gradient of each differentiable result, by name. ``kept`` is False at ignored tokens.

    The values are rounded to the case's dtype, so that they are the same whichever dtype the result has.
    """
    problem, drawn = case.problem, {}
    for spec in results:
        if not spec.differentiable or problem.only_output not in (None, spec.name):
            continue
        shape = case.tokens if spec.has_tokens else ()
        values = np.asarray(rng.uniform(0.5, 2, shape) * rng.choice([-1, 1], shape))
        if problem.upstream_memory == "broadcast":
            values = np.full(shape, 0.75)
        elif problem.upstream_memory == "row_broadcast":
            values[:] = values[..., :1]
        elif math.prod(shape) > 1:
            values.reshape(-1)[5::9] = 0
        values = patterns.UPSTREAM[problem.upstream](rng, values)
        if spec.name != "loss":  # only the loss is defined at ignored tokens
            values = values * kept.numpy()
        drawn[spec.name] = rounded(np.asarray(values), problem.dtype)
    return drawn
