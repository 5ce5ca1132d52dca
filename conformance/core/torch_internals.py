"""Everything that the suite needs of torch beyond its public API, with the differences between releases.

Each rank first runs ``instruments.self_test``, so that a change in these private APIs is not blamed on the loss.
"""

import contextlib
import functools
import importlib.resources
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.utils._device
import yaml
from torch import Tensor
from torch.distributed import distributed_c10d
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]

Arguments = dict[str, Any]
_KEYS = torch._C.DispatchKey
_REDUCTIONS = {value.value: name for name, value in dist.ReduceOp.RedOpType.__members__.items()}


@contextlib.contextmanager
def replaced(owner: object, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Replace ``owner.name`` by ``wrap(owner.name)`` during the block."""
    before = vars(owner)[name]
    setattr(owner, name, wrap(getattr(owner, name)))
    try:
        yield
    finally:
        setattr(owner, name, before)


# The dispatcher


@contextlib.contextmanager
def intercepted(namespace: str, names: list[str], handler: Callable[[Any, Arguments, Any], Any]) -> Iterator[None]:
    """Route the named ops, if they exist, to ``handler(op, arguments, proceed)``; ``proceed()`` runs the real op.

    Every op passes the BackendSelect key, which only factories use. A kernel there sees calls from custom ops, other
    threads and compiled code, all of which a ``TorchDispatchMode`` would miss, and it leaves ``torch.compile`` on.
    """

    def kernel(op: Any, keys: Any, *values: Any, **keywords: Any) -> Any:
        proceed = functools.partial(op.redispatch, keys.remove(_KEYS.BackendSelect), *values, **keywords)
        return handler(op, named_arguments(op, values, keywords), proceed)

    library, ops = torch.library.Library(namespace, "IMPL"), getattr(torch.ops, namespace)
    try:
        for name in names:
            packet, _, overload = name.partition(".")
            if (op := getattr(getattr(ops, packet, None), overload or "default", None)) is not None:
                library.impl(name, functools.partial(kernel, op), "BackendSelect", with_keyset=True)
        yield
    finally:
        library._destroy()


def named_arguments(op: Any, values: tuple[Any, ...], keywords: Arguments) -> Arguments:
    """Return the positional and keyword arguments of a call of ``op``, keyed by their names in its schema."""
    return dict(zip(_argument_names(op), values, strict=False)) | keywords


@functools.cache
def _argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


@functools.cache
def written_arguments(op: Any) -> list[str]:
    """Return the names of the arguments that the op writes to."""
    return [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]


@functools.cache
def op_name(op: Any) -> str:
    """Return the op's name without its namespace or overload, such as "add_"."""
    return op._schema.name.partition("::")[2]


@functools.cache
def _declarations() -> dict[str, Arguments]:
    """Return torch's own declaration of each ATen op, by name and overload. Reading them takes half a second."""
    file = importlib.resources.files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    return {entry["func"].partition("(")[0]: entry for entry in yaml.load(file.read_bytes(), yaml.CSafeLoader)}


def _declaration(op: Any) -> Arguments:
    return _declarations().get(op.name().removeprefix("aten::"), {})


def _has_cuda_kernel(declared: Arguments) -> bool:
    keys = {key.strip() for listed in declared.get("dispatch", {}) for key in listed.split(",")}
    return "CUDA" in keys or "structured_delegate" in declared or "ufunc_inner_loop" in declared


@functools.cache
def device_checked_arguments(op: Any) -> list[str]:
    """Return the arguments whose devices torch compares before it calls this op's CUDA kernel."""
    declared = _declaration(op)
    if declared.get("device_check") == "NoCheck" or not _has_cuda_kernel(declared):
        return []
    return [each.name for each in op._schema.arguments if each.is_out or not each.kwarg_only]


def is_composite(op: Any) -> bool:
    """Return whether this ATen op is implemented by calling other ops, on both CUDA and the CPU."""
    declared = _declaration(op)
    return bool(declared) and not _has_cuda_kernel(declared) and "CPU" not in str(declared.get("dispatch"))


def run_body(op: Any, modes: tuple[Any, ...], values: tuple[Any, ...], keywords: Arguments) -> Any:
    """From within a dispatch mode, run a custom op's CPU kernel so that ``modes`` see what it does."""
    if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CPU"):
        return op(*values, **keywords)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch._C._EnableTorchFunction())
        stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(_KEYS.Python, False))
        for mode in modes:
            stack.enter_context(mode)
        return op.redispatch(torch._C.DispatchKeySet(_KEYS.CPU), *values, **keywords)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide what happens inside from all function and dispatch modes."""
    with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
        yield


def kept_in_backward(mode: Any) -> contextlib.AbstractContextManager[None]:
    """Keep a function mode active during ``backward()``.

    Torch turns a mode off inside any call that the mode handles, so it would otherwise miss all that backward runs.
    """

    def wrap(run: Any) -> Any:
        def run_with_mode(*values: Any, **keywords: Any) -> Any:
            active = mode in torch.overrides._get_current_function_mode_stack()
            with contextlib.nullcontext() if active else mode:
                return run(*values, **keywords)

        return run_with_mode

    return replaced(torch.autograd, "_engine_run_backward", wrap)


def device_in_context() -> torch.device | None:
    """Return the device of an enclosing ``with torch.device(...)``, or None."""
    return torch.utils._device.CURRENT_DEVICE


def is_wrapper_type(kind: type) -> bool:
    """Return whether this tensor subclass wraps other tensors, as DTensor does."""
    return hasattr(kind, "__tensor_flatten__")


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """Return the storage of a tensor, or of the one inside a wrapper such as DTensor; None if it has no real memory."""
    with torch._C.DisableTorchFunction():
        while hasattr(tensor, "__tensor_flatten__"):
            tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
        storage = tensor.untyped_storage() if torch._C._has_storage(tensor) else None
        return None if storage is None or storage.device.type == "meta" else storage


# Collectives


def group_of(boxed: Any) -> dist.ProcessGroup:
    """Return the ``ProcessGroup`` inside the boxed argument of a c10d op."""
    return dist.ProcessGroup.unbox(boxed)


def named_group(name: Any) -> dist.ProcessGroup:
    """Return the group of a functional collective, which may be given by name, as itself, or boxed."""
    if isinstance(name, str):
        return distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]
    return name if isinstance(name, dist.ProcessGroup) else group_of(name)


def work_of(result: Any) -> dist.Work:
    """Return the ``Work`` handle in a c10d op's result."""
    return dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)


