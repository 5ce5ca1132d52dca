"""A transformers model's ``loss_function``, with hooks that raise if training bypasses the loss's options."""

import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from impls.huggingface import callers, packing
from impls.huggingface import loss as losses
from impls.huggingface import options as loss_options
from impls.kernels import torch_internals

TRL_TRAINERS = ("SFTTrainer", "DPOTrainer", "GRPOTrainer")
NO_LABELS = (
    "a call of the model had no `labels=`, and its loss was computed elsewhere. Trainer does this when it has a "
    "label_smoothing_factor or a compute_loss_func: for smoothing, give label_smoothing= to fuse_head or CausalLMLoss"
)
_BODY_ALONE = "the base model, which has no head, was called directly, and the loss was computed elsewhere"
_LOSS_UNUSED = "the gradient came from the model's logits, and none came from the loss that the model returned"


def path_to_language_model(model: nn.Module) -> str:
    """Return the submodule path of the transformers model. This tests classes, since wrappers forward attributes."""
    for path, module in model.named_modules() if isinstance(model, nn.Module) else ():
        if hasattr(type(module), "loss_function") and hasattr(type(module), "get_output_embeddings"):
            return path
    if isinstance(model, nn.Module) and hasattr(model, "get_output_embeddings"):
        return ""
    raise TypeError(f"expected a transformers model, or a PEFT model around one, got {type(model).__name__}")


def why_not_called() -> str:
    """Say why a model that had labels did not call its ``loss_function``."""
    cause, trainer = "the model had labels but never called its loss_function", callers.trainer_name()
    if trainer in TRL_TRAINERS:
        return f"{cause}. {trainer} has a loss of its own, which impls.fuse_trainer(trainer) fuses"
    return f"{cause}. The loss comes from other code" + (f", under {trainer}" if trainer else "")


class _Arrival:
    """A hook that notes whether a loss has had its gradient. It lives as long as that loss's graph."""

    def __init__(self, loss: Tensor) -> None:
        self.has_come = False
        loss.register_hook(self)

    def __call__(self, gradient: Tensor | None) -> None:
        self.has_come |= gradient is not None  # DDP's find_unused_parameters sends None to an unused output


