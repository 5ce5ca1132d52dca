"""Hooking the recorder into torch's modules, autograd, optimizers, loss scalers and compiler.

torch's global hooks would not do. A module's pre-hook gets no keywords, an optimizer's runs before the hooks and the
subclasses that sync gradients, and ``torch.compile`` would trace both.
"""

import contextlib
import functools
import inspect
import json
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch
import torch._guards
from torch import Tensor, nn
from torch.optim import Optimizer

from . import activations, dropout, optimizers, patching
from .forwards import Forwards
from .given import Given
from .layouts import megatron
from .models import Models
from .plan import REFUSED, VARIABLE, Plan, Refusal, stop
from .session import Session

# torch's default loss scale of 2^16 overflows in the first steps, and in more of them on a smaller micro-batch.
_DEFAULT_LOSS_SCALE, _LOSS_SCALE = 2.0**16, 2.0**12
Finish = Callable[[Mapping[str, Tensor | None] | None], None]


def start() -> None:
    """Record this process, and those that it forks, as the environment says."""
    plan, hooks = Plan(**json.loads(os.environ[VARIABLE])), installed()
    attach = functools.partial(hooks.attach, plan, Models(), functools.partial(stop, plan, REFUSED))
    attach()
    dropout.switch_off(hooks.note_dropout)
    os.register_at_fork(after_in_child=attach)


@contextlib.contextmanager
def recording(plan: Plan, given: Given, refuse: Callable[[str], NoReturn]) -> Iterator[Finish]:
    """Record the declared step that the block calls. Yield ``Session.finish``, to be called when it has returned."""
    hooks = installed()
    with contextlib.ExitStack() as undo:
        undo.callback(hooks.detach)
        undo.callback(dropout.switch_off(hooks.note_dropout))
        hooks.attach(plan, Models(given), refuse)
        yield hooks.finish


@functools.cache
def installed() -> "Hooks":
    """Hook into torch, for good. Until a session is attached, torch works as before."""
    return Hooks()


