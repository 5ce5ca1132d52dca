"""What the recorder needs of an optimizer: where it uses the gradient, its settings, and what it does inside."""

import inspect
import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from . import shards
from .activations import tensors_in
from .parts import Held
from .plan import ROUNDOFFS
from .precision import NARROW


def innermost_step(kind: type[Optimizer]) -> type:
    """Return the class whose ``step`` applies the gradient. A subclass may first sync it, and then call that one."""
    defining = [base for base in kind.__mro__ if "step" in vars(base) and base is not Optimizer] or [Optimizer]
    codes = {base: getattr(inspect.unwrap(vars(base)["step"]), "__code__", None) for base in defining}
    return next((base for base, code in codes.items() if code and "step" not in code.co_names), defining[-1])


def delegates(optimizer: Optimizer) -> bool:
    """Return whether the optimizer wraps others, as ``ZeroRedundancyOptimizer`` does."""
    for value in vars(optimizer).values():
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        if any(isinstance(item, Optimizer) for item in items):
            return True
    return False


def tensors_of(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def settings_of(optimizer: Optimizer) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    """Yield each parameter with its group's numbers, such as "lr", and with how many steps its state has seen."""
    for group in optimizer.param_groups:
        numbers = {key: _plain(value) for key, value in group.items() if key != "params" and _plain(value) is not None}
        for tensor in group["params"]:
            state = optimizer.state.get(tensor) or {}
            yield tensor, numbers | {"has_state": bool(state), "state_steps": _plain(state.get("step", 0))}


def _plain(value: Any) -> Any:
    """Return a number, a flag or a tuple of numbers as JSON holds it, and None for anything else."""
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value] if 0 < len(value) <= 4 else None
    if type(value) is Tensor and value.numel() == 1:
        return value.item()
    return value if isinstance(value, bool | int | float) else None


class Watch(TorchFunctionMode):
    """Notes what an optimizer's step does with these gradients."""

    def __init__(self, gradients: list[Held]) -> None:
        super().__init__()
        self.precision = "fp32"  # the coarsest of the tensors that it makes: Muon makes bf16 ones for fp32 weights
        self._of_gradients = math.hypot(*map(_norm, gradients)) if shards.ranks() > 1 else 0.0
        self._of_reduced = 0.0

    @property
    def has_averaged_gradients(self) -> bool:
        """Whether what it reduced over ranks was the gradients, as their norm shows, and not weights or updates."""
        sent = (self._of_reduced * divisor for divisor in (1, shards.ranks()))
        return self._of_reduced > 0 and any(math.isclose(norm, self._of_gradients, rel_tol=0.01) for norm in sent)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "").startswith(("all_reduce", "reduce_scatter")):
            given = max(tensors_in([args, kwargs]), key=Tensor.numel, default=None)
            if given is not None and given.is_floating_point() and given.numel() > 1:
                self._of_reduced = math.hypot(self._of_reduced, _norm(given))
        result = function(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.dtype in NARROW:
            self.precision = max(self.precision, NARROW[result.dtype], key=ROUNDOFFS.__getitem__)
        return result


def _norm(tensor: Held) -> float:
    return shards.norm(shards.local(tensor))
