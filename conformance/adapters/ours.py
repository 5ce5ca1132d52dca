"""Adapters for the losses in ``impls``, on each of their back ends: automatic, torch ops, native C and Triton."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import impls
from conformance.core.declaration import Shard
from conformance.losses.declaration import MESH_DIMS, REDUCTIONS
from conformance.losses.decorator import adapter
from impls._core import linear_schedule
from impls.kernels import backends, native_backend, tiles

tiles.table(torch.device("cpu"))  # a damaged IMPLS_TILES is a bad set-up, and must not read as a faulty loss

SUPPORTS = {
    *("ignore_index", "label_smoothing", "class_weight", "temperature", "softcap", "z_loss"),
    *("token_temperature", "token_weight", "return_predictions", "uneven", "padded"),
}
_OF_ENTROPY = {"ignore_index", "temperature", "token_temperature", "softcap", "candidates", "uneven", "padded"}
_OF_LOG_PROBS = _OF_ENTROPY | {"return_predictions"}
_WITH_ENTROPY: dict[str, Any] = {"returns": ("log_probs", "entropy")}
_EVERYTHING: dict[str, Any] = {"supports": SUPPORTS, "reductions": REDUCTIONS}

Loss = tuple[Callable[..., Any], dict[str, Any]]  # a function that takes a back end, and its declaration's keywords


def _note(backend: str) -> str | None:
    if backend not in ("auto", "native"):
        return None
    on_cpus = "torch ops, as the native kernels were not built"
    if backends.HAS_NATIVE:
        on_cpus = f"native ({native_backend.INSTRUCTION_SETS[native_backend.instruction_set()]}; torch ops for fp64)"
    on_gpus = f", and on GPUs {backends.choose(backend, torch.device('cuda'))}" if backend == "auto" else ""
    return f"the back end on CPUs is {on_cpus}{on_gpus}"


def _vocab(logits: Tensor, target: Tensor, shard: Shard, **options: Any) -> Tensor:
    return impls.vocab_parallel_cross_entropy(logits, target, **_placed(shard), **options)


def _sequence(logits: Tensor, target: Tensor, shard: Shard, **options: Any) -> Tensor:
    return impls.vocab_sequence_parallel_cross_entropy(
        logits, target, shard.group, seq_start=shard.start, seq_len=shard.total, **options
    )


def _mesh(logits: Any, target: Tensor, shard: Shard, **options: Any) -> Any:
    return impls.mesh_cross_entropy(logits, target, return_softmax=True, **options)


def _linear(hidden: Tensor, weight: Tensor, target: Tensor, shard: Shard, **options: Any) -> Tensor:
    return impls.linear_cross_entropy(hidden, weight, target, **_placed(shard), **options)


def _in_chunks(loss: Callable[..., Any], hidden: Tensor, *arguments: Any, **options: Any) -> Any:
    """Call a fused loss with a ``chunk_size``: 16 below 100 tokens, so that there are several, and else the usual."""
    tokens = hidden.shape[:-1].numel()
    chunk_size = 16 if tokens < 100 else linear_schedule.default_chunk_size(tokens, hidden.is_cpu)
    return loss(hidden, *arguments, chunk_size=chunk_size, **options)


def _ppo(
    hidden: Tensor, weight: Tensor, target: Tensor, shard: Shard, temperature: float | Tensor = 1.0, **options: Any
) -> Any:
    module = impls.FusedLinearForPPO(group=shard.group, vocab_start=shard.start, **options)
    return module(hidden, weight, target, temperature)


def _log_probs(logits: Tensor, target: Tensor, shard: Shard, **options: Any) -> Any:
    return impls.vocab_parallel_log_probs(logits, target, return_entropy=True, **_placed(shard), **options)


def _next_token(logits: Tensor, labels: Tensor, shard: Shard, reduction: str = "none", **options: Any) -> Tensor:
    return impls.next_token_cross_entropy(logits, labels, reduction=reduction, **_on_the_mesh(shard), **options)


def _linear_next_token(
    hidden: Tensor, weight: Tensor, labels: Tensor, shard: Shard, reduction: str = "none", **options: Any
) -> Tensor:
    options |= {"reduction": reduction, **_on_the_mesh(shard)}
    return impls.linear_next_token_cross_entropy(hidden, weight, labels, **options)


def _linear_log_probs(hidden: Tensor, weight: Tensor, target: Tensor, shard: Shard, **options: Any) -> Any:
    return impls.linear_log_probs(hidden, weight, target, return_entropy=True, **_placed(shard), **options)


def _entropy(logits: Tensor, target: Tensor, shard: Shard, ignore_index: int | None = None, **options: Any) -> Tensor:
    mask = None if ignore_index is None else target != ignore_index
    return impls.vocab_parallel_entropy(logits, mask=mask, **_placed(shard), **options)


def _module(logits: Tensor, target: Tensor, shard: Shard, reduction: str = "none", **options: Any) -> Tensor:
    return impls.VocabParallelCrossEntropyLoss(shard.group, reduction, vocab_start=shard.start, **options)(
        logits, target
    )


def _on_the_mesh(shard: Shard) -> dict[str, Any]:
    """Return the keywords that say which classes, positions and rows this rank holds in the ``batch`` layout."""
    assert shard.mesh is not None
    tp, sp, dp = (shard.mesh.get_group(name) for name in ("tp", "sp", "dp"))
    return {"group": tp, "sp_group": sp, "dp_group": dp, "vocab_start": shard.start}


def _placed(shard: Shard) -> dict[str, Any]:
    """Return the keywords that say which classes this rank holds."""
    return {"group": shard.group, "vocab_start": shard.start}


def _distillation(loss: Callable[..., Tensor], in_batch: bool, *arguments: Any, **options: Any) -> Tensor:
    """Call the ``impls`` distillation ``loss`` with this rank's sharding keywords, and return its result.

    ``arguments`` are the loss's tensors followed by the ``Shard``. ``in_batch`` selects the "batch" layout's keywords.
    """
    *tensors, shard = arguments
    if loss is impls.linear_distillation:
        loss = functools.partial(_in_chunks, loss)
    return loss(*tensors, **(_on_the_mesh if in_batch else _placed)(shard), **options)


def distilling(layout: str, divergence: str, top_k: str | None = None, combine: str | None = None) -> Loss:
    """Return a distillation loss of logits ("vocab") or hidden states ("linear"); ``combine`` shards the batch too."""
    supports = {"temperature", "mask", "uneven", "padded", *(["beta"] if divergence == "jsd" else [])}
    supports |= set() if top_k else {"softcap"}  # the suite poses no cap for a teacher that arrives as log-probs
    chosen = {"divergence": divergence} | ({"top_k": top_k} if top_k else {})
    declaration: dict[str, Any] = {"layout": layout, "operation": "top_k_distillation" if top_k else "distillation"}
    if combine:
        supports, chosen = supports | {"num_tokens"}, chosen | {"combine": combine}
        declaration |= {"layout": "batch", "head": "linear" if layout == "linear" else "logits", "mesh_dims": MESH_DIMS}
    loss: Callable[..., Tensor] = impls.linear_distillation if layout == "linear" else impls.vocab_parallel_distillation
    loss = impls.vocab_parallel_top_k_distillation if top_k else loss
    function = functools.partial(_distillation, loss, combine is not None, **chosen)
    return function, _EVERYTHING | declaration | {"supports": supports, "conventions": chosen}


def stepping(order: str, combine: str, head: str = "logits", mean_over: str = "tokens") -> Loss:
    """Return a next-token loss that shifts the labels itself, over a batch sharded by rows, positions and classes."""
    chosen: dict[str, Any] = {"order": order, "combine": combine, "mean_over": mean_over}
    supports = SUPPORTS | {"packed", "num_tokens", "ahead", *(["bias"] if head == "linear" else [])}
    supports -= {"class_weight"} if mean_over == "sequences" else set()
    declaration = {"layout": "batch", "head": head, "mesh_dims": MESH_DIMS, "supports": supports}
    function: Callable[..., Tensor] = _linear_next_token if head == "linear" else _next_token
    return functools.partial(function, **chosen), _EVERYTHING | declaration | {
        "conventions": {"shift": "here"} | chosen
    }


def reducing(order: str, combine: str, mean_over: str) -> Loss:
    """Return ``impls.reduce_tokens`` of the targets' negative log-probs: a policy's loss with advantages of 1."""
    chosen: dict[str, Any] = {"order": order, "combine": combine, "mean_over": mean_over}
    declaration = {"layout": "batch", "mesh_dims": MESH_DIMS, "reductions": {"mean"}, "conventions": chosen}
    supports = _OF_ENTROPY | {"packed", "num_tokens"}
    return functools.partial(_reduced_log_probs, chosen), declaration | {"supports": supports}


def _reduced_log_probs(
    conventions: dict[str, Any],
    logits: Tensor,
    target: Tensor,
    shard: Shard,
    reduction: str,
    cu_seqlens: Tensor | None = None,
    num_tokens: Tensor | None = None,
    **options: Any,
) -> Tensor:
    on_the_mesh = _on_the_mesh(shard)
    batch = {name: on_the_mesh.pop(name) for name in ("sp_group", "dp_group")} | conventions
    log_probs: Any = impls.vocab_parallel_log_probs(logits, target, **on_the_mesh, **options)
    mask = target != options.get("ignore_index", -100)
    return impls.reduce_tokens(-log_probs, mask, cu_seqlens=cu_seqlens, count=num_tokens, **batch)


def _chunked(loss: Loss) -> Loss:
    return functools.partial(_in_chunks, loss[0]), loss[1]


_LINEAR = _EVERYTHING | {"layout": "linear", "supports": SUPPORTS | {"bias"}}
LOSSES: dict[str, Loss] = {
    "vocab": (_vocab, _EVERYTHING | {"layout": "vocab"}),
    "sequence": (_sequence, _EVERYTHING | {"layout": "sequence"}),
    "mesh": (
        _mesh,
        _EVERYTHING
        | {"layout": "mesh", "supports": SUPPORTS | {"dim", "soft_labels", "partial"}}
        | {"returns": ("loss", "softmax"), "mesh_dims": MESH_DIMS},
    ),
    "linear": (_linear, _LINEAR),
    "linear_recompute": (functools.partial(_linear, recompute=True), _LINEAR),
    "linear_chunked": _chunked((_linear, _LINEAR)),
    "ppo": (
        _ppo,
        _WITH_ENTROPY | {"layout": "linear", "supports": {"temperature", "token_temperature", "uneven", "padded"}},
    ),
    "log_probs": (_log_probs, _WITH_ENTROPY | {"layout": "vocab", "supports": _OF_LOG_PROBS}),
    "linear_log_probs": (_linear_log_probs, _WITH_ENTROPY | {"layout": "linear", "supports": _OF_LOG_PROBS | {"bias"}}),
    "entropy": (_entropy, {"supports": _OF_ENTROPY, "returns": ("entropy",)}),
    "module": (
        _module,
        _EVERYTHING | {"supports": SUPPORTS - {"token_temperature", "token_weight", "return_predictions"}},
    ),
    "distillation": distilling("vocab", "forward_kl"),
    "reverse_kl": distilling("vocab", "reverse_kl"),
    "jsd": distilling("vocab", "jsd"),
    "linear_distillation": distilling("linear", "forward_kl"),
    "top_k": distilling("vocab", "forward_kl", "tail"),
    "next_token": stepping("contiguous", "same"),
    "zigzag": stepping("zigzag", "mean"),
    "linear_next_token": stepping("contiguous", "mean", "linear"),
    "sequence_mean": stepping("zigzag", "sum", mean_over="sequences"),
    "linear_sequence_mean": _chunked(stepping("contiguous", "same", "linear", "sequences")),
    "reduce_tokens": reducing("contiguous", "same", "tokens"),
    "reduce_sequences": reducing("zigzag", "mean", "sequences"),
    "batch_distillation": distilling("vocab", "forward_kl", combine="same"),
    "linear_batch_distillation": distilling("linear", "forward_kl", combine="mean"),
    "batch_top_k": distilling("vocab", "forward_kl", "tail", combine="sum"),
}

# Each loss becomes four adapters in this module, such as `vocab`, `vocab_torch`, `vocab_triton` and `vocab_native`.
for _name, (_function, _declaration) in LOSSES.items():
    for _backend in ("auto", "torch", "triton", "native"):
        globals()[f"{_name}_{_backend}".removesuffix("_auto")] = adapter(
            cpu_env={"TRITON_INTERPRET": "1"} if _backend == "triton" else None,
            devices={"cpu"} if _backend == "native" else None,
            note=_note(_backend),
            name=f"impls_{_name}_{_backend}",
            **_declaration,
        )(functools.partial(_function, backend=_backend))


# The stand-ins for other libraries' functions, which take no back end.


@adapter(supports={"ignore_index", "uneven", "padded"}, conventions={"ignore_index": "-100"}, note=_note("auto"))
def sharded(
    logits: Tensor, target: Tensor, shard: Shard, ignore_index: int = -100, vocab_size: int | None = None
) -> Tensor:
    return impls.sharded_cross_entropy(logits, target, shard.group, vocab_start=shard.start, vocab_size=vocab_size)


@adapter(
    supports={"ignore_index", "label_smoothing", "class_weight", "uneven", "padded"},
    reductions=REDUCTIONS,
    note=_note("auto"),
)
def wrapper(
    logits: Tensor,
    target: Tensor,
    shard: Shard,
    class_weight: Tensor | None = None,
    vocab_size: int | None = None,
    **options: Any,
) -> Tensor:
    loss = impls.sharded_cross_entropy_wrapper_fn(shard.group, vocab_start=shard.start, vocab_size=vocab_size)
    return loss(logits, target, class_weight, **{"reduction": "none"} | options)


@adapter(
    "batch",
    supports={"ignore_index", "num_tokens", "label_smoothing", "softcap", "z_loss", "uneven"},
    reductions={"mean"},
    conventions={"shift": "here"},
    mesh_dims=MESH_DIMS,
    note=_note("auto"),
)
def causal_lm(logits: Tensor, labels: Tensor, shard: Shard, num_tokens: Tensor | None = None, **options: Any) -> Tensor:
    options |= {"combine": "same", **_on_the_mesh(shard)}
    return impls.causal_lm_loss(logits, labels, num_items_in_batch=num_tokens, **options)
