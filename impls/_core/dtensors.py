"""Unwrapping the DTensors that tensor parallelism makes of logits, heads and hidden states."""

from typing import NamedTuple, overload

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, get_process_group_ranks
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate, Shard

from impls._core.first_order import no_double_backward
from impls._core.groups import GroupArgument
from impls.kernels import torch_internals
from impls.kernels.torch_internals import StridedShard

_TP_NAMES = ("tp", "tensor", "tensor_parallel", "model", "model_parallel", "mp")


class Classes(NamedTuple):
    """This rank's shard of the classes, with the group that shards them, its first class, and their total number."""

    local: Tensor
    group: GroupArgument
    start: int | None
    total: int | None


def weight_shard(
    name: str, weight: Tensor, hidden: Tensor, group: GroupArgument, start: int | None, total: int | None
) -> Classes:
    """Return this rank's rows of a head's weight, ``[width, D]``, and where they lie among the classes.

    FSDP2's shard of a weight is placed as a tensor-parallel one is, but its ranks hold different tokens. So a DTensor's
    own group is taken only if it cannot be FSDP2's, or if ``hidden`` is a DTensor on the same mesh.
    """
    classes = class_shard(name, weight, group, start, total, axis=0)
    if not isinstance(weight, DTensor):
        return classes
    is_vouched_for = isinstance(group, ProcessGroup) or (
        isinstance(hidden, DTensor) and hidden.device_mesh == weight.device_mesh
    )
    if _may_be_fsdps_shard(weight, is_vouched_for):
        raise ValueError(
            f"{name} is a DTensor that may be FSDP's shard, whose ranks hold different tokens. Under FSDP, call the "
            "loss inside the forward of the module that owns the head. If it is tensor-parallel, pass its group as "
            "group=, or name its mesh dimension 'tp'"
        )
    return classes


def _may_be_fsdps_shard(weight: DTensor, is_vouched_for: bool) -> bool:
    if isinstance(weight, torch.nn.Parameter) and not torch.compiler.is_compiling():
        return torch_internals.is_fsdps_shard(weight)
    # A cast, a detached or a traced tensor does not show which parameter it came from.
    mesh, names = weight.device_mesh, weight.device_mesh.mesh_dim_names
    sharded = [dim for dim, placement in enumerate(weight.placements) if not placement.is_replicate()]
    unknown = [dim for dim in sharded if mesh.size(dim) > 1 and not (names and names[dim].lower() in _TP_NAMES)]
    return len(unknown) > 0 and not is_vouched_for and _has_used_fsdp()


@torch_internals.run_while_tracing
def _has_used_fsdp() -> bool:
    """Return whether this process has called ``fully_shard``, which makes a subclass for each kind of module."""
    return len(FSDPModule.__subclasses__()) > 0


def class_shard(
    name: str, tensor: Tensor, group: GroupArgument, start: int | None, total: int | None, axis: int = -1
) -> Classes:
    """Return this rank's shard of a tensor whose classes are on ``axis``, and where that shard lies.

    For a plain tensor, ``group``, ``start`` and ``total`` are returned as given. A DTensor supplies its own, and it is
    an error to pass a group or a start that contradicts them.
    """
    if not isinstance(tensor, DTensor):
        return Classes(tensor, group, start, total)
    mesh, axis = tensor.device_mesh, axis % tensor.ndim
    split = [dim for dim, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    if split and (len(split) > 1 or not _splits_classes(tensor, split[0], axis)):
        raise ValueError(
            f"{name} is a DTensor placed as {tensor.placements} on {mesh}, but only its classes may be sharded, by one "
            "tensor-parallel dimension. Under FSDP, call the loss inside the forward of the module that owns the head"
        )
    own_group, own_start, classes = None, 0, tensor.shape[axis]
    if split:
        own_group, chunk = mesh.get_group(split[0]), -(-classes // mesh.size(split[0]))
        own_start = min(classes, mesh.get_local_rank(split[0]) * chunk)
    if isinstance(group, ProcessGroup) and (
        own_group is None or get_process_group_ranks(group) != get_process_group_ranks(own_group)
    ):
        raise ValueError(f"{name} is a DTensor that is not sharded over the group that was passed: leave group out")
    if start is not None and start != own_start:
        raise ValueError(f"{name} is a DTensor whose shard starts at {own_start}, not {start}: leave vocab_start out")
    return Classes(no_double_backward(tensor).to_local(), own_group, own_start, classes if total is None else total)


def _splits_classes(tensor: DTensor, dim: int, axis: int) -> bool:
    """Return whether mesh dimension ``dim`` gives each rank a range of ``axis``, and is not named as data-parallel."""
    placement, names = tensor.placements[dim], tensor.device_mesh.mesh_dim_names
    is_a_range = isinstance(placement, Shard) and not isinstance(placement, StridedShard) and placement.dim == axis
    return is_a_range and not (names and "dp" in names[dim].lower())


def bias_shard(bias: Tensor | None, weight: Tensor) -> Tensor | None:
    """Return this rank's part of a DTensor bias, sharded as the weight is. Any other bias is returned as it is."""
    if not isinstance(bias, DTensor) or not isinstance(weight, DTensor):
        return bias
    return no_double_backward(bias).redistribute(weight.device_mesh, weight.placements).to_local()


@overload
def replicated(tensor: Tensor) -> Tensor: ...
@overload
def replicated(tensor: None) -> None: ...
def replicated(tensor: Tensor | None) -> Tensor | None:
    """Return a DTensor's full value as a plain tensor, gathering it if it is sharded, or a plain tensor as it is."""
    if not isinstance(tensor, DTensor):
        return tensor
    return no_double_backward(tensor).redistribute(placements=[Replicate()] * tensor.device_mesh.ndim).to_local()
