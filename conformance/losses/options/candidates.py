"""The softmax over the classes that sampling kept: every logit outside ``candidates`` becomes -inf."""

import math

import numpy as np
import torch
from torch import Tensor

from conformance.losses.cases.case import Case
from conformance.losses.cases.patterns import Array, RowSource
from conformance.losses.cases.tensors import Axis, Spec
from conformance.losses.options.base import Option
from conformance.losses.tolerances.softmax import Logits

PADDING = -1
KINDS = ("top_p", "top_k", "random", "one_shard", "edges", "least_likely")


class Candidates(Option):
    name = "candidates"
    spec = Spec(name, (Axis.TOKENS, Axis.WHOLE), keyword=True, last_axis="candidate slot")
    values = (True,)

    def apply(self, z: Tensor, value: Tensor) -> Tensor:
        return z.masked_fill(_left_out(z, value), -math.inf)

    def carry(self, case: Case, logits: Logits, value: Tensor, roundoff: float) -> Logits:
        left_out = _left_out(logits.z, value)
        error = logits.error.expand(left_out.shape).masked_fill(left_out, 0) if logits.error.ndim else logits.error
        return Logits(logits.z.masked_fill(left_out, -math.inf), error, logits.slope, logits.slope_error)


def _left_out(z: Tensor, candidates: Tensor) -> Tensor:
    """Return a ``[tokens, columns]`` mask of the logits that are not candidates. A token with none loses no logit."""
    ids, columns = candidates.reshape(-1, candidates.shape[-1]).to(z.device), z.shape[1]
    left_out = torch.ones(len(ids), columns + 1, dtype=torch.bool, device=z.device)
    left_out.scatter_(1, ids.masked_fill(ids == PADDING, columns), False)
    return left_out[:, :columns] & (ids != PADDING).any(1, keepdim=True)


def draw(case: Case, source: RowSource, rows: Array, targets: Array, has_set: Array) -> Array:
    """Draw ``[tokens, k]`` distinct class ids for the logits ``rows``, in no order, with any padding (-1) last.

    They include the token's target, if that is a valid class. A token gets only padding where ``has_set`` is false.
    """
    kind, k = case.problem.values.candidates, case.problem.values.candidate_count
    count, classes = rows.shape
    chance = source.rng.random(rows.shape)
    if kind in ("top_p", "top_k", "least_likely"):
        chance = rows if kind != "least_likely" else -rows
    elif kind == "edges":
        chance += np.isin(np.arange(classes), source.edges)
    sizes = np.full(count, min(k, classes))
    if kind == "one_shard":
        is_beside = source.owner == source.owner[targets.clip(0, classes - 1), None]
        chance, sizes = chance + is_beside, np.minimum(sizes, is_beside.sum(1))
    elif kind in ("top_p", "random"):  # every length from 1 to k in turn, so that the first token's is no guide
        sizes = (np.arange(count) + sizes // 2) % sizes + 1
    chance = np.where(np.arange(classes) == targets[:, None], math.inf, chance.clip(max=np.finfo(np.float64).max))
    ids = np.argsort(-chance, axis=1, kind="stable")[:, :k]
    is_used = np.arange(ids.shape[1]) < (sizes * has_set)[:, None]
    order = np.argsort(source.rng.random(ids.shape) + ~is_used, axis=1)
    ids = np.take_along_axis(np.where(is_used, ids, PADDING), order, axis=1)
    return np.pad(ids, ((0, 0), (0, k - ids.shape[1])), constant_values=PADDING)
