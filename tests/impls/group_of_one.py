"""The losses with their collectives kept in a group of one rank, so that a single GPU sends them through NCCL.

``impls`` drops such a group, which has nothing to exchange. This undoes that from outside.
"""

import contextlib
import functools
from unittest import mock

from torch.distributed import ProcessGroup
from torch.distributed.tensor import Shard

import conformance
from conformance import adapters
from conformance.adapters import ours
from impls import mesh
from impls._core import groups

_resolve, _roles = groups.resolve, mesh._roles


def _resolve_keeping(group):
    return (group,) if isinstance(group, ProcessGroup) else _resolve(group)


def _roles_keeping(device_mesh, placements, dim, width):
    if device_mesh.size() > 1:
        return _roles(device_mesh, placements, dim, width)
    class_groups, token_groups = [], []
    for index, placement in enumerate(placements):
        if isinstance(placement, Shard):
            (class_groups if placement.dim == dim else token_groups).append(device_mesh.get_group(index))
    return class_groups, token_groups, 0, True


@contextlib.contextmanager
def keeping_collectives(shard=None):
    with mock.patch.object(groups, "resolve", _resolve_keeping), mock.patch.object(mesh, "_roles", _roles_keeping):
        yield


def _declare(name):
    function, declaration = ours.LOSSES[name.removeprefix("impls-").replace("-", "_")]
    declare = conformance.adapter(
        name=f"{name}-in-a-group", context=keeping_collectives, cpu_env={"TRITON_INTERPRET": "1"}, **declaration
    )
    return declare(functools.partial(function, backend="triton"))


# The JSD is not among the defaults, but has a second all-gather.
for _name in [*(entry.name for entry in adapters.lookup("impls")), "impls-jsd"]:
    globals()[_name.replace("-", "_")] = _declare(_name)
