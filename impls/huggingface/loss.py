"""The next-token losses with the signature of a transformers model's ``loss_function``."""

import difflib
import inspect
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from impls.huggingface import formula as formulas
from impls.huggingface import lazy_logits, packing
from impls.huggingface.formula import Formula
from impls.kernels import torch_internals
from impls.next_token import linear_next_token_cross_entropy, next_token_cross_entropy

_FROM_THE_MODEL = {"logits", "hidden", "weight", "bias", "labels", "shift", "num_tokens"}
PER_CALL = {"num_tokens"}  # a model's call may pass it, but it is no lasting option
OPTIONS = set(inspect.signature(next_token_cross_entropy).parameters) - _FROM_THE_MODEL
FUSED_OPTIONS = set(inspect.signature(linear_next_token_cross_entropy).parameters) - _FROM_THE_MODEL


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor | None,
    vocab_size: int | None = None,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **keywords: Any,
) -> Tensor:
    """Compute transformers' ``ForCausalLMLoss`` with no fp32 copy of the logits. Set it as a model's ``loss_function``.

    It is the mean over the shifted labels, or their sum over ``num_items_in_batch``. ``shift_labels`` are shifted
    already, and replace the labels. The logits are ``[B, S, V]``, and may be a DTensor that shards the classes.

    Any keyword of ``next_token_cross_entropy`` is passed on, and ``num_tokens`` replaces ``num_items_in_batch``. A
    model passes its own keywords too, so others are ignored unless they look like a misspelt option. ``CausalLMLoss``
    takes your options apart from those, and checks them all.
    """
    for name in keywords:
        if name not in OPTIONS and (meant := _misspelt_option(name)):
            raise TypeError(f"causal_lm_loss takes no {name!r}: did you mean {meant!r}?")
    logits = lazy_logits.real(logits, "causal_lm_loss")
    options: dict[str, Any] = {"group": None} | {n: value for n, value in keywords.items() if n in OPTIONS | PER_CALL}
    options = packing.with_documents(options, keywords.get("cu_seq_lens_q"), None)
    if options["group"] is None and vocab_size is not None and logits.shape[-1] < vocab_size:
        raise ValueError(
            f"the logits have {logits.shape[-1]} of the {vocab_size} classes. If they are sharded, keep them a "
            "DTensor, or use impls.CausalLMLoss(group=...)"
        )
    return next_token_cross_entropy(
        logits,
        _target(labels, shift_labels, logits),
        vocab_size=vocab_size,
        ignore_index=ignore_index,
        shift=shift_labels is None,
        **_count(num_items_in_batch, options),
    )


class CausalLMLoss:
    """``causal_lm_loss`` with options, to set as a model's ``loss_function``.

    The options are keywords of ``next_token_cross_entropy``, and any other is an error at once.
    """

    def __init__(self, **options: Any) -> None:
        check_options("CausalLMLoss", options, OPTIONS)
        self.options = options

    def __call__(self, logits: Tensor, labels: Tensor | None, vocab_size: int | None = None, **keywords: Any) -> Tensor:
        options: dict[str, Any] = {"vocab_size": vocab_size} | self.options | keywords
        return causal_lm_loss(logits, labels, **options)


def check_options(function: str, options: Iterable[str], known: set[str]) -> None:
    if unknown := sorted(set(options) - known):
        raise TypeError(f"{function} takes no {unknown[0]!r}; it takes {', '.join(sorted(known))}")


@torch_internals.run_while_tracing
def _misspelt_option(name: str) -> str:
    """Return the loss option that ``name`` nearly spells, or "" if there is none.

    ``cu_seqlens`` is never suggested, since attention has keywords of its own that resemble it.
    """
    return "".join(difflib.get_close_matches(name, OPTIONS - {"cu_seqlens"}, n=1, cutoff=0.9))


def can_take_fused(formula: Formula, options: dict[str, Any]) -> bool:
    """Return whether a fused loss can apply ``options`` on top of the model's own operations on its logits.

    ``formula`` lists those operations. The kernels divide by a temperature and then cap, once each, so no second cap or
    per-token temperature can follow a cap.
    """
    follows_a_cap = options.get("softcap") is not None or isinstance(options.get("temperature"), Tensor)
    return not (formula.has("tanh") and follows_a_cap)


def fused_causal_lm_loss(
    formula: Formula,
    labels: Tensor | None,
    num_items_in_batch: Tensor | int | None,
    shift_labels: Tensor | None,
    options: dict[str, Any],
) -> Tensor:
    """Compute ``causal_lm_loss`` from the head's hidden states and weight, without the full logits.

    ``formula`` holds those tensors, and the operations, such as a scale or a soft cap, that the model applied after the
    head.
    """
    options = {"group": None} | options
    folded, temperature = formulas.fold(formula), options.get("temperature", 1.0)
    if isinstance(temperature, Tensor) and temperature.is_floating_point():
        temperature = temperature.double()  # or the scale would be rounded to the temperature's dtype
    if folded.cap is None:
        options = options | {"temperature": temperature if folded.scale == 1 else temperature / folded.scale}
    elif temperature > 0:  # the kernels compute softcap * tanh(linear / temperature / softcap)
        softcap = folded.cap / temperature
        options = options | {"softcap": softcap, "temperature": 1 / (folded.scale * softcap)}
    with formulas.autocast_of(formula):
        loss = linear_next_token_cross_entropy(
            folded.hidden,
            folded.weight,
            _target(labels, shift_labels, folded.hidden),
            bias=folded.bias,
            shift=shift_labels is None,
            **_count(num_items_in_batch, options),
        )
    return loss.to(formula.device)


def _count(num_items_in_batch: Tensor | int | None, options: dict[str, Any]) -> dict[str, Any]:
    """Return ``options`` with ``num_tokens``: the caller's own, or else ``num_items_in_batch`` where that is right."""
    if options.get("num_tokens") is not None or num_items_in_batch is None:
        return options
    for name in packing.unusual(options):
        raise ValueError(
            f"num_items_in_batch counts the next tokens, which is the wrong divisor for {name}={options[name]!r}: "
            "pass the right one as num_tokens in the model's call, or leave both out"
        )
    return options | {"num_tokens": num_items_in_batch}


def _target(labels: Tensor | None, shift_labels: Tensor | None, rows: Tensor) -> Tensor:
    """Return the labels on the device of ``rows[..., n]``, and in their shape if ``shift_labels`` came flat."""
    target = labels if shift_labels is None else shift_labels
    if not isinstance(target, Tensor):
        raise TypeError(f"labels or shift_labels must be a tensor, got {type(target).__name__}")
    is_reshaped = target.shape != rows.shape[:-1] and target.numel() == rows.shape[:-1].numel()
    return (target.reshape(rows.shape[:-1]) if is_reshaped and shift_labels is not None else target).to(rows.device)
