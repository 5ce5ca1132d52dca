"""PyTorch's own losses, for the benchmark to compare with. It loads every adapter in this module.

They cannot take a sharded vocabulary. Those that run on several ranks split the tokens instead, which gives each rank
as many logits as a vocab-parallel rank has, and one all-reduce combines the results.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from conformance.core.declaration import Shard
from conformance.losses.declaration import Adapter
from conformance.losses.decorator import adapter


def _mean_over_ranks(mean: Tensor, count: Tensor | int, shard: Shard) -> Tensor:
    """Combine each rank's mean over ``count`` tokens into the global mean, with this rank's gradient."""
    if shard.world_size == 1:
        return mean
    part = mean.float() * count
    totals = torch.stack([part.detach(), torch.ones_like(part) * count])
    dist.all_reduce(totals, group=shard.group)
    return ((totals[0] + (part - part.detach())) / totals[1]).to(mean.dtype)


def _cross_entropy(logits: Tensor, target: Tensor, softcap: float | None) -> Tensor:
    return F.cross_entropy(logits if softcap is None else softcap * torch.tanh(logits / softcap), target)


def _over_tokens(name: str, function: Callable[..., Tensor]) -> Adapter:
    def loss(
        logits: Tensor,
        target: Tensor,
        shard: Shard,
        reduction: str,
        ignore_index: int | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        mean = function(logits.flatten(0, 1), target.flatten(), softcap)
        return _mean_over_ranks(mean, len(target) if ignore_index is None else (target != ignore_index).sum(), shard)

    return adapter("sequence", supports={"uneven", "ignore_index", "softcap"}, reductions={"mean"}, name=name)(loss)


def _kl_div(student: Tensor, teacher: Tensor) -> Tensor:
    work = torch.promote_types(student.dtype, torch.float32)
    return F.kl_div(
        student.log_softmax(-1, work), teacher.log_softmax(-1, work), reduction="batchmean", log_target=True
    )


def _distilling(name: str, function: Callable[..., Tensor]) -> Adapter:
    def loss(student: Tensor, teacher: Tensor, shard: Shard, reduction: str) -> Tensor:
        return _mean_over_ranks(function(student.flatten(0, 1), teacher.flatten(0, 1)), len(student), shard)

    return adapter("sequence", operation="distillation", supports={"uneven"}, reductions={"mean"}, name=name)(loss)


def _log_probs_and_entropy(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    logs = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    return logs.gather(-1, target.unsqueeze(-1)).squeeze(-1), -(logs.exp() * logs).sum(-1)


def _with_entropy(name: str, function: Callable[..., tuple[Tensor, Tensor]]) -> Adapter:
    def loss(logits: Tensor, target: Tensor, shard: Shard) -> tuple[Tensor, Tensor]:
        return function(logits, target)

    return adapter(returns=("log_probs", "entropy"), world_sizes={1}, name=name)(loss)


def _head_and_cross_entropy(hidden: Tensor, weight: Tensor, target: Tensor, softcap: float | None) -> Tensor:
    return _cross_entropy(F.linear(hidden, weight), target, softcap)


def _unfused(name: str, function: Callable[..., Tensor]) -> Adapter:
    def loss(
        hidden: Tensor,
        weight: Tensor,
        target: Tensor,
        shard: Shard,
        reduction: str,
        ignore_index: int = -100,
        softcap: float | None = None,
    ) -> Tensor:
        return function(hidden.flatten(0, 1), weight, target.flatten(), softcap)

    supports = {"ignore_index", "softcap"}
    return adapter("linear", supports=supports, reductions={"mean"}, world_sizes={1}, name=name)(loss)


def _heads_and_kl_div(hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor) -> Tensor:
    return _kl_div(F.linear(hidden, weight), F.linear(teacher_hidden, teacher_weight))


def _unfused_distilling(name: str, function: Callable[..., Tensor]) -> Adapter:
    def loss(
        hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, shard: Shard, reduction: str
    ) -> Tensor:
        return function(hidden.flatten(0, 1), weight, teacher_hidden.flatten(0, 1), teacher_weight)

    return adapter("linear", operation="distillation", reductions={"mean"}, world_sizes={1}, name=name)(loss)


def eager_and_compiled(
    declare: Callable[[str, Callable[..., Any]], Adapter], name: str, function: Callable[..., Any]
) -> tuple[Adapter, Adapter]:
    """Return two adapters made by ``declare``: one that calls ``function`` eagerly, and one compiled."""

    @functools.cache
    def compiled() -> Callable[..., Any]:  # on first use, since only the ranks need the compiler
        return torch.compile(function, dynamic=False, fullgraph=True)

    return declare(name, function), declare(f"{name}-compiled", lambda *arguments: compiled()(*arguments))


def _linear(name: str, chunked: bool) -> Adapter:
    def loss(
        hidden: Tensor, weight: Tensor, target: Tensor, shard: Shard, reduction: str, ignore_index: int = -100
    ) -> Tensor:
        options = torch.nn.LinearCrossEntropyOptions() if chunked else None
        return F.linear_cross_entropy(hidden.flatten(0, 1), weight, target.flatten(), options=options)

    return adapter("linear", supports={"ignore_index"}, reductions={"mean"}, world_sizes={1}, name=name)(loss)


eager, compiled = eager_and_compiled(_over_tokens, "F.cross_entropy", _cross_entropy)
kl_div, kl_div_compiled = eager_and_compiled(_distilling, "F.kl_div", _kl_div)
log_softmax, log_softmax_compiled = eager_and_compiled(_with_entropy, "F.log_softmax", _log_probs_and_entropy)
unfused, unfused_compiled = eager_and_compiled(_unfused, "F.linear+F.cross_entropy", _head_and_cross_entropy)
unfused_kl, unfused_kl_compiled = eager_and_compiled(_unfused_distilling, "F.linear+F.kl_div", _heads_and_kl_div)
if hasattr(F, "linear_cross_entropy"):
    linear = _linear("F.linear_cross_entropy", chunked=False)
    linear_chunked = _linear("F.linear_cross_entropy-chunked", chunked=True)
