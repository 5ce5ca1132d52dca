"""Apple's Cut Cross-Entropy, with its default kernels. Written from its source; not yet run.

Sharding needs a release with ``VocabParallelOptions``, which 25.1.1 on PyPI lacks.
"""

from typing import Any

from torch import Tensor

from conformance.declaration import REDUCTIONS, Shard, adapter


@adapter(
    "linear",
    supports={"ignore_index", "softcap", "bias", "uneven"},
    reductions=REDUCTIONS,
    conventions={"empty_shards": "refused"},
    dtypes={"bf16", "fp16"},
    devices={"cuda"},
    imports="cut_cross_entropy.vocab_parallel",
)
def cut_cross_entropy(
    hidden: Tensor, weight: Tensor, target: Tensor, shard: Shard, reduction: str = "none", **options: Any
) -> Tensor:
    from cut_cross_entropy import VocabParallelOptions, linear_cross_entropy

    sharding = VocabParallelOptions(shard.start, shard.stop, shard.group)
    return linear_cross_entropy(hidden, weight, target, reduction=reduction, vocab_parallel_options=sharding, **options)
