"""``CausalLMLoss`` and ``causal_lm_loss``, which learn of their model when they are assigned as its ``loss_function``.

Each is an ``nn.Module`` because torch has a hook for the assignment of a module, but none for that of a function. A
plain function could not know that it was set on a wrapper, that a trainer never calls it, or which of its keywords came
from the model's call.
"""

import functools
from typing import Any

from torch import Tensor, nn

from impls.huggingface import callers
from impls.huggingface import loss as losses
from impls.huggingface import options as loss_options
from impls.huggingface.model_loss import ModelLoss, path_to_language_model


class CausalLMLoss(nn.Module):
    """``causal_lm_loss`` with options, to set as the ``loss_function`` of a model, or of a PEFT or DDP wrapper.

    The options are keywords of ``next_token_cross_entropy`` but ``return_predictions``, and any other is an error at
    once. If an option changes the loss, then training that model on any other loss is an error.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__()
        loss_options.check("CausalLMLoss", options, loss_options.OF_LOGITS)
        self.options = options

    def forward(
        self, logits: Tensor, labels: Tensor | None, vocab_size: int | None = None, *arguments: Any, **keywords: Any
    ) -> Tensor:
        if callers.is_a_model_with_a_partial():
            raise TypeError(
                "as a model's loss_function, a functools.partial cannot tell its options from the keywords of the "
                "model's call, nor notice a trainer that leaves it out: set impls.CausalLMLoss(**options) instead"
            )
        options: dict[str, Any] = self.options | keywords
        return losses.causal_lm_loss(logits, labels, options.pop("vocab_size", vocab_size), *arguments, **options)


causal_lm_loss = functools.update_wrapper(CausalLMLoss(), losses.causal_lm_loss)


def _on_assignment(owner: nn.Module, name: str, value: nn.Module | None) -> None:
    """Turn ``owner.loss_function = CausalLMLoss(...)`` into a ``ModelLoss`` on the transformers model in ``owner``."""
    if name != "loss_function" or not isinstance(value, CausalLMLoss):
        return
    model = owner.module if isinstance(owner, (nn.parallel.DistributedDataParallel, nn.DataParallel)) else owner
    if not hasattr(model, "get_output_embeddings"):  # a module of the user's own, which calls the loss itself
        return
    path = path_to_language_model(model)
    inner: Any = model.get_submodule(path)
    before = getattr(inner, "loss_function", None)
    if isinstance(before, ModelLoss) and type(before) is ModelLoss:  # a fused model's hooks stay, and refuse the change
        before.remove_hooks()
    inner.loss_function = ModelLoss(model, path, value.options)
    # torch goes on to file the value in the table of children that it has already looked up. The owner gets a copy of
    # that table, since a child named loss_function would refuse any later assignment of a function.
    vars(owner)["_modules"] = vars(owner)["_modules"].copy()


nn.modules.module.register_module_module_registration_hook(_on_assignment)
