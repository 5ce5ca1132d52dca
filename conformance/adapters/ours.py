"""The losses in ``impls``, on each of their back ends."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

import impls
from conformance.declaration import MESH_DIMS, REDUCTIONS, Adapter, Shard, adapter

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


def _sequence(logits: Tensor, target: Tensor, shard: Shard, **options: Any) -> Tensor:
    return impls.vocab_sequence_parallel_cross_entropy(
        logits, target, shard.group, seq_start=shard.start, seq_len=shard.total, **options
    )


def _mesh(logits: Any, target: Tensor, shard: Shard, **options: Any) -> Any:
    return impls.mesh_cross_entropy(logits, target, return_softmax=True, **options)


def _linear(hidden: Tensor, weight: Tensor, target: Tensor, shard: Shard, **options: Any) -> Tensor:
    return impls.linear_cross_entropy(
        hidden, weight, target, group=shard.group, vocab_start=shard.start, chunk_size=_chunk_size(target), **options
    )


def _ppo(
    hidden: Tensor, weight: Tensor, target: Tensor, shard: Shard, temperature: float | Tensor = 1.0, **options: Any
) -> Any:
    module = impls.FusedLinearForPPO(_chunk_size(target), shard.group, vocab_start=shard.start, **options)
    return module(hidden, weight, target, temperature)


def _chunk_size(target: Tensor) -> int:
    """Small enough that every case has several chunks and a short last one, and a long case over a hundred."""
    return max(16, target.numel() // 130)


vocab, vocab_torch, vocab_triton = _on_each_backend(_vocab, "vocab")
sequence, sequence_torch, sequence_triton = _on_each_backend(_sequence, "sequence")
mesh, mesh_torch, mesh_triton = _on_each_backend(
    _mesh, "mesh", supports=SUPPORTS | {"dim", "soft_labels"}, returns=("loss", "softmax"), mesh_dims=MESH_DIMS
)
linear, linear_torch, linear_triton = _on_each_backend(_linear, "linear", supports=SUPPORTS | {"bias"})
ppo, ppo_torch, ppo_triton = _on_each_backend(
    _ppo,
    "linear",
    supports={"temperature", "token_temperature", "uneven", "padded"},
    reductions={"none"},
    returns=("log_probs", "entropy"),
)
