"""The losses in ``impls``, on each of their back ends."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import impls
from conformance.declaration import MESH_DIMS, REDUCTIONS, Adapter, Shard
from conformance.declaring import adapter
from impls.kernels import backends, native_backend

SUPPORTS = {
    *("ignore_index", "label_smoothing", "class_weight", "temperature", "softcap", "z_loss"),
    *("token_temperature", "uneven", "padded"),
}


def _note(backend: str) -> str | None:
    if backend not in ("auto", "native"):
        return None
    on_cpus = "torch ops, as the native kernels were not built"
    if backends.HAS_NATIVE:
        on_cpus = f"native ({native_backend.INSTRUCTION_SETS[native_backend.instruction_set()]}; torch ops for fp64)"
    on_gpus = f", and on GPUs {backends.choose(backend, torch.device('cuda'))}" if backend == "auto" else ""
    return f"the back end on CPUs is {on_cpus}{on_gpus}"


def _on_each_backend(name: str) -> list[Adapter]:
    function, declaration = LOSSES[name]
    return [
        adapter(
            cpu_env={"TRITON_INTERPRET": "1"} if backend == "triton" else None,
            devices={"cpu"} if backend == "native" else None,
            note=_note(backend),
            name=f"impls_{name}_{backend}",
            **declaration,
        )(functools.partial(function, backend=backend))
        for backend in ("auto", "torch", "triton", "native")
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


def _chunk_size(target: Tensor) -> int | None:
    """The device's default, but small enough that a small case has several chunks and a short last one."""
    return 16 if target.numel() < 100 else None


_EVERYTHING = {"supports": SUPPORTS, "reductions": REDUCTIONS}
# By name: the function, which takes a back end, and the keywords of its declaration.
LOSSES: dict[str, tuple[Callable[..., Any], dict[str, Any]]] = {
    "vocab": (_vocab, _EVERYTHING | {"layout": "vocab"}),
    "sequence": (_sequence, _EVERYTHING | {"layout": "sequence"}),
    "mesh": (
        _mesh,
        _EVERYTHING
        | {"layout": "mesh", "supports": SUPPORTS | {"dim", "soft_labels", "partial"}}
        | {"returns": ("loss", "softmax"), "mesh_dims": MESH_DIMS},
    ),
    "linear": (_linear, _EVERYTHING | {"layout": "linear", "supports": SUPPORTS | {"bias"}}),
    "ppo": (
        _ppo,
        {
            "layout": "linear",
            "supports": {"temperature", "token_temperature", "uneven", "padded"},
            "returns": ("log_probs", "entropy"),
        },
    ),
}

vocab, vocab_torch, vocab_triton, vocab_native = _on_each_backend("vocab")
sequence, sequence_torch, sequence_triton, sequence_native = _on_each_backend("sequence")
mesh, mesh_torch, mesh_triton, mesh_native = _on_each_backend("mesh")
linear, linear_torch, linear_triton, linear_native = _on_each_backend("linear")
ppo, ppo_torch, ppo_triton, ppo_native = _on_each_backend("ppo")