class Hooks:
    """Each method that takes ``original`` stands in for that function of torch."""

    _session: Session
    _refuse: Callable[[str], NoReturn]

    def __init__(self) -> None:
        self._of_modules: dict[str, tuple[Any, Any]] = {}  # by attribute of nn.Module: torch's function, and ours
        self._wrapped: set[Any] = set()
        self.detach()
        for name, ours in (("__call__", self._call), ("__init__", self._made), ("__setstate__", self._made)):
            self._of_modules[name] = getattr(nn.Module, name), patching.replace(nn.Module, name, ours)
        for name in ("__init__", "__setstate__"):
            patching.replace(Optimizer, name, self._made_optimizer)
        for owner in (Optimizer, nn.Module):
            patching.replace(owner, "zero_grad", self._if_attached(self._zero_grad), uncompiled=True)
        for name in ("backward", "grad"):
            patching.replace(torch.autograd, name, self._if_attached(self._backward), uncompiled=True)
        patching.replace(torch.amp.GradScaler, "__init__", self._made_scaler)
        for package in (torch, torch.random):
            patching.replace(package, "set_rng_state", self._if_attached(self._set_random_state))
        patching.replace(torch, "compile", self._compile)
        engine = type("Engine", (torch._C._ImperativeEngine,), {})
        patching.replace(engine, "run_backward", self._if_attached(self._run_backward))
        torch.autograd.Variable._execution_engine = engine()
        megatron.watch()

    def attach(self, plan: Plan, models: Models, refuse: Callable[[str], NoReturn]) -> None:
        """Start a session. ``refuse`` is called with the reason if something cannot be recorded."""
        self.detach()
        self._models, self._refuse = models, refuse
        with self._recording():
            self._session = Session(plan, models)
        self._is_attached = True

    def detach(self) -> None:
        vars(self).pop("_session", None)  # which holds the weights
        self._is_attached, self._models, self._forwards = False, Models(), Forwards()
        self._thread: int | None = None  # which is in an outermost call
        self._names: list[str | None] = []  # of the modules that are being called
        self._is_paused = False  # during a backward, which may run a forward again, and during an optimizer's step

    def finish(self, gradients: Mapping[str, Tensor | None] | None) -> None:
        with self._recording():
            self._session.finish(gradients)

    def note_dropout(self, rate: float) -> None:
        if self._is_attached:
            self._session.note_dropout(rate)

    def _if_attached(self, ours: Any) -> Any:
        def either(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            return ours(original, *args, **kwargs) if self._is_attached else original(*args, **kwargs)

        return either

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        """Run the recorder's own work. If that fails, the run ends as one that cannot be judged, not as a crash."""
        try:
            with torch.no_grad():
                yield
        except (Refusal, OSError) as error:
            self._refuse(str(error))
        except Exception:
            self._refuse(f"the recorder failed, on torch {torch.__version__}:\n{traceback.format_exc()}")

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    # Modules

    def _made(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        if not torch.compiler.is_compiling():
            self._models.note_module(module)

    def _call(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not self._is_watching():
            return original(module, *args, **kwargs)
        if self._thread is None and next(module.parameters(), None) is None:  # such as a loss
            return original(module, *args, **kwargs)
        return self._watch(module, functools.partial(original, module), args, kwargs)

    def _is_watching(self) -> bool:
        is_ours = self._thread in (None, threading.get_ident())
        return self._is_attached and is_ours and not self._is_paused and torch.utils.data.get_worker_info() is None

    def _watch(self, caller: Any, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make the call of a module or of a compiled function, with the session and the step's sketches around it."""
        module, is_outermost = caller if isinstance(caller, nn.Module) else None, self._thread is None
        trains = torch.is_grad_enabled() and not (is_outermost and _infers_shapes())
        with self._recording():
            if is_outermost:
                batch = activations.main_input(args, kwargs)
                self._forwards = self._session.before_outermost_call(caller, batch, trains)
            name = self._models.module_names.get(module) if module is not None else None
            new_name = None if name in self._names[-1:] else name  # a wrapper has the name of what it wraps
            given = self._forwards.entering(new_name, args, kwargs)
        self._thread = threading.get_ident()
        self._names.append(name)
        try:
            result = call(*args, **kwargs)
        finally:
            self._names.pop()
            self._thread = None if is_outermost else self._thread
        with self._recording():
            self._forwards.leaving(module, new_name, given, result)
            if is_outermost:
                self._forwards.leaving_outermost(result, measures_noise=bool(self._session.plan.weight_rounding))
        return result

    # Compiled code runs as it would without the recorder, which sees only what goes in and comes out.

    @contextlib.contextmanager
    def _without_module_hooks(self) -> Iterator[None]:
        before = {name: getattr(nn.Module, name) for name in self._of_modules}
        for name, (original, ours) in self._of_modules.items():
            setattr(nn.Module, name, original if before[name] is ours else before[name])
        try:
            yield
        finally:
            for name, function in before.items():
                setattr(nn.Module, name, function)

    def _compile(self, original: Any, model: Any = None, **options: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(model, **options)
        with self._without_module_hooks():
            compiled = original(model, **options)
        if compiled is model or model is None or inspect.isclass(compiled):
            return compiled
        if isinstance(compiled, nn.Module):
            self._models.note_module(compiled)
            compiled.forward = patching.standing_for(compiled.forward, functools.partial(self._run_compiled, None))
            return compiled
        return patching.standing_for(compiled, functools.partial(self._run_compiled, getattr(model, "__self__", None)))

    def _run_compiled(self, owner: object, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return compiled(*args, **kwargs)

        def call(*args: Any, **kwargs: Any) -> Any:
            self._forwards.has_compiled_code = True
            with self._without_module_hooks():
                return compiled(*args, **kwargs)

        if self._thread is None and self._is_watching() and activations.main_input(args, kwargs) is not None:
            caller = next((one for one in (owner, *args) if isinstance(one, nn.Module)), compiled)
            if caller is not compiled or self._models.held():
                return self._watch(caller, call, args, kwargs)
        return call(*args, **kwargs)

    # Backward

    def _backward(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Stand in for ``backward`` and ``grad``. A call that is a part of a forward or of a backward is left alone."""
        call = inspect.signature(original).bind(*args, **kwargs)
        given = call.arguments
        if self._is_paused or _is_traced() or given.get("create_graph") or _infers_shapes() or _is_in_function():
            with self._paused():
                return original(*args, **kwargs)
        key = "tensors" if "tensors" in given else "outputs"
        roots = list(given[key]) if isinstance(given[key], list | tuple) else [given[key]]
        # A loss is a single number. Other roots, as in a pipeline's earlier stages, get a gradient that is scaled.
        gradients = given.get("grad_tensors", given.get("grad_outputs"))
        is_loss = [
            isinstance(root, Tensor)
            and root.numel() == 1
            and (len(roots) == 1 or not gradients or gradients[i] is None)
            for i, root in enumerate(roots)
        ]
        with self._in_backward(any(is_loss)) as factor:
            if factor != 1 and any(is_loss):
                with torch.enable_grad():
                    given[key] = [root * factor if it else root for root, it in zip(roots, is_loss, strict=True)]
            return original(*call.args, **call.kwargs)

    def _run_backward(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Stand in for autograd's engine, which Megatron calls by itself, with a gradient for each root."""
        gradients = kwargs.get("grad_tensors")
        if self._is_paused or gradients is None:
            return original(*args, **kwargs)
        is_loss = [gradient.numel() for gradient in gradients] == [1]
        with self._in_backward(is_loss) as factor:
            return original(*args, **kwargs | {"grad_tensors": (gradients[0] * factor,) if is_loss else gradients})

    @contextlib.contextmanager
    def _in_backward(self, is_of_a_loss: bool) -> Iterator[float]:
        """Yield what to multiply the loss's gradient by."""
        with self._recording():
            factor = self._session.before_backward(is_of_a_loss)
        with self._paused():
            yield factor
        with self._recording():
            self._session.after_backward()

    def _zero_grad(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._session.note_zero_grad()
        return original(*args, **kwargs)

    def _set_random_state(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._session.note_random_state_set()
        return original(*args, **kwargs)

    # Optimizers

    def _made_optimizer(self, original: Any, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        self._replace_once(optimizers.innermost_step(type(optimizer)), "step", self._step)  # before torch wraps it
        original(optimizer, *args, **kwargs)
        self._models.note_optimizer(optimizer)

    def _step(self, original: Any, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        if optimizers.delegates(optimizer) or getattr(optimizer, "found_inf", None):
            return original(optimizer, *args, **kwargs)
        if callable(kwargs.get("closure")):
            kwargs["closure"] = _called_ahead(kwargs["closure"])
        elif args and callable(args[0]):
            args = (_called_ahead(args[0]), *args[1:])
        with self._recording():
            stepping = self._session.before_optimizer(optimizer)
            watch = optimizers.Watch([tensor.grad for tensor, _ in stepping or () if tensor.grad is not None])
        with self._paused(), watch:
            result = original(optimizer, *args, **kwargs)
        if stepping is not None:
            with self._recording():
                self._session.after_optimizer(stepping, watch)
        return result

    def _replace_once(self, owner: type, name: str, ours: Any) -> None:
        function = inspect.unwrap(getattr(owner, name))
        if function not in self._wrapped:
            self._wrapped.add(function)
            patching.replace(owner, name, self._if_attached(ours), uncompiled=True)

    # Loss scalers

    def _made_scaler(self, original: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        if self._is_attached and getattr(scaler, "_init_scale", None) == _DEFAULT_LOSS_SCALE:
            scaler._init_scale = _LOSS_SCALE
        for name, ours in (("scale", self._scale), ("unscale_", self._unscale), ("step", self._scaled_step)):
            self._replace_once(next(base for base in type(scaler).__mro__ if name in vars(base)), name, ours)

    def _scale(self, original: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if scaler.is_enabled():
            self._session.note_scaler()
        return original(scaler, *args, **kwargs)

    def _unscale(self, original: Any, scaler: Any, optimizer: Optimizer) -> None:
        original(scaler, optimizer)
        with self._recording():
            self._session.after_unscaling(optimizer)

    def _scaled_step(self, original: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(scaler, *args, **kwargs)
        if scaler.is_enabled():
            self._session.note_overflow_unless_stepped()
        return result


def _called_ahead(closure: Callable[[], Any]) -> Callable[[], Any]:
    """Run an optimizer's closure now, so that the gradients exist. Return one whose first call gives that result."""
    with torch.enable_grad():
        results = [closure()]
    return lambda: results.pop() if results else closure()


def _callers() -> Iterator[tuple[str, str]]:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        yield frame.f_code.co_filename, frame.f_code.co_name


def _is_traced() -> bool:
    """Return whether a graph is being made, by the compiler or as for FlexAttention. A factor would stay in it."""
    proxy = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    return proxy is not None or torch._guards.TracingContext.try_get() is not None


def _infers_shapes() -> bool:
    """Return whether one of torch's pipeline stages is running its module only to learn the shapes."""
    return any(name.endswith("_inference") and file.endswith("pipelining/stage.py") for file, name in _callers())


def _is_in_function() -> bool:
    """Return whether an autograd Function's forward is running. A fused loss may take gradients there."""
    return any(name == "apply" and file.endswith("torch/autograd/function.py") for file, name in _callers())
