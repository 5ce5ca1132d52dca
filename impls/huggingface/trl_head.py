"""``fuse_trainer``, which makes one of trl's trainers take its per-token results from ``linear_log_probs``.

From 1.15 on, trl calls its models with ``fused_lm_head=True``. They then pass their hidden states and their head to one
autograd function, which trl looks up by name at each call. While a fused trainer's model runs, that name is ours.
"""

import inspect
import sys
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from impls._core.arguments import product_dtype
from impls.huggingface import callers
from impls.huggingface.fusing import FusedLoss, unfuse_head
from impls.huggingface.model_loss import TRL_TRAINERS, path_to_language_model
from impls.kernels import torch_internals
from impls.log_probs import linear_log_probs

Trainer = TypeVar("Trainer")

_MODULE, _FUNCTION = "trl.trainer.utils", "_ChunkedLogProbFunction"
_OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")  # in the order that trl unpacks
_WEIGHT_ROWS = 1024  # at a time, for a mean in fp32 with no copy of the whole weight


class _Arguments(NamedTuple):
    """What trl passes. Its releases have added the last three, in this order."""

    hidden: Tensor  # [tokens, D]
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    temperature: float
    chunk_size: int
    final_logit_softcapping: float | None
    logit_scale: float
    outputs: tuple[str, ...]
    support_ids: Tensor | None = None
    score_ids: Tensor | None = None
    vocab_size: int | None = None


def fuse_trainer(trainer: Trainer, *, recompute: bool = True, chunk_size: int | None = None) -> Trainer:
    """Make trl's ``SFTTrainer``, ``DPOTrainer`` or ``GRPOTrainer`` train with our fused head, and no whole logits.

    It applies to the trainer's model, with or without LoRA, and to its reference model. The loss and the logged metrics
    are trl's own. A release of trl, or a setting, with which a training step would make whole logits is an error.

    Args:
        recompute: False saves one of four matrix products, by keeping as much as the whole logits would take.
        chunk_size: never hold more logits than this many tokens have.

    Returns:
        The same trainer, changed in place.
    """
    given: Any = trainer
    if _kind_of(given) is None:
        raise TypeError(
            f"fuse_trainer takes trl's {', '.join(TRL_TRAINERS)} or a subclass, got {type(given).__name__}. "
            "If a trainer trains on the model's own loss, as transformers' Trainer does, call impls.fuse_head(model)"
        )
    options: dict[str, Any] = {"recompute": recompute, "chunk_size": chunk_size}
    linear_log_probs(torch.ones(1, 1), torch.ones(1, 1), torch.zeros(1).long(), group=None, **options)  # checks them
    _check_version()
    _check_settings(given)
    models = [each for each in (given.model, getattr(given, "ref_model", None)) if each is not None]
    for model in models:
        own = model.get_submodule(path_to_language_model(model)).loss_function
        if isinstance(own, FusedLoss) and not own.changing:  # which trl never calls, and which would warn of that
            unfuse_head(model)
        _Head.attach(model, options)
    return trainer


def _kind_of(trainer: object) -> str | None:
    """Return which of trl's trainers this is, or derives from."""
    names = (kind.__name__ for kind in type(trainer).__mro__ if kind.__module__.startswith("trl."))
    return next((name for name in names if name in TRL_TRAINERS), None)


def _check_settings(trainer: Any) -> None:
    settings = trainer.args
    if _kind_of(trainer) == "SFTTrainer" and (trainer.compute_loss_func is not None or settings.label_smoothing_factor):
        raise ValueError(
            "with compute_loss_func or label_smoothing_factor, SFTTrainer trains on the whole logits: "
            "leave those out, or do not call fuse_trainer"
        )
    has_16_bits = settings.bf16 or settings.fp16 or trainer.model.get_output_embeddings().weight.itemsize < 4
    if has_16_bits and getattr(settings, "precompute_ref_log_probs", False):
        raise ValueError(
            "with precompute_ref_log_probs, trl has already taken the reference's log-probs from 16-bit logits, so a "
            "fused policy's would differ from them even with equal weights: leave that out, or do not call fuse_trainer"
        )


def _check_version() -> None:
    function, version = getattr(sys.modules.get(_MODULE), _FUNCTION, None), sys.modules["trl"].__version__
    if function is None or not hasattr(sys.modules[_MODULE], "add_fused_lm_head"):
        raise RuntimeError(
            f"fuse_trainer works with trl 1.15 to 1.21, whose trainers hand their head to one function, but {version} "
            "does not: install one of those"
        )
    names = tuple(inspect.signature(function.forward).parameters)[1:]
    if names != _Arguments._fields[: len(names)]:
        raise RuntimeError(
            f"the head of trl {version} takes {', '.join(names)}, which fuse_trainer does not know: it works with trl "
            "1.15 to 1.21"
        )


