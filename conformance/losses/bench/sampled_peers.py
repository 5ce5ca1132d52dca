"""Log-probs over each token's few sampled classes ("candidates") in plain PyTorch, for the benchmark to compare with.

One way masks all logits, as most trainers do. The other gathers the candidates' logits, or their rows of the weight.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.losses.bench.peers import eager_and_compiled
from conformance.losses.declaration import Adapter
from conformance.losses.decorator import adapter


def _wide(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _masked(logits: Tensor, target: Tensor, candidates: Tensor) -> Tensor:
    ids = torch.where(candidates < 0, target.unsqueeze(-1), candidates)
    left_out = torch.ones_like(logits, dtype=torch.bool).scatter_(-1, ids, False)
    return _wide(logits).masked_fill(left_out, -math.inf).log_softmax(-1).gather(-1, target.unsqueeze(-1)).squeeze(-1)


def _among(logits: Tensor, target: Tensor, candidates: Tensor) -> Tensor:
    """Return the targets' log-probs from the candidates' own ``logits[..., k]``."""
    logs = _wide(logits).masked_fill(candidates < 0, -math.inf).log_softmax(-1)
    return logs.where(candidates == target.unsqueeze(-1), 0).sum(-1)


def _gathered(logits: Tensor, target: Tensor, candidates: Tensor) -> Tensor:
    return _among(logits.gather(-1, candidates.clamp(min=0)), target, candidates)


def _masked_head(hidden: Tensor, weight: Tensor, target: Tensor, candidates: Tensor) -> Tensor:
    return _masked(F.linear(hidden, weight), target, candidates)


def _gathered_head(hidden: Tensor, weight: Tensor, target: Tensor, candidates: Tensor) -> Tensor:
    rows = F.embedding(candidates.clamp(min=0), weight)
    return _among((rows @ hidden.unsqueeze(-1)).squeeze(-1), target, candidates)


def _declare(layout: str, name: str, function: Callable[..., Tensor]) -> Adapter:
    def loss(*arguments: Any, candidates: Tensor) -> Tensor:
        return function(*arguments[:-1], candidates)  # the last is the shard

    return adapter(layout, supports={"candidates"}, returns=("log_probs",), world_sizes={1}, name=name)(loss)


_OF_LOGITS, _OF_A_HEAD = functools.partial(_declare, "vocab"), functools.partial(_declare, "linear")
masked, masked_compiled = eager_and_compiled(_OF_LOGITS, "masked_fill", _masked)
masked_head, masked_head_compiled = eager_and_compiled(_OF_A_HEAD, "F.linear+masked_fill", _masked_head)
gathered, gathered_compiled = eager_and_compiled(_OF_LOGITS, "gather", _gathered)
gathered_head, gathered_head_compiled = eager_and_compiled(_OF_A_HEAD, "F.embedding+matmul", _gathered_head)
