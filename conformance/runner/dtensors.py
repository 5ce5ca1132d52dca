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


def wrap(
    local: Tensor, shape: torch.Size, mesh: DeviceMesh, sharding: frozenset[str], class_axis: int | None
) -> DTensor:
    """dp shards the first token axis, sp the second, and tp the classes."""
    token_axes = [axis for axis in range(local.ndim) if axis != class_axis]
    axes = dict(zip(("dp", "sp"), token_axes, strict=False)) | {"tp": class_axis}
    placements = [
        Replicate() if name not in sharding or (axis := axes.get(name)) is None else Shard(axis)
        for name in mesh.mesh_dim_names or ()
    ]
    # The whole tensor's axes lie in memory in the order in which the part's do.
    order = (
        range(local.ndim)
        if local.is_contiguous()
        else sorted(range(local.ndim), key=lambda axis: -local.stride()[axis])
    )
    stride = torch.empty_permuted(shape, list(order), device="meta").stride()
    return DTensor.from_local(local, mesh, placements, run_check=False, shape=shape, stride=stride)
