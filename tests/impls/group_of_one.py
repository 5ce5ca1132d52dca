"""The losses with their collectives kept in a group of one rank, so that a single GPU sends them through NCCL.

``impls`` drops such a group, which has nothing to exchange. This undoes that from outside.
"""

import contextlib
import dataclasses
import functools
import itertools
import pkgutil
from unittest import mock

from torch.distributed import ProcessGroup
from torch.distributed.tensor import Shard

import conformance
from conformance import adapters
from conformance.adapters import ours
from impls import mesh
from impls._core import groups
from impls.kernels.options import DIVERGENCES
from impls.kernels.top_k_interface import KINDS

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


def _in_a_group(name, adapter):
    """Give the module an adapter ``impls_NAME`` that keeps its collectives."""
    kept = dataclasses.replace(adapter, name=f"impls-{name}-in-a-group", context=keeping_collectives)
    globals()[f"impls_{name}".replace("-", "_")] = kept


def _divergence(*choices):
    function, declaration = ours.distilling(*choices)
    declare = conformance.adapter(name="-".join(choices), cpu_env={"TRITON_INTERPRET": "1"}, **declaration)
    return declare(functools.partial(function, backend="triton"))


# Every named loss and step, on Triton where it takes a back end.
_targets = {entry.name: entry.target for entry in adapters.BUILT_IN if entry.name.startswith("impls-")}
for _name, _target in _targets.items():
    if not _name.endswith(("-torch", "-native", "-triton")):
        _in_a_group(_name.removeprefix("impls-"), pkgutil.resolve_name(_targets.get(f"{_name}-triton", _target)))

# The divergences that have no name.
_in_a_group("soft_cross_entropy", _divergence("vocab", "soft_cross_entropy"))
for _divergence_name, _kind in itertools.product(DIVERGENCES, KINDS):
    if (_divergence_name, _kind) != ("forward_kl", "tail"):
        _in_a_group(f"top_k_{_kind}_{_divergence_name}", _divergence("vocab", _divergence_name, _kind))
for _divergence_name in DIVERGENCES:
    if _divergence_name != "forward_kl":
        _in_a_group(f"linear_{_divergence_name}", _divergence("linear", _divergence_name))
