"""Switching dropout off, since two splits of a batch draw different masks."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


def switch_off(seen: Callable[[float], None] = lambda rate: None) -> Callable[[], None]:
    """Make torch's dropout functions drop nothing, and return what undoes that.

    Outside compiled code, they pass each rate in effect to ``seen``.
    """
    originals = {name: getattr(F, name) for name in (*_DROPOUTS, "scaled_dot_product_attention")}

    def note(rate: float) -> None:
        if rate and not torch.compiler.is_compiling():
            seen(float(rate))

    def without_dropout(original: Any) -> Any:
        def dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> torch.Tensor:
            note(p * training)
            return input.clone() if p and training and not inplace else input  # which the script may write to

        return _in_place_of(original, dropout)

    attend: Any = F.scaled_dot_product_attention

    def attention(*args: Any, **kwargs: Any) -> torch.Tensor:
        if len(args) > 4:
            note(args[4])
            return attend(*args[:4], 0.0, *args[5:], **kwargs)
        note(kwargs.pop("dropout_p", 0.0))
        return attend(*args, **kwargs)

    for name in _DROPOUTS:
        setattr(F, name, without_dropout(getattr(F, name)))
    F.scaled_dot_product_attention = _in_place_of(attend, attention)
    return lambda: vars(F).update(originals)


def switch_off_in(modules: Iterable[nn.Module]) -> set[float]:
    """Switch off the dropout of recurrent modules, which call no such function. Return the modules' rates in effect."""
    rates = set()
    for module in modules:
        if isinstance(module, nn.RNNBase):
            rates.add(vars(module).setdefault("_dropout_before_recording", module.dropout) * module.training)
            module.dropout = 0.0
        elif isinstance(module, nn.modules.dropout._DropoutNd):
            rates.add(module.p * module.training)
    return {float(rate) for rate in rates if rate}


def _in_place_of(original: Any, replacement: Any) -> Any:
    functools.update_wrapper(replacement, original, assigned=("__doc__",))
    replacement.__prepare_scriptable__ = lambda: original  # which TorchScript compiles in its place
    return replacement
