"""Placeholders for logits that have not been computed. An operation that a fused loss cannot apply computes them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from impls.huggingface import formula as formulas
from impls.huggingface.formula import Formula
from impls.kernels import torch_internals

# What can be asked of logits without computing them.
_PROPERTIES = ("shape", "ndim", "dtype", "device", "layout", "is_cpu", "is_cuda", "is_meta", "is_nested", "is_sparse")
_QUERIES = ("size", "dim", "numel", "len", "element_size", "is_floating_point", "is_complex")


class ForwardPass:
    """The state of one call of the model: whether it has ended, and why any full logits were computed.

    After the call the head's weight may change or be freed, so logits left uncomputed can no longer be read.
    """

    def __init__(self) -> None:
        self.is_over = False
        self.why_real: str | None = None  # why the whole logits were made, if they were

    def note_real(self, why: str) -> None:
        self.why_real = self.why_real or why


class Deferred:
    """Logits that are computed on demand: the recipe for them (``formula``), and their values once they are read."""

    def __init__(self, formula: Formula, forward_pass: ForwardPass, base: "Deferred | None" = None) -> None:
        self.formula, self.forward_pass = formula, forward_pass
        self.base = base  # the logits that these are a view of: a write to either must show in both
        self.real: Tensor | None = None
        self.is_bypassed = False  # whether a gradient may flow through the formula, and so around the real logits

    @property
    def is_pending(self) -> bool:
        return self.real is None and (self.base is None or self.base.is_pending)

    def read(self, reader: str) -> Tensor:
        """Return the logits' values, computing them on the first call. ``reader`` names the caller in a warning."""
        if self.real is None and self.base is not None:
            whole = self.base.read(reader)
            with torch.set_grad_enabled(self.formula.requires_grad):
                self.real = whole[..., : self.formula.classes]
        elif self.real is None:
            self._check_not_expired()
            self.forward_pass.note_real(f"the model or a hook uses the logits in `{reader}`")
            self.real = formulas.compute(self.formula)
        return self.real

    def take_formula(self) -> Formula:
        """Return the recipe for the logits, and note that their gradient may now bypass the logits tensor.

        Raises if the model's forward pass has ended.
        """
        self._check_not_expired()
        self.is_bypassed = True
        return self.formula

    def _check_not_expired(self) -> None:
        if self.forward_pass.is_over:
            raise RuntimeError(
                "these logits were kept from inside a forward pass in which fuse_head did not compute them, and the "
                "head may have changed since. Keep logits.clone() instead, or call impls.unfuse_head(model)"
            )


def stand_in(deferred: Deferred) -> Any:
    """Return a tensor-like placeholder for uncomputed logits: ``TracedLogits`` if compiling, or ``LazyLogits``."""
    if torch.compiler.is_compiling():
        return TracedLogits(deferred)
    with torch.set_grad_enabled(deferred.formula.requires_grad):
        return _InAutograd.apply(deferred, *deferred.formula.tensors())


class StandIn:
    """The base class of the placeholders that a fused head returns in place of logits.

    A torch call on one is noted for the fused loss to apply if it can. Any other call computes the logits and runs on
    them.
    """

    deferred: Deferred

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, arguments: tuple[Any, ...] = (), keywords: dict[str, Any] | None = None
    ) -> Any:
        name = _name_of(function)
        if name == "__get__":
            return _property(arguments[0], function.__self__.__name__)
        return _call(name, function, arguments, keywords or {})

    def __getattr__(self, name: str) -> Any:
        """Give the attributes that the placeholder's class lacks, such as those that tensor parallelism's hooks use."""
        if name.startswith("_") or name == "deferred":
            raise AttributeError(name)
        kind = DTensor if self.deferred.formula.is_dtensor else Tensor
        if not hasattr(kind, name):
            raise AttributeError(f"the logits have no attribute {name!r}")
        is_method = name not in _PROPERTIES and callable(getattr(kind, name))
        return functools.partial(_call_method, name, self) if is_method else _property(self, name)


class LazyLogits(StandIn, Tensor):
    """A tensor with the logits' shape, dtype and place in autograd, but no memory."""

    @classmethod
    @torch_internals.never_traced
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: object, arguments: tuple[Any, ...] = (), keywords: dict[str, Any] | None = None
    ) -> Any:
        """Compute the logits behind any placeholder argument, and run ``function`` on them.

        This serves callers that bypass ``__torch_function__``, such as C++ code and ``torch.as_tensor``.
        """
        with torch_internals.above_autograd():
            arguments, keywords = _made_real((arguments, keywords or {}), function.__name__)
        return function(*arguments, **(keywords or {}))


class _InAutograd(torch.autograd.Function):
    """Create a ``LazyLogits`` placeholder that autograd links to the head's hidden states, weight and bias.

    Backward recomputes the logits. It runs only if the placeholder was the input of a custom ``autograd.Function``.
    """

    @staticmethod
    def forward(ctx: Any, deferred: Deferred, *tensors: Tensor) -> Tensor:
        formula = deferred.formula
        logits = torch_internals.tensor_without_memory(LazyLogits, formula.shape, formula.dtype, formula.device)
        ctx.deferred = logits.deferred = deferred
        ctx.formula = formula
        return logits

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_logits: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.deferred.is_pending and torch_internals.was_written_to(ctx.deferred.read("backward")):
            raise RuntimeError(
                "the logits were both changed in place and passed to a custom autograd.Function, which fuse_head "
                "cannot follow. Pass logits.clone() to that function, or call impls.unfuse_head(model)"
            )
        formula = ctx.formula.map(lambda tensor: tensor.detach().requires_grad_())
        return None, *torch.autograd.grad(formulas.compute(formula), formula.tensors(), grad_logits)


