"""All that needs a private API of torch. Each name here exists from torch 2.8 on."""

import functools
import operator
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed._composable_state import _get_module_state, _module_state_mapping
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.tensor.placement_types import _StridedShard

StridedShard = _StridedShard  # FSDP's placement over tensor parallelism; in torch 2.8, a kind of Shard
group_named: Callable[..., ProcessGroup] = _resolve_process_group  # an op can take a group's name, but not the group

_keys_of = torch._C._dispatch_keys
_keys_switched_on = torch._C._dispatch_tls_local_include_set

# The dispatch keys that change nothing about what a tensor's memory means.
_HARMLESS = "CPU CUDA AutogradCPU AutogradCUDA AutocastCPU AutocastCUDA ADInplaceOrView BackendSelect"
_OTHER_KEYS = ~functools.reduce(
    operator.or_, (torch._C.DispatchKeySet(torch._C._dispatch_key_parse(name)).raw_repr() for name in _HARMLESS.split())
)


def is_plain(tensor: Tensor) -> bool:
    """Whether its values are just what its memory holds: it is no wrapper, lazy view, or stand-in."""
    return not _keys_of(tensor).raw_repr() & _OTHER_KEYS


def are_plain(tensors: Iterable[Tensor | None]) -> bool:
    """Whether all are plain, and no dispatch mode or transform, such as ``vmap``, wants to see every op."""
    keys = _keys_switched_on().raw_repr()
    for tensor in tensors:
        if tensor is not None:
            keys |= _keys_of(tensor).raw_repr()
    return not keys & _OTHER_KEYS


def is_last_backward() -> bool:
    """Inside a backward: whether the graph is freed after it, so that nothing will read a saved tensor again."""
    return not torch._C._autograd._get_current_graph_task_keep_graph()


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """Its ``apply`` without the Python around it, which only serves transforms: for tensors that ``are_plain``."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def run_while_tracing(function: Callable[[], None]) -> Callable[[], None]:
    """Make the compiler call it and not trace it: ``assume_constant_result``, less the seconds of importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_fsdps_shard(parameter: Tensor) -> bool:
    """Whether FSDP2 holds it as its shard of a parameter, which it does outside its module's forward."""
    for module in list(_module_state_mapping):
        state = _get_module_state(module)
        groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
        if any(each.sharded_param is parameter for group in groups for each in getattr(group, "fsdp_params", ())):
            return True
    return False


def has_own_hooks(module: torch.nn.Module) -> bool:
    """Whether a call does more than its class's ``forward`` and what tensor parallelism adds."""
    hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    return "forward" in vars(module) or any(not getattr(hook, "__module__", "").startswith("torch.") for hook in hooks)
