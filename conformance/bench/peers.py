"""PyTorch's own losses as adapters.

``F.cross_entropy`` cannot take sharded classes. On several ranks each gives it a share of the tokens, which
is as many logits as a vocab-parallel rank has, and one all-reduce adds the results.
"""

import functools
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from conformance.declaration import Adapter, Shard
from conformance.declaring import adapter


def _over_tokens(name: str, function: Callable[[], Callable[..., Tensor]]) -> Adapter:
    def loss(logits: Tensor, target: Tensor, shard: Shard, reduction: str) -> Tensor:
        mean = function()(logits.flatten(0, 1), target.flatten())
        if shard.world_size == 1:
            return mean
        part = mean.float() * ((shard.stop - shard.start) / shard.total)
        total = part.detach().clone()
        dist.all_reduce(total, group=shard.group)
        return (total + (part - part.detach())).to(mean.dtype)

    return adapter("sequence", supports={"uneven"}, reductions={"mean"}, name=name)(loss)


@functools.cache
def _compiled() -> Callable[..., Tensor]:
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit  # one for each shape
    return torch.compile(lambda logits, target: F.cross_entropy(logits, target), dynamic=False)


def _linear(name: str, chunked: bool) -> Adapter:
    def loss(hidden: Tensor, weight: Tensor, target: Tensor, shard: Shard, reduction: str) -> Tensor:
        options = torch.nn.LinearCrossEntropyOptions() if chunked else None
        return F.linear_cross_entropy(hidden.flatten(0, 1), weight, target.flatten(), options=options)

    return adapter("linear", reductions={"mean"}, world_sizes={1}, name=name)(loss)


eager = _over_tokens("F.cross_entropy", lambda: F.cross_entropy)
compiled = _over_tokens("F.cross_entropy-compiled", _compiled)
linear = _linear("F.linear_cross_entropy", chunked=False)
linear_chunked = _linear("F.linear_cross_entropy-chunked", chunked=True)

NAMES = ["eager", "compiled", *(["linear", "linear_chunked"] if hasattr(F, "linear_cross_entropy") else [])]