def reduction_of(boxed: Any) -> str | None:
    """Return the name of a c10d op's reduction, such as "SUM", or None on torch 2.8, which does not expose it."""
    return _REDUCTIONS[boxed.op()] if boxed._has_method("op") else None


def premul_factor(reduction: dist.ReduceOp) -> float | Tensor:
    return reduction.__getstate__()[1]  # type: ignore[index]


def on_new_group(notice: Callable[[Any, str | None], None]) -> contextlib.AbstractContextManager[None]:
    """Call ``notice(group, backend)`` for each group that is made, with the back end that was asked for."""

    def wrap(make: Any) -> Any:
        def new_group(ranks: Any = None, timeout: Any = None, backend: Any = None, *rest: Any, **keywords: Any) -> Any:
            group = make(ranks, timeout, backend, *rest, **keywords)
            notice(group, backend)
            return group

        return new_group

    return replaced(distributed_c10d, "_new_group_with_tag", wrap)


def on_lazy_wait(notice: Callable[[Tensor], None]) -> contextlib.AbstractContextManager[None]:
    """Call ``notice(result)`` for each result of a functional collective that will wait by itself when it is used."""

    def wrap(make: Any) -> Any:
        def new(kind: Any, result: Tensor) -> Any:
            notice(result)
            return make(kind, result)

        return staticmethod(new)

    return replaced(AsyncCollectiveTensor, "__new__", wrap)


def finished(tensor: Tensor) -> Tensor:
    """Wait for the result of a functional collective and return it. Return any other tensor unchanged."""
    return tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor


# The compiler


def lift_recompile_limit() -> None:
    """Raise Dynamo's recompile limits, past which a compiled loss would raise, or run eagerly and go unchecked."""
    for name in ("recompile_limit", "accumulated_recompile_limit"):
        # Set the default, since an assignment holds only for this thread, and CUDA's backward runs on another.
        torch._dynamo.config._config[name].default = 1 << 20  # type: ignore[attr-defined]


def counting_backend(name: str, count: Callable[[], None]) -> Callable[..., Any]:
    """Wrap the ``torch.compile`` back end ``name`` so that it calls ``count`` for each graph that it compiles."""
    # The usual partitioner imports Inductor, which takes longer than compiling a loss does.
    name = "aot_eager_default_partitioner" if name == "aot_eager" else name

    def backend(graph: Any, inputs: Any) -> Any:
        count()
        return torch._dynamo.lookup_backend(name)(graph, inputs)

    return backend


def keep_the_gpu_busy(cycles: int) -> None:
    """Queue a kernel that spins for this many clock cycles, and touches no memory."""
    torch.cuda._sleep(cycles)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply ``function`` to everything inside nested dicts, lists and tuples, and keep their structure."""
    return torch.utils._pytree.tree_map(function, tree)
