"""Unwrapping the DTensors that tensor parallelism makes of logits, heads and hidden states."""

from types import EllipsisType
from typing import NamedTuple, cast, overload

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, get_process_group_ranks
from torch.distributed.tensor import DTensor, Replicate, Shard

from impls._core import first_order
from impls.kernels import torch_internals
from impls.kernels.torch_internals import StridedShard


class Classes(NamedTuple):
    """This rank's shard of the classes, with the group that shards them, its first class, and their total number."""

    local: Tensor
    group: ProcessGroup | None
    start: int | None
    total: int | None


def class_shard(
    name: str, tensor: Tensor, axis: int, group: ProcessGroup | None, start: int | None, total: int | None
) -> Classes:
    """Return this rank's shard of a tensor whose classes are on ``axis``, and where that shard lies.

    For a plain tensor, ``group``, ``start`` and ``total`` are returned as given. A DTensor supplies its own, and it is
    an error to pass a group or a start that contradicts them.
    """
    if not isinstance(tensor, DTensor):
        return Classes(tensor, group, start, total)
    mesh, axis = tensor.device_mesh, axis % tensor.ndim
    split = [dim for dim, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    if split and (len(split) > 1 or not _is_tensor_parallel(tensor, split[0], axis)):
        raise ValueError(
            f"{name} is a DTensor placed as {tensor.placements} on {mesh}, but only its classes may be sharded, by one "
            "tensor-parallel dimension. Under FSDP, call the loss inside the forward of the module that owns the head"
        )
    own_group, own_start, classes = None, 0, tensor.shape[axis]
    if split:
        own_group, chunk = mesh.get_group(split[0]), -(-classes // mesh.size(split[0]))
        own_start = min(classes, mesh.get_local_rank(split[0]) * chunk)
    if group is not None and (
        own_group is None or get_process_group_ranks(group) != get_process_group_ranks(own_group)
    ):
        raise ValueError(f"{name} is a DTensor that is not sharded over the group that was passed: leave group out")
    if start is not None and start != own_start:
        raise ValueError(f"{name} is a DTensor whose shard starts at {own_start}, not {start}: leave vocab_start out")
    return Classes(_first_order(tensor).to_local(), own_group, own_start, classes if total is None else total)


def logits_shard(
    name: str, logits: Tensor, group: ProcessGroup | EllipsisType | None, start: int | None, total: int | None
) -> tuple[Tensor, ProcessGroup | EllipsisType | None, int | None, int | None]:
    """Return this rank's logits ``[..., width]``, group, first class and class count. ``group`` may be ``...``."""
    if not isinstance(logits, DTensor):
        return logits, group, start, total
    return class_shard(name, logits, -1, None if group is ... else group, start, total)


def _is_tensor_parallel(tensor: DTensor, dim: int, axis: int) -> bool:
    """Return whether mesh dimension ``dim`` splits ``axis`` for tensor parallelism, and not for FSDP.

    FSDP's shard of a weight has the same placement, but its ranks hold different tokens, so the loss would be wrong.
    """
    if not torch.compiler.is_compiling() and torch_internals.is_fsdps_shard(tensor):
        return False
    placement, names = tensor.placements[dim], tensor.device_mesh.mesh_dim_names
    is_a_range = isinstance(placement, Shard) and not isinstance(placement, StridedShard) and placement.dim == axis
    return is_a_range and not (names and "dp" in names[dim].lower())


def bias_shard(bias: Tensor | None, weight: Tensor) -> Tensor | None:
    """Return this rank's part of a DTensor bias, sharded as the weight is. Any other bias is returned as it is."""
    if not isinstance(bias, DTensor) or not isinstance(weight, DTensor):
        return bias
    return _first_order(bias).redistribute(weight.device_mesh, weight.placements).to_local()


@overload
def replicated(tensor: Tensor) -> Tensor: ...
@overload
def replicated(tensor: None) -> None: ...
def replicated(tensor: Tensor | None) -> Tensor | None:
    """Return a DTensor's full value as a plain tensor, gathering it if it is sharded, or a plain tensor as it is."""
    if not isinstance(tensor, DTensor):
        return tensor
    return _first_order(tensor).redistribute(placements=[Replicate()] * tensor.device_mesh.ndim).to_local()


def _first_order(tensor: DTensor) -> DTensor:
    """Return ``tensor`` with a guard that raises on a second derivative.

    The loss's own guard is not enough, since ``to_local`` may cut the graph before it.
    """
    return cast(DTensor, first_order.no_double_backward(tensor))
