"""DTensors on a mesh: dp shards the first token axis, sp the second, and tp the classes."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed import tensor as dtensor

from conformance.core.declaration import Shard
from conformance.core.wording import kind_of
from conformance.losses.cases.case import Case, Partition
from conformance.losses.cases.choices import MeshPlacement
from conformance.losses.cases.problem import Family, Problem, edition, family
from conformance.losses.cases.table import SMOOTH, WATCHED, WEIGH
from conformance.losses.cases.tensors import PER_LOGIT, Spec
from conformance.losses.declaration import MESH_DIMS, Adapter, chunk_sizes
from conformance.losses.layouts import splitting
from conformance.losses.layouts.base import ALL, Holding, Layout, Malformed, Region, whole_shape

TOKEN_DIMS = ("dp", "sp")
ORDERS = ("tp_first", "column_major")  # "column_major" differs only if two dimensions have several ranks
_SOME: dict[str, Any] = {"ignored": "some", "optional": True, "options": SMOOTH}

FAMILIES = edition(
    1,
    family("soft_labels", "fp32 bf16", targets="soft", tags=WATCHED),
    family("soft_labels_options", targets="soft", options=SMOOTH | WEIGH, reduction="mean", split="ragged",
           optional=True),
    family("soft_labels_1000", "", targets="soft", scale=1000.0),
    family("classes_second", options={"dim": 1}),
    family("classes_first", options={"dim": 0}, reduction="mean"),
    slow_network=False,
)  # fmt: skip


def named_shapes(ranks: int) -> Iterator[tuple[str, dict[str, int]]]:
    """Yield every mesh shape for this many ranks, with a name such as "dp2_sp1_tp2"."""
    for shape in splitting.mesh_shapes(ranks, MESH_DIMS):
        yield "_".join(f"{dim}{size}" for dim, size in shape.items()), shape


def coordinates(case: Case, rank: int) -> dict[str, int]:
    """Return the rank's index on each mesh dimension, by name."""
    mesh = case.partition.mesh
    place = np.unravel_index(rank, tuple(mesh.values()), order="F" if case.partition.column_major else "C")
    return dict(zip(mesh, map(int, place), strict=True))


def _other_placements(name: str, shape: dict[str, int]) -> Iterator[Family]:
    """Yield test cases for this mesh shape with replicated or partial logits, or reordered dimensions or ranks."""
    spread = [dim for dim, size in shape.items() if size > 1]
    for dim in spread:
        quick = "fp32" if len(spread) == 1 and dim != "sp" else ""
        for kind, reduction in itertools.product(("replicated", "partial"), ("sum", "mean", "none")):
            yield family(
                f"{name}_{dim}_{kind}_{reduction}",
                quick if reduction == "sum" else "",
                "fp32",
                "fp32 bf16",
                mesh=MeshPlacement(shape, partial=dim) if kind == "partial" else MeshPlacement(shape, replicated=dim),
                needs=frozenset({kind} - {"replicated"}),
                reduction=reduction,
                **_SOME,
            )
        # Only a power of two scales the local logits exactly. Whether their gradient is divided by it too is a
        # convention, so these cases have no backward.
        if shape[dim].bit_count() == 1:
            yield family(
                f"{name}_{dim}_averaged",
                "",
                "fp32",
                "fp32",
                mesh=MeshPlacement(shape, partial=dim, averaged=True),
                needs=frozenset({"partial"}),
                mode="no_grad",
            )
    for order, reduction in itertools.product(ORDERS[: len(spread)], ("mean", "none")):
        mesh = MeshPlacement(shape, order=order)
        yield family(f"{name}_{order}_{reduction}", "", "fp32", "fp32", mesh=mesh, reduction=reduction, **_SOME)


