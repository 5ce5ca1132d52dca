"""TRL's log-probabilities and divergences that are fused with the head. They take one token axis, and no shards."""

import sys
from typing import Any

from torch import Tensor

from conformance.adapters import UP_TO_FP32
from conformance.adapters.trl import TORCH_PATH, UTILS
from conformance.core.declaration import Shard
from conformance.losses.decorator import adapter

DIVERGENCE = "trl.kernels.chunked_divergence"
SHARED: dict[str, Any] = {"layout": "linear", "dtypes": UP_TO_FP32, "world_sizes": {1}, "note": TORCH_PATH}
DISTILLATION: dict[str, Any] = SHARED | {"operation": "distillation", "imports": DIVERGENCE}


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])


def _cap(softcap: float | None, temperature: float) -> float | None:
    """Return the cap that gives the suite's logits. TRL caps before it divides by the temperature."""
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


@adapter(supports={"bias", "temperature", "softcap"}, returns=("log_probs", "entropy"), imports=UTILS, **SHARED)
def trl_chunked(hidden: Tensor, weight: Tensor, target: Tensor, shard: Shard, **options: Any) -> tuple[Tensor, ...]:
    return tuple(_log_probs(hidden, weight, target, ("entropy",), **options))


@adapter(supports={"bias", "temperature", "softcap", "candidates"}, returns=("log_probs",), imports=UTILS, **SHARED)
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
