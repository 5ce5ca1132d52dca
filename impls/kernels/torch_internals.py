"""Every use of a private API of torch in ``impls``. Each name here exists from torch 2.8 on."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed._composable_state import _get_module_state, _module_state_mapping
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.tensor.placement_types import _StridedShard

StridedShard = _StridedShard  # FSDP's placement over tensor parallelism; in torch 2.8, a kind of Shard
group_named: Callable[..., ProcessGroup] = _resolve_process_group  # an op can take a group's name, but not the group

_Tensor = TypeVar("_Tensor", bound=Tensor)
_Function = TypeVar("_Function", bound=Callable[..., Any])

_keys_of = torch._C._dispatch_keys
_keys_switched_on = torch._C._dispatch_tls_local_include_set

# The dispatch keys that change nothing about what a tensor's memory means.
_HARMLESS = "CPU CUDA AutogradCPU AutogradCUDA AutocastCPU AutocastCUDA ADInplaceOrView BackendSelect"
_OTHER_KEYS = ~functools.reduce(
    operator.or_, (torch._C.DispatchKeySet(torch._C._dispatch_key_parse(name)).raw_repr() for name in _HARMLESS.split())
)


def is_plain(tensor: Tensor) -> bool:
    """Return whether a tensor's memory holds its values, so that it is no subclass wrapper, lazy view or fake."""
    return not _keys_of(tensor).raw_repr() & _OTHER_KEYS


def are_plain(tensors: Iterable[Tensor | None]) -> bool:
    """Return whether all the tensors are plain, and no dispatch mode or transform such as ``vmap`` is active."""
    keys = _keys_switched_on().raw_repr()
    for tensor in tensors:
        if tensor is not None:
            keys |= _keys_of(tensor).raw_repr()
    return not keys & _OTHER_KEYS


def is_last_backward() -> bool:
    """Return whether the running backward frees the graph, so that its saved tensors may be overwritten."""
    return not torch._C._autograd._get_current_graph_task_keep_graph()


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """Return the function's C++ ``apply``, without the Python wrapper for transforms. Use it on plain tensors only."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def run_while_tracing(function: _Function) -> _Function:
    """Make the compiler call ``function``, not trace it: ``assume_constant_result``, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_fsdps_shard(parameter: Tensor) -> bool:
    """Return whether this is FSDP2's shard of a parameter, which a module holds outside its own forward."""
    for module in list(_module_state_mapping):
        groups = _fsdp_parameter_groups(module)
        if any(each.sharded_param is parameter for group in groups for each in getattr(group, "fsdp_params", ())):
            return True
    return False


def fsdp_reshards_after_forward(module: Any) -> bool:
    """Say whether FSDP2 frees the parameters of this ``fully_shard`` module as soon as its forward ends."""
    return any(group._reshard_after_forward for group in _fsdp_parameter_groups(module))


def _fsdp_parameter_groups(module: torch.nn.Module) -> list[Any]:
    state = _get_module_state(module)
    groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
    return [group for group in groups if group is not None]


def is_fsdps_hook(hook: object) -> bool:
    """Return whether ``hook`` is the one that FSDP2 puts on a module's outputs, which never reads the gradient."""
    return type(getattr(hook, "__self__", None)).__module__.startswith("torch.distributed.fsdp._fully_shard")


def is_data_parallel_replica(module: torch.nn.Module) -> bool:
    return vars(module).get("_is_replica", False)


def tensor_without_memory(kind: type[_Tensor], shape: torch.Size, dtype: torch.dtype, device: torch.device) -> _Tensor:
    """Make an instance of a subclass whose ``__torch_dispatch__`` supplies the values."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def hook_the_tensor_itself(tensor: Tensor, hook: Callable[[Tensor], Tensor]) -> object:
    """Call ``register_hook`` without a subclass's ``__torch_function__``."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.register_hook(hook)


@contextlib.contextmanager
def above_autograd() -> Iterator[None]:
    """Inside ``__torch_dispatch__``, let autograd record operations again."""
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, torch.is_inference_mode_enabled()),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
    ):
        yield


def asks_for_a_views_base(attribute: str) -> bool:
    return attribute == "_base"


def was_written_to(tensor: Tensor) -> bool:
    """Return whether an in-place operation has changed ``tensor``, or a view of it, since it was made."""
    return tensor._version > 0


def never_traced(function: _Function) -> _Function:
    """Wrap ``function`` as ``torch.compiler.disable`` does, but import Dynamo only when it is called."""
    return cast(_Function, torch._disable_dynamo(function))


def assert_async(condition: Tensor, message: str) -> None:
    """Assert a 0-d ``condition`` where it is computed: on a GPU, with no host sync, or when a compiled graph runs."""
    torch._assert_async(condition, message)
