"""The losses in ``impls``, on each of their back ends."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

import impls
from conformance.declaration import REDUCTIONS, Adapter, Shard, adapter

SUPPORTS = {
    *("ignore_index", "label_smoothing", "class_weight", "temperature", "softcap", "z_loss"),
    *("token_temperature", "uneven", "padded"),
}


def _on_each_backend(function: Callable[..., Any], layout: str, **declaration: Any) -> list[Adapter]:
    declaration = {"supports": SUPPORTS, "reductions": REDUCTIONS} | declaration
    return [
        adapter(
            layout,
            cpu_env={"TRITON_INTERPRET": "1"} if backend == "triton" else None,
            name=f"impls{function.__name__}_{backend}",
            **declaration,
        )(functools.partial(function, backend=backend))
        for backend in ("auto", "torch", "triton")
    ]


def _vocab(logits: Tensor, target: Tensor, shard: Shard, **options: Any) -> Tensor:
    return impls.vocab_parallel_cross_entropy(logits, target, group=shard.group, vocab_start=shard.start, **options)


vocab, vocab_torch, vocab_triton = _on_each_backend(_vocab, "vocab")
