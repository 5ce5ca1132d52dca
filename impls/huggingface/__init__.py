"""The losses as a Hugging Face causal language model takes them. transformers itself is never imported."""

import inspect
import itertools
import math
from typing import Any

import torch
from torch import Tensor

from impls import torch_internals
from impls.next_token import linear_next_token_cross_entropy, next_token_cross_entropy

# A model passes all of its own keywords on to the loss. Only these are for ours.
_KEYWORDS = set(inspect.signature(next_token_cross_entropy).parameters) - {"logits", "labels", "shift", "num_tokens"}
_FUSED_KEYWORDS = set(inspect.signature(linear_next_token_cross_entropy).parameters) - {
    *("hidden", "weight", "bias", "labels", "shift", "num_tokens")
}
# What a fused head gives the model in place of logits, to see what it does to them on the way to the loss.
_PROBE = (-48.0, -1.0, 0.5, 3.0, 40.0)


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor | None,
    vocab_size: int | None = None,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **keywords: Any,
) -> Tensor:
    """transformers' ``ForCausalLMLoss`` with no fp32 copy of the logits, to set as a model's ``loss_function``.

    It is the mean over the shifted labels, or their sum over ``num_items_in_batch``. ``shift_labels`` are shifted
    already, and replace the labels. The logits may be a DTensor that shards the classes.

    Any keyword of ``next_token_cross_entropy`` is passed on, so ``functools.partial`` can name a ``group``, an
    ``sp_group`` or a ``combine``. Others are ignored, since a model passes its own too.
    """
    own: dict[str, Any] = {"group": None} | {name: value for name, value in keywords.items() if name in _KEYWORDS}
    if own["group"] is None and vocab_size is not None and logits.shape[-1] < vocab_size:
        raise ValueError(
            f"the logits have {logits.shape[-1]} of the {vocab_size} classes. If they are sharded, keep them a "
            "DTensor, or use functools.partial(impls.causal_lm_loss, group=...)"
        )
    target = _target(labels, shift_labels, logits)
    return next_token_cross_entropy(
        logits,
        target,
        vocab_size=vocab_size,
        num_tokens=num_items_in_batch,
        ignore_index=ignore_index,
        shift=shift_labels is None,
        **own,
    )


def _target(labels: Tensor | None, shift_labels: Tensor | None, rows: Tensor) -> Tensor:
    """On the rows' device, and in their shape if it came flat."""
    target = labels if shift_labels is None else shift_labels
    if not isinstance(target, Tensor):
        raise TypeError(f"labels or shift_labels must be a tensor, got {type(target).__name__}")
    is_reshaped = target.shape != rows.shape[:-1] and target.numel() == rows.shape[:-1].numel()
    return (target.reshape(rows.shape[:-1]) if is_reshaped and shift_labels is not None else target).to(rows.device)


def fuse_head(model: Any, **keywords: Any) -> None:
    """Make ``model(..., labels=...)`` take its loss straight from the hidden states, and return None for the logits.

    Without the keyword ``labels``, the model is as before; its parameters, their names and their ties always are. The
    head must be a plain ``nn.Linear``. It may be sharded by ``ColwiseParallel``, before this call or after it; under
    FSDP, leave it to the model's own ``fully_shard``.

    A config's ``final_logit_softcapping``, ``logit_scale`` or ``logits_scaling`` is applied as the model applies it. If
    the model or a hook does anything else to the logits, a step raises. The keywords go to
    ``linear_next_token_cross_entropy``, and so do those of a ``functools.partial`` of ``causal_lm_loss`` that it had.
    """
    head, before = model.get_output_embeddings(), model.loss_function
    if type(head) is not torch.nn.Linear:
        raise TypeError(f"the model's head must be a plain nn.Linear that is not fused yet, got {type(head).__name__}")
    if "loss_function" not in inspect.unwrap(type(model).forward).__code__.co_names:
        raise TypeError(f"{type(model).__name__}.forward does not call its loss_function, so its head cannot be fused")
    if getattr(before, "func", before) is causal_lm_loss:
        keywords = getattr(before, "keywords", {}) | keywords
    elif getattr(before, "__name__", None) != "ForCausalLMLoss":
        raise ValueError(f"the model has a loss_function of its own, {before!r}, which fuse_head would replace")
    if unknown := sorted(set(keywords) - _FUSED_KEYWORDS):
        raise TypeError(f"fuse_head takes no {unknown[0]!r}; it takes {', '.join(sorted(_FUSED_KEYWORDS))}")
    config = model.config.get_text_config()
    divisor = (getattr(config, "logits_scaling", None) or 1.0) / (getattr(config, "logit_scale", None) or 1.0)
    head.__class__ = FusedHead
    assert isinstance(head, FusedHead)
    head.keywords, head.divisor, head.softcap = keywords, divisor, getattr(config, "final_logit_softcapping", None)
    model.loss_function = head.loss
    model.register_forward_pre_hook(head.begin, with_kwargs=True)
    model.register_forward_hook(head.end, always_call=True)


