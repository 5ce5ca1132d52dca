"""Apple's Cut Cross-Entropy: with its defaults, which drop small gradients on purpose, and in its exact mode.

Sharding and a bias need a release with ``VocabParallelOptions``, which 25.1.1 on PyPI lacks.
"""

import importlib.util
from pathlib import Path
from typing import Any

from torch import Tensor

from conformance.core.declaration import Shard
from conformance.losses.declaration import REDUCTIONS
from conformance.losses.decorator import adapter

_SPEC = importlib.util.find_spec("cut_cross_entropy")
_CAN_SHARD = _SPEC is not None and any(Path(str(_SPEC.origin)).parent.glob("vocab_parallel*"))
_DECLARATION: dict[str, Any] = {
    "supports": {"ignore_index", "softcap"} | ({"bias", "uneven"} if _CAN_SHARD else set()),
    "world_sizes": None if _CAN_SHARD else {1},
    "reductions": REDUCTIONS,
    "conventions": {"empty_shards": "refused"},
    "dtypes": {"bf16", "fp16"},
    "cpu_env": {"TRITON_INTERPRET": "1", "TORCHDYNAMO_DISABLE": "1"},
    "imports": "cut_cross_entropy",
    "note": "bridge on a CPU: its compiled helpers run eagerly",
}


def _loss(hidden: Tensor, weight: Tensor, target: Tensor, shard: Shard, **options: Any) -> Tensor:
    import cut_cross_entropy as library

    if _CAN_SHARD:
        options["vocab_parallel_options"] = library.VocabParallelOptions(shard.start, shard.stop, shard.group)
    return library.linear_cross_entropy(hidden, weight, target, **{"reduction": "none"} | options)


@adapter("linear", **_DECLARATION)
def cut_cross_entropy(hidden: Tensor, weight: Tensor, target: Tensor, shard: Shard, **options: Any) -> Tensor:
    return _loss(hidden, weight, target, shard, **options)


@adapter("linear", **_DECLARATION)
def cut_cross_entropy_exact(hidden: Tensor, weight: Tensor, target: Tensor, shard: Shard, **options: Any) -> Tensor:
    exact = {"impl": "cce_exact"} if _CAN_SHARD else {"filter_eps": None}
    return _loss(hidden, weight, target, shard, **options, **exact)
