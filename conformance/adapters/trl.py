"""TRL's log-probabilities and divergences, from logits or fused with the head. None is sharded."""

import sys
from typing import Any

import torch
from torch import Tensor

from conformance.adapters import UP_TO_FP32
from conformance.core.declaration import Shard
from conformance.losses.decorator import adapter

UTILS, GKD = "trl.trainer.utils", "trl.experimental.gkd"
TORCH_PATH = "on a CPU it takes its own PyTorch path, so its Triton kernels do not run"


@adapter(supports={"temperature"}, returns=("log_probs",), world_sizes={1}, imports=UTILS, note=TORCH_PATH)
def trl_selective(logits: Tensor, target: Tensor, shard: Shard, temperature: float = 1.0) -> Tensor:
    return sys.modules[UTILS].selective_log_softmax(logits, target, temperature)


@adapter(
    operation="distillation",
    supports={"temperature", "mask", "beta"},
    reductions={"mean", "sum"},
    conventions={"divergence": "jsd", "all_ignored": "zero"},
    world_sizes={1},
    env={"TRL_EXPERIMENTAL_SILENCE": "1"},
    imports=GKD,
)
def trl_jsd(
    student: Tensor, teacher: Tensor, shard: Shard, reduction: str, mask: Tensor | None = None, **options: float
) -> Tensor:
    # It reads the labels only to find those that are -100, and its "batchmean" is then the mean over tokens.
    labels = student.new_zeros(student.shape[:-1], dtype=torch.long) if mask is None else torch.where(mask, 0, -100)
    return sys.modules[GKD].GKDTrainer.generalized_jsd_loss(
        student, teacher, labels, reduction="batchmean" if reduction == "mean" else reduction, **options
    )


DIVERGENCE = "trl.kernels.chunked_divergence"
FUSED: dict[str, Any] = {"layout": "linear", "dtypes": UP_TO_FP32, "world_sizes": {1}, "note": TORCH_PATH}
DISTILLATION: dict[str, Any] = FUSED | {"operation": "distillation", "imports": DIVERGENCE}


def _rows(tensor: Tensor) -> Tensor:
    """Flatten the token axes, since the fused functions take only one."""
    return tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])


def _cap(softcap: float | None, temperature: float) -> float | None:
    """Convert a soft cap on the logits after the temperature to TRL's, which applies before the temperature."""
    return None if softcap is None else softcap * temperature


def _log_probs(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    outputs: tuple[str, ...],
    bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    candidates: Tensor | None = None,
) -> list[Tensor]:
    """Return the log-probabilities, and then the entropy if it is in ``outputs``."""
    library = sys.modules[UTILS]
    results = library._ChunkedLogProbFunction.apply(
        _rows(hidden),
        weight,
        bias,
        target.reshape(-1),
        temperature,
        library._CHUNKED_LOGPROB_CHUNK_SIZE,
        _cap(softcap, temperature),
        1.0,
        outputs,
        None if candidates is None else _rows(candidates),
        None,
    )
    return [result.view(target.shape) for result in results if result is not None]


@adapter(supports={"bias", "temperature", "softcap"}, returns=("log_probs", "entropy"), imports=UTILS, **FUSED)
def trl_chunked(hidden: Tensor, weight: Tensor, target: Tensor, shard: Shard, **options: Any) -> tuple[Tensor, ...]:
    return tuple(_log_probs(hidden, weight, target, ("entropy",), **options))


@adapter(supports={"bias", "temperature", "softcap", "candidates"}, returns=("log_probs",), imports=UTILS, **FUSED)
def trl_chunked_support(hidden: Tensor, weight: Tensor, target: Tensor, shard: Shard, **options: Any) -> Tensor:
    """Leave the entropy out, since TRL takes it over the whole vocabulary by design."""
    return _log_probs(hidden, weight, target, (), **options)[0]


def _divergence(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    beta: float = 0.5,
    temperature: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    student, teacher = (_rows(hidden), weight, None), (_rows(teacher_hidden), teacher_weight, None)
    scale_and_cap = 1.0, _cap(softcap, temperature)
    divergence, _ = sys.modules[DIVERGENCE].ChunkedDivergenceFunction.apply(
        *student, *teacher, beta, temperature, *scale_and_cap, *scale_and_cap
    )
    return divergence.view(hidden.shape[:-1])


@adapter(supports={"temperature", "softcap"}, **DISTILLATION)
def trl_chunked_kl(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, shard: Shard, **options: float
) -> Tensor:
    return _divergence(hidden, weight, teacher_hidden, teacher_weight, beta=0.0, **options)


@adapter(supports={"temperature", "softcap"}, conventions={"divergence": "reverse_kl"}, **DISTILLATION)
def trl_chunked_reverse(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, shard: Shard, **options: float
) -> Tensor:
    return _divergence(hidden, weight, teacher_hidden, teacher_weight, beta=1.0, **options)


@adapter(supports={"temperature", "softcap", "beta"}, conventions={"divergence": "jsd"}, **DISTILLATION)
def trl_chunked_jsd(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, shard: Shard, **options: float
) -> Tensor:
    return _divergence(hidden, weight, teacher_hidden, teacher_weight, **options)