class FusedHead(torch.nn.Linear):
    """A head that, while its model has labels, keeps the hidden states for the loss and multiplies nothing."""

    keywords: dict[str, Any]
    divisor: float
    softcap: float | None
    _is_deferring = _is_confirmed = False
    _hidden: Tensor | None = None

    def begin(self, model: Any, arguments: object, keywords: dict[str, Any]) -> None:
        self._is_deferring = keywords.get("labels") is not None
        if not self._is_deferring or torch.compiler.is_compiling():
            return
        if model.get_output_embeddings() is not self or model.loss_function != self.loss:
            raise RuntimeError("the model's head or loss_function was replaced after fuse_head: call that last")
        if torch_internals.has_own_hooks(self):
            raise RuntimeError(
                "the head has a hook or a forward of its own, which a step after fuse_head would leave out"
            )

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """In place of ``forward``, so that tensor parallelism's hooks are left out too."""
        if not self._is_deferring:
            return super().__call__(*arguments, **keywords)
        if type(self) is not FusedHead:  # fully_shard gives its module a new class
            raise RuntimeError("a fused head cannot have a fully_shard of its own: leave it to the model's")
        (self._hidden,) = arguments
        if self._is_confirmed:
            return torch.zeros(1, 1, len(_PROBE), device=arguments[0].device)
        return torch.tensor([[_PROBE]], device=arguments[0].device)

    def loss(
        self,
        logits: Tensor,
        labels: Tensor | None,
        vocab_size: int | None = None,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int | None = None,
        shift_labels: Tensor | None = None,
        **keywords: Any,
    ) -> Tensor:
        own = self.keywords | {name: value for name, value in keywords.items() if name in _FUSED_KEYWORDS}
        own |= {} if ignore_index is None else {"ignore_index": ignore_index}
        hidden, self._hidden = self._hidden, None
        own = {"vocab_size": vocab_size} | own
        if hidden is None:  # the head made real logits
            return causal_lm_loss(
                logits, labels, num_items_in_batch=num_items_in_batch, shift_labels=shift_labels, **own
            )
        if not self._is_confirmed and not torch.compiler.is_compiling():
            self._confirm(logits)
        if not self._is_confirmed:  # a graph cannot raise by a value
            hidden = hidden * torch.where(_fits(logits, self.divisor, self.softcap), 1, math.nan).to(hidden.dtype)
        if self.softcap and ("temperature" in own or "softcap" in own):
            raise ValueError("this model caps its logits, so fuse_head can add no temperature or softcap after that")
        own = {"softcap": self.softcap} | own | {"temperature": own.get("temperature", 1.0) * self.divisor}
        target = _target(labels, shift_labels, hidden)
        return linear_next_token_cross_entropy(
            hidden,
            self.weight,
            target,
            bias=self.bias,
            num_tokens=num_items_in_batch,
            shift=shift_labels is None,
            **own,
        )

    def _confirm(self, probe: Tensor) -> None:
        """Find which of its config's steps the model takes. Once, since it reads from the device."""
        if not probe.requires_grad and _is_probe(probe):
            for divisor, softcap in itertools.product((self.divisor, 1 / self.divisor, 1.0), (self.softcap, None)):
                if _fits(probe, divisor, softcap):
                    self.divisor, self.softcap, self._is_confirmed = divisor, softcap, True
                    return
        raise RuntimeError(
            "the model changes its logits between the head and the loss in a way that fuse_head does not know "
            f"({list(_PROBE)} became {probe.flatten().tolist()}): set its loss_function to impls.causal_lm_loss"
        )

    def end(self, model: torch.nn.Module, arguments: object, output: Any) -> Any:
        was_deferring, unused = self._is_deferring, self._hidden
        self._is_deferring, self._hidden = False, None
        if not was_deferring or output is None:  # None after an error
            return output
        if unused is not None:
            raise RuntimeError(f"{type(model).__name__} does not call its loss_function, so its head cannot be fused")
        if isinstance(output, tuple):
            return tuple(None if _is_probe(each) else each for each in output)
        return type(output)(**{name: value for name, value in output.items() if name != "logits"})


def _fits(probe: Tensor, divisor: float, softcap: float | None) -> Tensor:
    expected = torch.tensor(_PROBE, device=probe.device) / divisor
    expected = (expected / softcap).tanh() * softcap if softcap else expected
    return torch.isclose(probe.float(), expected, rtol=1e-5).all()


def _is_probe(value: object) -> bool:
    return isinstance(value, Tensor) and value.shape == (1, 1, len(_PROBE))
