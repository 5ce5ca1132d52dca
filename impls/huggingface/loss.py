"""The next-token losses with the signature of a transformers model's ``loss_function``."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from impls._core.batches import Divisor
from impls.huggingface import callers, lazy_logits, packing
from impls.huggingface import formula as formulas
from impls.huggingface import options as loss_options
from impls.huggingface.formula import Formula
from impls.next_token import linear_next_token_cross_entropy, next_token_cross_entropy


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
    Labels at ``ignore_index`` have no loss, and columns past ``vocab_size`` are padding.

    As a model's ``loss_function`` it ignores the keywords that transformers' loss ignores, and ``CausalLMLoss`` sets
    options. Called directly, it takes any keyword of ``next_token_cross_entropy`` but ``return_predictions``, and
    ``num_tokens`` replaces ``num_items_in_batch``. Other keywords are ignored unless they look like a misspelt option.
    """
    if "return_predictions" in keywords:
        raise TypeError("causal_lm_loss returns the loss alone: for predictions, call next_token_cross_entropy")
    for name in keywords:
        if name not in loss_options.OF_LOGITS and (meant := loss_options.nearly_spelt_by(name)):
            raise TypeError(f"causal_lm_loss takes no {name!r}: did you mean {meant!r}?")
    options = keywords | {"vocab_size": vocab_size, "ignore_index": ignore_index}
    options = packing.with_documents(options, keywords.get("cu_seq_lens_q"), keywords)
    return from_logits(logits, labels, num_items_in_batch, shift_labels, options)


def from_logits(
    logits: Tensor,
    labels: Tensor | None,
    num_items_in_batch: Tensor | int | None,
    shift_labels: Tensor | None,
    options: dict[str, Any],
) -> Tensor:
    """Compute ``causal_lm_loss`` with those of ``options`` that ``next_token_cross_entropy`` takes."""
    logits, vocab_size = lazy_logits.real(logits, "causal_lm_loss"), options["vocab_size"]
    known = loss_options.OF_LOGITS | {"num_tokens"}
    options = {"group": None} | {name: value for name, value in options.items() if name in known}
    if options["group"] is None and vocab_size is not None and logits.shape[-1] < vocab_size:
        raise ValueError(
            f"the logits have {logits.shape[-1]} of the {vocab_size} classes. If they are sharded, keep them a "
            "DTensor, or use impls.CausalLMLoss(group=...)"
        )
    target = _target(labels, shift_labels, logits)
    return next_token_cross_entropy(logits, target, shift=shift_labels is None, **_count(num_items_in_batch, options))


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
    """Compute ``causal_lm_loss`` from the head's hidden states and weight, with a fused loss.

    ``formula`` holds those tensors, and the operations, such as a scale or a soft cap, that the model applied after the
    head.
    """
    options = {"group": None} | options
    if options["group"] is None and isinstance(formula.weight, DTensor):  # the head has seen that it is tensor-parallel
        options["group"] = formula.weight.device_mesh.get_group()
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
    """Return ``options`` with ``num_items_in_batch`` as its default ``num_tokens``, or raise if that would be wrong."""
    _check_combine(num_items_in_batch, options)
    if options.get("num_tokens") is not None or num_items_in_batch is None:
        return options
    for name in loss_options.in_use(options, loss_options.COUNTED_OTHERWISE):
        # A loop of the user's own can count by its own weights and ignore_index. Trainer counts labels other than -100.
        if name in loss_options.BY_DOCUMENT or callers.trainer_name():
            raise ValueError(
                f"num_items_in_batch counts the next tokens, which is the wrong divisor with this {name}: "
                "pass the right one as num_tokens in the model's call, or leave both out"
            )
    # It may be below the true count, as under prompt tuning. The model's own loss divides by it all the same.
    return options | {"num_tokens": Divisor(num_items_in_batch)}


def _check_combine(num_items_in_batch: Tensor | int | None, options: dict[str, Any]) -> None:
    """Raise if the loss is split over ranks in a way that the calling ``Trainer`` would put together wrongly.

    A ``Trainer`` averages the gradients. If it passes its count, it first multiplies the loss by the number of ranks.
    """
    fitting = "mean" if num_items_in_batch is None else "sum"
    for name in loss_options.in_use(options, loss_options.TOKEN_GROUPS):
        if options[name].size() > 1 and options.get("combine") != fitting and callers.trainer_name():
            raise ValueError(
                f"{callers.trainer_name()} counts the tokens and scales the loss for the ranks itself, so with {name} "
                f"and combine={options.get('combine')!r} the loss or its gradient would be off by a factor of the "
                f"number of ranks. Leave out {name} and combine"
            )


def _target(labels: Tensor | None, shift_labels: Tensor | None, rows: Tensor) -> Tensor:
    """Return the labels on the device of ``rows[..., n]``, and in their shape if ``shift_labels`` came flat."""
    target = labels if shift_labels is None else shift_labels
    if not isinstance(target, Tensor):
        raise TypeError(f"labels or shift_labels must be a tensor, got {type(target).__name__}")
    is_reshaped = target.shape != rows.shape[:-1] and target.numel() == rows.shape[:-1].numel()
    return (target.reshape(rows.shape[:-1]) if is_reshaped and shift_labels is not None else target).to(rows.device)
