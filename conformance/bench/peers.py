"""PyTorch's own losses as adapters.

They cannot take sharded classes. On several ranks each gives them a share of the tokens, which
is as many logits as a vocab-parallel rank has, and one all-reduce adds the results.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from conformance.declaration import Adapter, Shard
from conformance.declaring import adapter


def _mean_over_ranks(mean: Tensor, count: Tensor | int, shard: Shard) -> Tensor:
    if shard.world_size == 1:
        return mean
    part = mean.float() * count
    totals = torch.stack([part.detach(), torch.ones_like(part) * count])
    dist.all_reduce(totals, group=shard.group)
    return ((totals[0] + (part - part.detach())) / totals[1]).to(mean.dtype)


def _over_tokens(name: str, function: Callable[[], Callable[..., Tensor]]) -> Adapter:
    def loss(logits: Tensor, target: Tensor, shard: Shard, reduction: str, ignore_index: int | None = None) -> Tensor:
        mean = function()(logits.flatten(0, 1), target.flatten())
        return _mean_over_ranks(mean, len(target) if ignore_index is None else (target != ignore_index).sum(), shard)

    return adapter("sequence", supports={"uneven", "ignore_index"}, reductions={"mean"}, name=name)(loss)


def _kl_div(student: Tensor, teacher: Tensor) -> Tensor:
    work = torch.promote_types(student.dtype, torch.float32)
    return F.kl_div(
        student.log_softmax(-1, work), teacher.log_softmax(-1, work), reduction="batchmean", log_target=True
    )


def _distilling(name: str, function: Callable[[], Callable[..., Tensor]]) -> Adapter:
    def loss(student: Tensor, teacher: Tensor, shard: Shard, reduction: str) -> Tensor:
        return _mean_over_ranks(function()(student.flatten(0, 1), teacher.flatten(0, 1)), len(student), shard)

    declared = adapter(operation="distillation", supports={"uneven"}, reductions={"mean"}, name=name)(loss)
    return replace(declared, layout="sequence")  # which a user cannot declare, since only this size has cases


@adapter(returns=("log_probs", "entropy"), world_sizes={1}, name="F.log_softmax")
def log_softmax(logits: Tensor, target: Tensor, shard: Shard) -> tuple[Tensor, Tensor]:
    logs = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    return logs.gather(-1, target.unsqueeze(-1)).squeeze(-1), -(logs.exp() * logs).sum(-1)


@functools.cache
def _compiled(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit  # one for each shape
    return torch.compile(lambda first, second: function(first, second), dynamic=False)


def _linear(name: str, chunked: bool) -> Adapter:
    def loss(
        hidden: Tensor, weight: Tensor, target: Tensor, shard: Shard, reduction: str, ignore_index: int = -100
    ) -> Tensor:
        options = torch.nn.LinearCrossEntropyOptions() if chunked else None
        return F.linear_cross_entropy(hidden.flatten(0, 1), weight, target.flatten(), options=options)

    return adapter("linear", supports={"ignore_index"}, reductions={"mean"}, world_sizes={1}, name=name)(loss)


eager = _over_tokens("F.cross_entropy", lambda: F.cross_entropy)
compiled = _over_tokens("F.cross_entropy-compiled", lambda: _compiled(F.cross_entropy))
kl_div = _distilling("F.kl_div", lambda: _kl_div)
kl_div_compiled = _distilling("F.kl_div-compiled", lambda: _compiled(_kl_div))
linear = _linear("F.linear_cross_entropy", chunked=False)
linear_chunked = _linear("F.linear_cross_entropy-chunked", chunked=True)

NAMES = [
    "eager",
    "compiled",
    "kl_div",
    "kl_div_compiled",
    "log_softmax",
    *(["linear", "linear_chunked"] if hasattr(F, "linear_cross_entropy") else []),
]
