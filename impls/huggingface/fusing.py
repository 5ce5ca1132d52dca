"""``fuse_head``, which makes a transformers model compute its loss from the hidden states, fused with its head."""

import functools
import inspect
import warnings
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from impls.huggingface import head as heads
from impls.huggingface import lazy_logits, zero3
from impls.huggingface import loss as losses
from impls.huggingface import options as loss_options
from impls.huggingface.assigning import CausalLMLoss
from impls.huggingface.conditions import require
from impls.huggingface.lazy_logits import Deferred, ForwardPass, StandIn
from impls.huggingface.model_loss import NO_LABELS, ModelLoss, path_to_language_model, why_not_called
from impls.kernels import torch_internals

Model = TypeVar("Model", bound=nn.Module)

_HEAD_BYPASSED = (
    "they did not come from the head's own forward. Something has replaced it, as transformers' tensor parallelism "
    "and PEFT's trainable_token_indices do, or the model makes them in another layer"
)
_HOOKS_SKIPPED = (
    "the whole logits were made, because the labels were not passed by keyword, or the loss or the model's forward() "
    "was called without its hooks. Older releases of peft skip the hooks: call fuse_head on the PEFT model, not on the "
    "one inside, and again after merge_and_unload()"
)


def fuse_head(model: Model, **keywords: Any) -> Model:
    """Make ``model(..., labels=...)`` compute its loss from the hidden states, as ``linear_cross_entropy`` does.

    The loss's value is unchanged. A scale, a soft cap, a cut of the vocabulary's padding and a LoRA on the head are
    fused too. Any other use of the logits, by the model or by a hook, gets real ones. A training step warns once if
    that happens. Training on another loss is an error if that would drop an option, and otherwise warns once. The
    keywords of a model's call set no option.

    In a training step ``outputs.logits`` is None. After ``model.eval()``, or with gradients off, the logits are
    computed when they are first read. Without ``labels=`` the model is as before. Its parameters, their names and
    their ties never change.

    Args:
        model: a transformers causal language model, or a PEFT model around one. Its head is an ``nn.Linear``, which
            PEFT, ``fully_shard``, ``ColwiseParallel`` and accelerate may change before this call or after it.
        keywords: options of ``linear_next_token_cross_entropy``, but for ``return_predictions``. Those of a
            ``CausalLMLoss`` that was its ``loss_function`` are kept.

    Returns:
        The same model, changed in place. ``unfuse_head`` undoes the change.
    """
    path = path_to_language_model(model)
    inner: Any = model.get_submodule(path)
    if isinstance(inner.loss_function, FusedLoss) and not path and inner.loss_function.path:
        # It was fused inside a wrapper that is gone, as after merge_and_unload(), and the hooks went with that.
        keywords = inner.loss_function.options | keywords
        unfuse_head(model)
    before = vars(model).get("loss_function", inner.loss_function)  # one set on a wrapper never reached the model
    if isinstance(inner.loss_function, FusedLoss):
        raise TypeError("the model is fused already: to change its options, call impls.unfuse_head(model) first")
    if "loss_function" not in inspect.unwrap(type(inner).forward).__code__.co_names:
        raise TypeError(f"{type(inner).__name__}.forward does not call its loss_function, so its head cannot be fused")
    options = _options_of(inner.loss_function) | _options_of(before) | keywords
    loss_options.check("fuse_head", options, loss_options.FUSED)
    head = inner.get_output_embeddings()
    if not isinstance(head, nn.Module) or not heads.fuse_layers(head):
        raise TypeError(
            f"the model's head must be a plain nn.Linear or a PEFT layer around one, got {type(head).__name__}. "
            "Set the model's loss_function to impls.causal_lm_loss instead"
        )
    if isinstance(inner.loss_function, ModelLoss):
        inner.loss_function.remove_hooks()
    vars(model).pop("loss_function", None)
    if isinstance(before, ModelLoss):
        before = CausalLMLoss(**before.options)  # which gets hooks again when unfuse_head assigns it
    inner.loss_function = FusedLoss(model, path, options, before)
    return model


def unfuse_head(model: Model) -> Model:
    """Undo ``fuse_head``: give the model back its plain head and its former ``loss_function``, and return it."""
    inner: Any = model.get_submodule(path_to_language_model(model))
    fused = inner.loss_function
    if not isinstance(fused, FusedLoss):
        raise ValueError(f"the model's loss_function is not one that fuse_head set, but {fused!r}")
    fused.remove_hooks()
    heads.unfuse_layers(inner)
    inner.loss_function = fused.replaced
    return model


def _options_of(loss_function: Any) -> dict[str, Any]:
    if isinstance(loss_function, (ModelLoss, CausalLMLoss)):
        return loss_function.options
    if isinstance(loss_function, functools.partial) and isinstance(loss_function.func, CausalLMLoss):
        return loss_function.func.options | loss_function.keywords
    if getattr(loss_function, "__name__", None) != "ForCausalLMLoss":
        raise ValueError(f"the model has a loss_function of its own, {loss_function!r}, which fuse_head would replace")
    return {}