class TracedLogits(StandIn):
    """The placeholder for uncomputed logits under ``torch.compile``, which cannot create a ``LazyLogits``.

    It is a plain Python object, which the compiler traces away.
    """

    def __init__(self, deferred: Deferred) -> None:
        self.deferred = deferred


def _operator(name: str) -> Callable[..., Any]:
    def method(self: TracedLogits, *arguments: Any) -> Any:
        return _call_method(name, self, *arguments)

    return method


for _name in ("add", "sub", "mul", "truediv", "pow", "matmul"):
    setattr(TracedLogits, f"__{_name}__", _operator(f"__{_name}__"))
    setattr(TracedLogits, f"__r{_name}__", _operator(f"__r{_name}__"))
for _name in ("iadd", "isub", "imul", "itruediv", "neg", "abs", "getitem", "setitem", "len", "bool"):
    setattr(TracedLogits, f"__{_name}__", _operator(f"__{_name}__"))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(TracedLogits, f"__{_name}__", _operator(f"__{_name}__"))


def real(logits: Any, reader: str) -> Tensor:
    """Return ``logits`` as an ordinary tensor, computing them if they are a fused head's placeholder.

    ``reader`` names the operation that needs them, for a warning.
    """
    if not isinstance(logits, StandIn):
        return logits
    if isinstance(logits, TracedLogits) and logits.deferred.formula.requires_grad and not torch.is_grad_enabled():
        raise RuntimeError(  # autograd does not know this stand-in, so a custom Function would lose its gradient
            "under torch.compile, fuse_head cannot follow logits into torch.no_grad() or a custom autograd.Function. "
            "Pass logits.clone() there, or call impls.unfuse_head(model)"
        )
    return logits.deferred.read(reader)


@torch_internals.run_while_tracing
def _name_of(function: object) -> str:
    return getattr(function, "__name__", "a function")


def _made_real(value: Any, reader: str) -> Any:
    if isinstance(value, (list, tuple)) and type(value) in (list, tuple):
        return type(value)([_made_real(each, reader) for each in value])
    if isinstance(value, dict):
        return {name: _made_real(each, reader) for name, each in value.items()}
    return real(value, reader)


def _property(logits: StandIn, name: str) -> Any:
    formula = logits.deferred.formula
    if logits.deferred.is_pending:
        if name in _PROPERTIES:
            return getattr(_same_shape(formula), name)
        if name == "requires_grad":
            return formula.requires_grad
        if name == "placements":
            return (Replicate(),) if formula.has("replicate") else (Shard(len(formula.shape) - 1),)
        if torch_internals.asks_for_a_views_base(name) and logits.deferred.base is None:
            return None
    return getattr(real(logits, name), name)


def _same_shape(formula: Formula) -> Tensor:
    return torch.empty((), dtype=formula.dtype, device=formula.device).expand(formula.shape)


def _call_method(name: str, logits: StandIn, /, *arguments: Any, **keywords: Any) -> Any:
    def method(tensor: Tensor, *arguments: Any, **keywords: Any) -> Any:
        return getattr(tensor, name)(*arguments, **keywords)

    return _call(name, method, (logits, *arguments), keywords)


def _call(name: str, function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Run the torch call ``function`` on placeholder logits, computing them only if that cannot be avoided.

    A query such as ``size`` is answered from metadata, and an operation that can be fused returns a placeholder.
    """
    name = name[2:-2] if name.startswith("__") else name
    is_fsdps = name == "register_hook" and len(arguments) == 2 and torch_internals.is_fsdps_hook(arguments[1])
    if name in ("register_hook", "retain_grad") and not is_fsdps and arguments[0].deferred.is_bypassed:
        raise RuntimeError(
            f"{name} was called on logits that fuse_head has already used without computing them, so it would miss "
            "their gradient. Call it before any other use of them, or call impls.unfuse_head(model)"
        )
    if arguments and _is_pending(arguments[0]):
        logits, others = arguments[0], arguments[1:]
        deferred = logits.deferred
        if name in _QUERIES:
            return function(_same_shape(deferred.formula), *others, **keywords)
        if is_fsdps:
            deferred.formula = deferred.formula.map(functools.partial(_hooked, hook=others[0]))
            return torch_internals.hook_the_tensor_itself(logits, others[0])
        operands = tuple([_operand(each, deferred) for each in others])
        extended = formulas.record(deferred.formula, name, operands, keywords)
        if extended is deferred.formula:
            return logits
        if extended is not None and (torch.is_grad_enabled() or not extended.requires_grad):
            for used in (logits, *others):
                if _is_pending(used):
                    used.deferred.is_bypassed = True
            return stand_in(Deferred(extended, deferred.forward_pass, deferred if name == "getitem" else None))
    return function(*_made_real(arguments, name), **_made_real(keywords, name))


def _is_pending(value: object) -> bool:
    return isinstance(value, StandIn) and value.deferred.is_pending


def _operand(value: Any, beside: Deferred) -> Any:
    return (
        value.deferred.formula if _is_pending(value) and value.deferred.forward_pass is beside.forward_pass else value
    )


def _hooked(tensor: Tensor, hook: Callable[[Tensor], Tensor]) -> Tensor:
    """Return a view of ``tensor`` with the gradient ``hook`` on it, or ``tensor`` itself if it needs no gradient.

    FSDP hooks a module's output only to learn that the module's backward begins.
    """
    if not tensor.requires_grad:
        return tensor
    alias = tensor.view_as(tensor)
    alias.register_hook(hook)
    return alias
