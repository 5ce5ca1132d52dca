"""The mesh layout's arguments: device meshes, and DTensors around the ranks' parts."""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from conformance.cases.case import Case


def make_mesh(case: Case, device: torch.device) -> DeviceMesh:
    """The mesh of this rank's group. Every rank of the world must call it."""
    names = tuple(case.mesh)
    ranks = torch.tensor(case.grouping.members).view(-1, *case.mesh.values())
    if len(ranks) == 1:
        return DeviceMesh(device.type, ranks[0], mesh_dim_names=names)
    return DeviceMesh(device.type, ranks, mesh_dim_names=("replica", *names))[names]


def sharded_axes(
    ndim: int, names: tuple[str, ...], sharding: frozenset[str], class_axis: int | None
) -> list[int | None]:
    """By mesh dimension: dp shards the first token axis, sp the second, and tp the classes."""
    token_axes = [axis for axis in range(ndim) if axis != class_axis]
    axes = dict(zip(("dp", "sp"), token_axes, strict=False)) | {"tp": class_axis}
    return [axes.get(name) if name in sharding else None for name in names]


def wrap(
    local: Tensor, shape: torch.Size, mesh: DeviceMesh, sharding: frozenset[str], class_axis: int | None
) -> DTensor:
    axes = sharded_axes(local.ndim, mesh.mesh_dim_names or (), sharding, class_axis)
    placements = [Replicate() if axis is None else Shard(axis) for axis in axes]
    # The whole tensor's axes lie in memory in the order in which the part's do.
    order = (
        range(local.ndim)
        if local.is_contiguous()
        else sorted(range(local.ndim), key=lambda axis: -local.stride()[axis])
    )
    stride = torch.empty_permuted(shape, list(order), device="meta").stride()
    return DTensor.from_local(local, mesh, placements, run_check=False, shape=shape, stride=stride)