class Mesh(Layout):
    name = "mesh"
    features = Layout.features | {"dim", "soft_labels", "partial"}

    def families(self, ranks: int) -> Iterable[Family]:
        yield from FAMILIES
        for name, shape in named_shapes(ranks):
            yield from edition(
                1,
                family(name, mesh=MeshPlacement(shape), targets="edges"),
                family(f"{name}_mean", mesh=MeshPlacement(shape), ignored="some", reduction="mean", optional=True),
                slow_network=False,
            )
            yield from edition(2, *_other_placements(name, shape))

    def fuzzed_fields(self, adapter: Adapter, ranks: int) -> dict[str, tuple[Any, ...]]:
        dims = [dim for dim in MESH_DIMS if dim in adapter.mesh_dims]
        partial = dims if "partial" in adapter.supports else []
        return {
            "mesh.shape": tuple(splitting.mesh_shapes(ranks, dims)),
            "mesh.replicated": (None, *dims),
            "mesh.partial": (None, *partial),
            "mesh.order": (None, *ORDERS),
        }

    def without(self, adapter: Adapter) -> frozenset[str]:
        return frozenset({"bias", "candidates"})

    def partition(self, problem: Problem, adapter: Adapter) -> Partition:
        usable = adapter.mesh_dims - set(TOKEN_DIMS[len(problem.tokens) :])
        shape = splitting.mesh_shape(problem, usable)
        order = problem.mesh.order
        names = reversed(MESH_DIMS) if order == "tp_first" else MESH_DIMS
        mesh = {name: shape.get(name, 1) for name in names if name in adapter.mesh_dims or name == "tp"}
        sharding = usable - {problem.mesh.replicated, problem.mesh.partial}
        parts = {name: mesh.get(name, 1) if name in sharding else 1 for name in MESH_DIMS}
        classes = splitting.classes(problem, adapter, parts["tp"], chunk_sizes)
        split = splitting.tokens(problem, classes, [parts[name] for name in TOKEN_DIMS], chunk_sizes)
        return replace(split, mesh=mesh, column_major=order == "column_major", mesh_shards=sharding)

    def holding(self, case: Case, rank: int) -> Holding:
        partition = case.partition
        at = {dim: index if dim in partition.mesh_shards else 0 for dim, index in coordinates(case, rank).items()}
        tokens = [
            splitting.part(sizes, at.get(dim, 0)) for sizes, dim in zip(partition.token_sizes, TOKEN_DIMS, strict=False)
        ]
        classes = splitting.part(partition.class_sizes, at["tp"])
        whole_axes = (ALL,) * (len(case.tokens) - len(tokens))
        return Holding((*tokens, *whole_axes), classes, (classes.start, classes.stop, partition.columns))

    def region(self, case: Case, spec: Spec, rank: int) -> Region:
        return (ALL,) * len(whole_shape(case, spec)) if spec.returned else super().region(case, spec, rank)

    def replicas(self, case: Case, spec: Spec) -> list[list[int]]:
        return [list(range(case.grouping.size))]

    def class_axis(self, case: Case) -> int:
        return int(case.problem.options.get("dim", -1))

    def local(self, case: Case, spec: Spec, rank: int, part: Tensor) -> Tensor:
        """Return the rank's local tensor. Of ``Partial`` logits, each element goes to one rank and the others get 0.

        That makes the sum over the ranks exact.
        """
        if not spec.factor or (dim := case.problem.mesh.partial or "") not in case.partition.mesh:
            return part
        owner = torch.arange(part.numel()).view(part.shape) // 2 % case.partition.mesh[dim]
        piece = part.masked_fill(owner != coordinates(case, rank)[dim], 0)
        return piece * case.partition.mesh[dim] if case.problem.mesh.averaged else piece

    def wrap(self, case: Case, spec: Spec, local: Tensor, shard: Shard) -> Tensor:
        if not spec.has_tokens:
            return local
        shape = list(whole_shape(case, spec))
        class_axis = self.class_axis(case) % local.ndim if spec.axes == PER_LOGIT else None
        if class_axis is not None:
            shape.insert(class_axis, shape.pop())
        token_axes = [axis for axis in range(local.ndim) if axis != class_axis]
        axes = dict(zip(TOKEN_DIMS, token_axes, strict=False)) | {"tp": class_axis}
        sharded = [axes.get(name) if name in case.partition.mesh_shards else None for name in case.partition.mesh]
        placements: list[dtensor.Placement] = [dtensor.Replicate() if a is None else dtensor.Shard(a) for a in sharded]
        if spec.factor and (dim := case.problem.mesh.partial or "") in case.partition.mesh:
            reduce_op = "avg" if case.problem.mesh.averaged else "sum"
            placements[list(case.partition.mesh).index(dim)] = dtensor.Partial(reduce_op)
        # Give the global tensor the same order of axes in memory as the local one.
        order = sorted(range(local.ndim), key=lambda axis: 0 if local.is_contiguous() else -local.stride()[axis])
        stride = torch.empty_permuted(shape, order, device="meta").stride()
        return dtensor.DTensor.from_local(local, shard.mesh, placements, shape=torch.Size(shape), stride=stride)

    def unwrap(self, case: Case, spec: Spec, result: Any, shard: Shard) -> Tensor:
        if not isinstance(result, dtensor.DTensor):
            raise Malformed(f"returned {kind_of(result)} as the {spec.name}, which must be a DTensor")
        return result.full_tensor()
