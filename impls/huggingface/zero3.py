"""Keeping a head fused under DeepSpeed's ZeRO-3.

ZeRO-3 passes each module's output through the module's ``pre_bwd_fn``, an ``autograd.Function`` that changes no value.
Its backward gathers the module's parameters, so it must run before their gradients arrive.
"""

from typing import Any

from torch import Tensor, nn

from impls.huggingface.lazy_logits import Deferred, StandIn, stand_in


class _OnTheFactors:
    """A ``pre_bwd_fn`` that, given uncomputed logits, is applied to their hidden states, weight and bias instead."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def apply(self, output: Tensor) -> Tensor:
        if not (isinstance(output, StandIn) and output.deferred.is_pending):
            return self.function.apply(output)
        formula = output.deferred.take_formula().map(self.function.apply)
        return stand_in(Deferred(formula, output.deferred.forward_pass))


def follow(model: nn.Module, head: nn.Module) -> None:
    """Make ZeRO-3's hooks on the model's modules leave a fused head's logits uncomputed. Without ZeRO-3, do nothing."""
    if not isinstance(vars(head).get("pre_bwd_fn"), type):  # there is none, or it is wrapped already
        return
    for module in model.modules():
        if "pre_bwd_fn" in vars(module):
            vars(module)["pre_bwd_fn"] = _OnTheFactors(module.pre_bwd_fn)
