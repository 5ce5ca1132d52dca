"""All that needs a private API of torch. Each name here exists from torch 2.8 on."""

import functools
import operator

import torch
from torch import Tensor
from torch.distributed.tensor.placement_types import _StridedShard

StridedShard = _StridedShard  # FSDP's placement over tensor parallelism; in torch 2.8, a kind of Shard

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


def is_intercepted() -> bool:
    """Whether a dispatch mode or a transform, such as ``vmap``, wants to see every op."""
    return bool(_keys_switched_on().raw_repr() & _OTHER_KEYS)
