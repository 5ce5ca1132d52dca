"""Megatron's own LayerNorm module, without Apex. Its fallback to torch's module has no sequence parallelism."""

import functools
from types import SimpleNamespace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .. import imports
from .common import note

_USERS = {  # the modules that choose a norm, each with its name for the choice
    "megatron.core.models.backends": "LNImpl",
    "megatron.core.models.gpt.gpt_layer_specs": "LNImpl",
    "megatron.core.transformer.transformer_block": "LayerNormImpl",
}


def stand_in() -> None:
    for user, name in _USERS.items():
        imports.after(user, functools.partial(_choose_norm, name))


def _choose_norm(name: str, module: Any) -> None:
    from megatron.core.fusions import fused_layer_norm as own

    own.HAVE_FUSED_LAYER_NORM = True
    own.FusedLayerNormAffineFunction = SimpleNamespace(forward=_layer_norm, apply=_layer_norm)
    fallback: Any = getattr(module, name, None)

    class Norm:  # a class, since Megatron would take a function for the module itself
        def __new__(cls, config: Any, *args: Any, **kwargs: Any) -> Any:
            return (own.FusedLayerNorm if config.normalization == "LayerNorm" else fallback)(config, *args, **kwargs)

    setattr(module, name, Norm)


def _layer_norm(values: Tensor, weight: Tensor, bias: Tensor, shape: Any, eps: float) -> Tensor:
    note("apex")
    return F.layer_norm(values, shape, weight, bias, eps)
