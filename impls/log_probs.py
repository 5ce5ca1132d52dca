"""The targets' log-probabilities and the entropy, as policy-gradient training needs them."""

from types import EllipsisType
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from impls._core import candidates as sampled
from impls._core import dtensors, fused, prologue
from impls._core.arguments import Keywords
from impls._core.logits_autograd import LogProbs, Outputs, returned, token_results, with_predictions
from impls.kernels.options import MASKED


def vocab_parallel_log_probs(
    logits: Tensor,
    target: Tensor,
    *,
    group: ProcessGroup | EllipsisType | None = ...,
    return_entropy: bool = False,
    return_predictions: bool = False,
    temperature: float | Tensor = 1.0,
    ignore_index: int | None = -100,
    softcap: float | None = None,
    candidates: Tensor | None = None,
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    validate: bool = False,
    backend: str = "auto",
) -> Any:
    """Compute the targets' log-probabilities from this rank's logits ``[..., width]``.

    One all-gather forward, and no collective backward. The logits may be a DTensor that shards the classes. The other
    arguments and the errors are those of ``vocab_parallel_cross_entropy``.

    Args:
        candidates: ``[..., k]``, the same on every rank: the distinct global class ids that sampling (top-k, top-p)
            kept for each token, in any order and padded with -1. The softmax is then over those alone, and no other
            logit is read. A token's target must be among them; those of an ignored token may be anything.

    Returns:
        The log-probabilities, or with ``return_entropy`` the pair ``(log_probs, entropy)``, each shaped as the target
        and differentiable: fp64 for fp64 logits, and fp32 otherwise. Both are 0 for an ignored token. A ``-inf`` column
        adds no entropy. With ``return_predictions``, each token's likeliest class, or candidate, comes last in a tuple.
    """
    head = prologue.logits_head("logits", logits, group, vocab_start, vocab_size)
    keywords = Keywords(
        with_entropy=bool(return_entropy),
        with_predictions=return_predictions,
        ignore_index=ignore_index,
        temperature=temperature,
        softcap=softcap,
        validate=validate,
        backend=backend,
    )
    outputs = _of_logits(head, "target", dtensors.replicated(target), dtensors.replicated(candidates), keywords)
    return _asked_for(outputs, return_entropy)


def vocab_parallel_entropy(
    logits: Tensor,
    *,
    group: ProcessGroup | EllipsisType | None = ...,
    temperature: float | Tensor = 1.0,
    mask: Tensor | None = None,
    softcap: float | None = None,
    candidates: Tensor | None = None,
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    validate: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Compute each token's entropy, ``[...]``, from this rank's columns of the logits, ``[..., width]``.

    It is 0 where the bool ``mask[...]`` is false. ``vocab_parallel_log_probs`` explains ``candidates``, and
    ``vocab_parallel_cross_entropy`` the rest.
    """
    head = prologue.logits_head("logits", logits, group, vocab_start, vocab_size)
    keywords = Keywords(
        with_entropy=True,
        ignore_index=MASKED,
        temperature=temperature,
        softcap=softcap,
        validate=validate,
        backend=backend,
    )
    return _of_logits(head, "mask", mask, dtensors.replicated(candidates), keywords)[1]


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    group: ProcessGroup | EllipsisType | None = ...,
    return_entropy: bool = False,
    return_predictions: bool = False,
    bias: Tensor | None = None,
    chunk_size: int | None = None,
    recompute: bool = False,
    skip_ignored: bool | None = None,
    temperature: float | Tensor = 1.0,
    ignore_index: int | None = -100,
    softcap: float | None = None,
    candidates: Tensor | None = None,
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    validate: bool = False,
    backend: str = "auto",
) -> Any:
    """Compute ``vocab_parallel_log_probs`` of ``F.linear(hidden, weight, bias)``, a tile of classes at a time.

    It takes three matrix products, or four if it keeps no logits. Forward has one all-gather, and backward all-reduces
    the hidden gradient. With ``candidates``, a token takes only k dot products. ``linear_cross_entropy`` explains the
    head and its memory, ``vocab_parallel_log_probs`` the candidates and the results, and
    ``vocab_parallel_cross_entropy`` the rest.
    """
    head = prologue.linear_head(hidden, weight, bias, group=group, start=vocab_start, total=vocab_size)
    keywords = Keywords(
        chunk_size=chunk_size,
        recompute=recompute,
        skip_ignored=skip_ignored,
        with_entropy=bool(return_entropy),
        with_predictions=return_predictions,
        ignore_index=ignore_index,
        temperature=temperature,
        softcap=softcap,
        validate=validate,
        backend=backend,
    )
    candidates = dtensors.replicated(candidates)
    call = prologue.prepare(head, "target", dtensors.replicated(target), keywords, candidates=candidates)
    outputs = fused.log_probs(head, call) if candidates is None else sampled.log_probs(head, call, candidates)
    return _asked_for(outputs, return_entropy)


def _of_logits(
    head: prologue.Head, name: str, tokens: Tensor | None, candidates: Tensor | None, keywords: Keywords
) -> Outputs:
    """Compute log-probs, entropy and any predictions from logits. ``tokens`` is the "target" or the "mask"."""
    call = prologue.prepare(head, name, tokens, keywords, candidates=candidates)
    if candidates is not None:
        return sampled.log_probs(head, call, candidates, has_target=name == "target")
    results = token_results(head.rows, None, call.target, head.groups, call.options)
    return with_predictions(LogProbs.apply(head.rows, results, call.options), results, call.options)


def _asked_for(outputs: Outputs, return_entropy: bool) -> Any:
    return returned(outputs if return_entropy else (outputs[0], *outputs[2:]))