class FusedLoss(ModelLoss):
    """A fused model's ``loss_function``. Its hooks also make the head return placeholders for the logits."""

    def __init__(self, model: nn.Module, path: str, options: dict[str, Any], replaced: Any) -> None:
        super().__init__(model, path, options)
        self.replaced = replaced
        self.warned: list[str] = []
        self.forward_pass: ForwardPass | None = None  # None unless the model is running with labels
        self.token_losses: Tensor | None = None

    def begin(self, model: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        """Before the model's forward, if it got ``labels=``, make its head return placeholders for the logits."""
        super().begin(model, arguments, keywords)
        inner = self.language_model(model)
        head = inner.get_output_embeddings()
        if keywords.get("labels") is None:
            if self.forward_pass is not None:  # a KeyboardInterrupt skips even the hook that is always called
                self.forward_pass = self.token_losses = None
                heads.defer(head, None)
            return
        if not torch.compiler.is_compiling():
            if torch_internals.is_data_parallel_replica(model):
                raise RuntimeError("fuse_head does not work under nn.DataParallel: start one process for each GPU")
            if self.was_replaced or (inner is not model and "loss_function" in vars(model)):
                raise RuntimeError("the model's loss_function was replaced after fuse_head: call unfuse_head first")
            heads.fuse_layers(head)  # PEFT, or a resized vocabulary, may have brought new ones
            zero3.follow(model, head)
        self.forward_pass = ForwardPass()
        heads.defer(head, self.forward_pass)

    def compute(
        self,
        logits: Any,
        labels: Tensor | None,
        num_items_in_batch: Tensor | int | None,
        shift_labels: Tensor | None,
        options: dict[str, Any],
    ) -> Tensor:
        """Return the causal LM loss, fused with the head if ``logits`` is still an uncomputed placeholder.

        Otherwise, or if the options cannot be fused, the loss is computed from the full logits.
        """
        is_pending = isinstance(logits, StandIn) and logits.deferred.is_pending
        if is_pending and losses.can_take_fused(logits.deferred.formula, options):
            formula = logits.deferred.take_formula()
            loss = losses.fused_causal_lm_loss(formula, labels, num_items_in_batch, shift_labels, options)
        else:
            if self.forward_pass is None:
                if logits.requires_grad:
                    self._warn_once(_HOOKS_SKIPPED)
            elif is_pending:
                self.forward_pass.note_real("a softcap, or a tensor of temperatures, follows the model's own soft cap")
            else:
                self.forward_pass.note_real(_HEAD_BYPASSED)
            logits = lazy_logits.real(logits, "causal_lm_loss")
            loss = super().compute(logits, labels, num_items_in_batch, shift_labels, options)
        if loss.ndim and self.forward_pass is not None:
            self.token_losses = loss.detach().clone()
        return loss

    def end(self, model: nn.Module, arguments: object, output: Any) -> Any:
        """After the model's forward, make its head compute logits again, and return the model's ``output``.

        Placeholder logits in it become None in a training step, and otherwise logits that can be read later. Warns if a
        training step did not use the fused loss.
        """
        inner, forward_pass, token_losses = self.language_model(model), self.forward_pass, self.token_losses
        self.forward_pass = self.token_losses = None
        if forward_pass is not None:
            heads.defer(inner.get_output_embeddings(), None)
        super().end(model, arguments, output)
        is_training = inner.training and torch.is_grad_enabled()
        if is_training and output is not None and not self.was_called:  # the output is None after an error
            self._warn_once(f"nothing was fused, because {NO_LABELS if forward_pass is None else why_not_called()}")
        if forward_pass is None:
            return output
        if output is not None:
            if self.was_called and torch.is_grad_enabled() and forward_pass.why_real is not None:
                self._warn_once(f"the whole logits were made after all, because {forward_pass.why_real}")
            if token_losses is not None:
                _check_unchanged(token_losses, output[0], type(inner).__name__)
            output = _with_lasting_logits(output, is_training and self.was_called)
        forward_pass.is_over = True
        return output

    def _warn_once(self, cause: str) -> None:
        if cause not in self.warned:
            _warn(cause)
            if not torch.compiler.is_compiling():  # a graph is traced once, and a change here would trace it again
                self.warned.append(cause)


@torch_internals.run_while_tracing
def _warn(cause: str) -> None:
    warnings.warn(f"fuse_head: {cause}.", stacklevel=2)


def _check_unchanged(ours: Tensor, returned: Tensor, model: str) -> None:
    """Raise unless the per-token losses that the model ``returned`` equal ``ours``, which the loss computed.

    They differ if the model adds a term of its own, such as a router's, of which every token would get the whole.
    """
    message = (
        f"{model} adds a term of its own to the loss, such as a router's, and with reduction='none' every token "
        "would get all of it. Use the mean, or switch that term off"
    )
    require(torch.isclose(returned.to(ours), ours, rtol=0, atol=0, equal_nan=True).all(), message)


def _with_lasting_logits(output: Any, is_training: bool) -> Any:
    """Return a model's ``output`` with its placeholder logits, which expire with the forward pass, replaced.

    They become None in training or when compiling with gradients on, and otherwise logits that can be read later.
    """
    if isinstance(output, StandIn):
        return _lasting(output, is_training)
    if type(output) in (tuple, list):
        return type(output)([_with_lasting_logits(each, is_training) for each in output])
    if isinstance(output, dict) and any(isinstance(each, StandIn) for each in output.values()):
        return type(output)(**{name: _with_lasting_logits(each, is_training) for name, each in output.items()})
    return output


def _lasting(logits: StandIn, is_training: bool) -> Tensor | None:
    formula, is_compiling = logits.deferred.formula, torch.compiler.is_compiling()
    if is_training or (is_compiling and torch.is_grad_enabled()):
        return None
    if is_compiling or formula.is_dtensor or not logits.deferred.is_pending:
        return lazy_logits.real(logits, "the model's output")
    # Copies, so that neither an optimizer's step nor FSDP can change what is read later.
    return lazy_logits.stand_in(Deferred(formula.map(torch.clone), ForwardPass()))