class _Arrivals(weakref.WeakSet[_Arrival]):
    """The hooks of the losses whose graphs are still alive. A copied or pickled model starts with none."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Arrivals, ()


class ModelLoss:
    """A model's ``loss_function``, with hooks that see each call of the model begin and end.

    If an option changes the loss, then training on any other loss is an error.
    """

    def __init__(self, model: nn.Module, path: str, options: dict[str, Any]) -> None:
        self.path, self.options = path, options
        self.changing = loss_options.changing_the_loss(options)
        self.positional_names = list(inspect.signature(type(model).forward).parameters)[1:]
        self.inputs: dict[str, Any] | None = None  # the arguments of the running call, by name
        self.was_called = self.was_replaced = False  # in the last call of the model
        self.awaits_logits = False  # whether the model has made outputs with a gradient since this loss was last called
        self.arrivals = _Arrivals()
        self.hooks = [
            model.register_forward_pre_hook(self.begin, with_kwargs=True),
            # First, so that FSDP has not yet freed the weight.
            model.register_forward_hook(self.end, prepend=True, always_call=True),
        ]
        body = getattr(self.language_model(model), "base_model", None)
        if self.changing and isinstance(body, nn.Module) and body is not self.language_model(model):
            self.hooks.append(body.register_forward_hook(self.after_the_body))

    def remove_hooks(self) -> None:
        for hook in self.hooks:
            hook.remove()

    def language_model(self, model: nn.Module) -> Any:
        return model.get_submodule(self.path) if self.path else model

    def begin(self, model: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        """Before the model's forward, note its arguments, of which transformers hands only some to the loss."""
        self.was_replaced = self.language_model(model).loss_function is not self
        # The replicas of nn.DataParallel share this object, and run at the same time.
        if not torch.compiler.is_compiling() and torch_internals.is_data_parallel_replica(model):
            return
        self.inputs = dict(zip(self.positional_names, arguments, strict=False)) | keywords
        self.was_called = False
        self.changing = loss_options.changing_the_loss({"token_weight": self.inputs.get("token_weight")} | self.options)

    def __call__(
        self,
        logits: Any,
        labels: Tensor | None,
        vocab_size: int | None = None,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int | None = None,
        shift_labels: Tensor | None = None,
        **keywords: Any,
    ) -> Tensor:
        """Return the causal LM loss. Of ``keywords``, it reads ``cu_seq_lens_q`` and those in ``OF_THE_BATCH``."""
        options: dict[str, Any] = {"vocab_size": vocab_size} | self.options
        options |= {name: keywords[name] for name in loss_options.OF_THE_BATCH if name in keywords}
        options |= {} if ignore_index is None else {"ignore_index": ignore_index}
        options = packing.with_documents(options, keywords.get("cu_seq_lens_q"), self.inputs)
        loss = self.compute(logits, labels, num_items_in_batch, shift_labels, options)
        self.was_called = True
        if loss.requires_grad:
            self.awaits_logits = False
        if self._is_followed(loss):
            self.arrivals.add(_Arrival(loss))
        return loss

    def compute(
        self,
        logits: Any,
        labels: Tensor | None,
        num_items_in_batch: Tensor | int | None,
        shift_labels: Tensor | None,
        options: dict[str, Any],
    ) -> Tensor:
        loss = losses.from_logits(logits, labels, num_items_in_batch, shift_labels, options)
        if self._is_followed(loss):  # its gradient comes before that of its logits
            arrival = _Arrival(loss)
            self._check_in_backward(logits, lambda: arrival.has_come, _LOSS_UNUSED)
        return loss

    def _is_followed(self, loss: Tensor) -> bool:
        return bool(self.changing) and not torch.compiler.is_compiling() and loss.requires_grad

    def end(self, model: nn.Module, arguments: object, output: Any) -> Any:
        """After the model's forward, raise if it bypassed this loss and its options, or else return ``output``.

        A call without labels may be for the logits alone, or its caller may yet pass them to this loss. So that one is
        refused only if it reaches backward, and not after ``model.eval()``, where a gradient may be a saliency map.
        """
        inputs, self.inputs = self.inputs, None
        if inputs is None or output is None or self.was_called or self.was_replaced or not self.changing:
            return output
        if inputs.get("labels") is not None:
            raise self._left_out(why_not_called())
        if callers.trainer_smooths_labels():
            raise self._left_out(NO_LABELS)
        if model.training and torch.is_grad_enabled():
            self._await_logits(output, NO_LABELS)
        return output

    def after_the_body(self, body: nn.Module, arguments: object, output: Any) -> None:
        """If the base model was called directly, as for a trainer's own loss, check in backward that this loss ran."""
        if self.inputs is None and not self.was_replaced and body.training and torch.is_grad_enabled():
            self._await_logits(output, _BODY_ALONE)

    def _await_logits(self, output: Any, cause: str) -> None:
        self.awaits_logits = True
        self._check_in_backward(output, self._is_in_this_step, cause)

    def _is_in_this_step(self) -> bool:
        """Return whether this loss was called since the last outputs were made, or still awaits its gradient."""
        return not self.awaits_logits or not all(arrival.has_come for arrival in self.arrivals)

    @torch_internals.never_traced
    def _check_in_backward(self, output: Any, is_used: Callable[[], bool], cause: str) -> None:
        """Raise when a gradient reaches a tensor of ``output``, unless ``is_used()`` says that this loss was used."""

        def check(gradient: Tensor | None) -> None:
            if gradient is not None and not is_used():
                raise self._left_out(cause)

        values = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple) else [output]
        for value in values:
            if isinstance(value, Tensor) and value.requires_grad:
                value.register_hook(check)

    def _left_out(self, cause: str) -> RuntimeError:
        return RuntimeError(
            f"{', '.join(self.changing)} would be left out of the loss: {cause}. Train on model(..., labels=...).loss, "
            "or give fuse_head or CausalLMLoss no such option"
        )