class _Head:
    """Hooks on one model that put this object in the place of trl's function, for as long as the model runs."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options, self.was_called = options, False
        self.trls: Any = None  # trl's own function, while this stands in for it

    @classmethod
    def attach(cls, model: nn.Module, options: dict[str, Any]) -> None:
        if (head := vars(model).get("_impls_head")) is None:
            head = vars(model)["_impls_head"] = cls(options)
            model.register_forward_pre_hook(head.begin, with_kwargs=True)
            model.register_forward_hook(head.end, with_kwargs=True, always_call=True)
        head.options = options

    @torch_internals.never_traced
    def begin(self, model: nn.Module, arguments: object, keywords: dict[str, Any]) -> None:
        if torch_internals.is_data_parallel_replica(model):
            raise RuntimeError("fuse_trainer does not work under nn.DataParallel: start one process for each GPU")
        if keywords.get("fused_lm_head"):
            module = sys.modules[_MODULE]
            found = getattr(module, _FUNCTION)
            self.trls, self.was_called = found.trls if isinstance(found, _Head) else found, False
            setattr(module, _FUNCTION, self)

    @torch_internals.never_traced
    def end(self, model: nn.Module, arguments: object, keywords: dict[str, Any], output: Any) -> None:
        if keywords.get("fused_lm_head") and self.trls is not None:
            setattr(sys.modules[_MODULE], _FUNCTION, self.trls)
            if output is not None and not self.was_called:  # the output is None after an error
                raise RuntimeError(
                    "fuse_trainer fused nothing: something has replaced the forward that trl gave the model"
                )
        elif getattr(getattr(output, "logits", None), "requires_grad", False) and _kind_of(callers.stepping_trainer()):
            raise RuntimeError(
                "this training step made the whole logits, since the model was called without fused_lm_head=True, as "
                "by a compute_loss of your own. Call it as trl's compute_loss does, or do not call fuse_trainer"
            )

    def apply(self, *arguments: Any) -> tuple[Tensor | None, ...]:
        """Return what trl's function would: the tensors in ``_OUTPUTS``, and from trl 1.17 on the scores' log-probs."""
        self.was_called, call = True, _Arguments(*arguments)
        if call.support_ids is not None or call.score_ids is not None:
            raise ValueError(
                "fuse_trainer has no fused head for trl's support_ids or score_ids, as a sampling mask from vLLM "
                "brings: switch that off, or do not call fuse_trainer"
            )
        found = _fused_outputs(call, self.options)
        if missing := tuple(name for name in call.outputs if name not in found):  # which take no gradient
            with torch.no_grad():
                theirs = self.trls.apply(*call._replace(outputs=missing)[: len(arguments)])
            found = dict(zip(_OUTPUTS, theirs, strict=False)) | found
        has_scores = len(arguments) > _Arguments._fields.index("score_ids")
        return *[found.get(name) for name in _OUTPUTS], *[None] * has_scores


def _fused_outputs(call: _Arguments, options: dict[str, Any]) -> dict[str, Tensor]:
    """Compute those of trl's outputs that need no further pass over ``cap * tanh(scale * logits / cap) / T``."""
    # A view outlives ZeRO-3's freeing of a parameter, which trl gathers only for the forward.
    weight, bias = (None if each is None else each.view_as(each) for each in (call.weight, call.bias))
    assert weight is not None
    if product_dtype(weight) != product_dtype(call.hidden):
        weight = weight.to(call.hidden.dtype)
    cap, temperature = call.final_logit_softcapping, call.temperature / call.logit_scale
    names = [name for name in ("log_probs", "entropy", "is_top1") if name == "log_probs" or name in call.outputs]
    outputs = linear_log_probs(
        call.hidden,
        weight,
        call.targets,
        bias=bias,
        group=None,
        return_entropy="entropy" in names,
        return_predictions="is_top1" in names,
        temperature=temperature,
        softcap=None if cap is None else cap / call.temperature,
        ignore_index=None,
        vocab_size=call.vocab_size,
        **options,
    )
    found = dict(zip(names, outputs if len(names) > 1 else [outputs], strict=True))
    if "is_top1" in found:
        found["is_top1"] = found["is_top1"] == call.targets
    if "mean_logits" in call.outputs and cap is None:
        found["mean_logits"] = _mean_logits(call) / temperature
    return found


@torch.no_grad()
def _mean_logits(call: _Arguments) -> Tensor:
    """Return each token's mean logit, which is its logit under the mean row of the weight."""
    weight = call.weight[: call.vocab_size]
    row = torch.stack([rows.sum(0, dtype=torch.float32) for rows in weight.split(_WEIGHT_ROWS)]).sum(0) / len(weight)
    mean = (call.hidden * row).sum(-1)
    return mean if call.bias is None else mean + call.bias[: call.vocab_size].float().mean()
