"""Which cases a run has: the one generator behind the command, pytest and the Python call."""

import re
from collections.abc import Iterator
from dataclasses import replace

from conformance.cases import logits_file
from conformance.cases.case import Case, Grouping
from conformance.cases.families import FAMILIES, Family, family
from conformance.cases.fitting import mesh_shapes
from conformance.declaration import DTYPES, MESH_DIMS, Adapter
from conformance.errors import UsageError, suggest
from conformance.selection import compile_expression
from conformance.settings import MAX_WORLD_SIZE, Settings

WATCHED = {
    *("classic", "mean", "sum", "ignored", "ignored_all", "no_tokens", "no_grad", "smoothing", "class_weight_mean"),
    *("token_temperature", "uneven", "empty_first", "padded", "soft_labels", "first_rank_targets", "masked_shard"),
}


def plan(adapter: Adapter, settings: Settings) -> list[Case]:
    """The cases in running order: those that can share a pool of ranks come together."""
    selected = compile_expression(settings.select or "")
    cases = []
    for world in settings.worlds:
        found = [
            _case(entry, adapter, grouping, dtype)
            for grouping in _groupings(world)
            for entry in _families(adapter, grouping, settings.logits)
            for dtype in _dtypes(entry, adapter, settings.level)
        ]
        # A bad id may trip a device assert, after which its pool is of no use.
        cases += sorted(found, key=lambda case: (case.probe == "bad_target", not case.watched))
    return [case for case in cases if selected(case.id)]


def find(adapter: Adapter, case_id: str, logits: str | None = None) -> Case:
    """The case with this id, whatever its level."""
    parts = re.fullmatch(r"(\w+)-w(\d+)(?:of(\d+)(s?))?-(\w+)-(\w+)", case_id.strip())
    if parts is None:
        raise UsageError(f"{case_id!r} is not a case id; they look like vocab-w2-bf16-edge_targets")
    layout, size, world, strided, dtype, name = parts.groups()
    grouping = Grouping(int(world or size), int(size), bool(strided))
    if layout != adapter.layout:
        raise UsageError(f"{case_id} is a {layout} case, but {adapter.name} has the {adapter.layout} layout")
    if not 1 <= grouping.world <= MAX_WORLD_SIZE or grouping not in _groupings(grouping.world):
        raise UsageError(f"{case_id}: the group size must divide a world size of 1 to {MAX_WORLD_SIZE}")
    if dtype not in DTYPES:
        raise UsageError(f"{case_id} has an unknown dtype{suggest(dtype, DTYPES)}")
    families = {entry.case.name: entry for entry in _families(adapter, grouping, logits)}
    if name.startswith("file") and logits is None:
        raise UsageError(f"{case_id} came from a file: pass it again with --logits")
    if name not in families:
        raise UsageError(f"there is no case {name!r} at {grouping}{suggest(name, families)}")
    return _case(families[name], adapter, grouping, dtype)


def _case(entry: Family, adapter: Adapter, grouping: Grouping, dtype: str) -> Case:
    first = next(each for each in DTYPES if each in adapter.dtypes)
    watched = entry.case.name in ("unit_scale", "every_option") or (entry.case.name in WATCHED and dtype == first)
    watched = watched and grouping.size == grouping.world and "cuda" in adapter.devices
    return replace(entry.case, layout=adapter.layout, grouping=grouping, dtype=dtype, watched=watched)


def _groupings(world: int) -> Iterator[Grouping]:
    yield Grouping(world, world)
    for size in range(world - 1, 0, -1):
        if world % size == 0:
            yield Grouping(world, size)
            if size > 1:
                yield Grouping(world, size, strided=True)


def _families(adapter: Adapter, grouping: Grouping, logits: str | None) -> Iterator[Family]:
    whole = grouping.size == grouping.world
    for entry in FAMILIES:
        applies = adapter.layout in entry.layouts and entry.case.only_output in (None, *adapter.returns)
        if applies and grouping.size >= entry.least_ranks and (whole or entry.subgroups):
            yield entry
    if whole and adapter.layout == "mesh":
        for shape in mesh_shapes(grouping.size, MESH_DIMS):
            name = "_".join(f"{dim}{size}" for dim, size in shape.items())
            yield family(name, mesh=shape, targets="edges")
            yield family(f"{name}_mean", mesh=shape, ignored="some", reduction="mean", optional=True)
    if whole and logits is not None and adapter.layout != "linear":
        yield from logits_file.families(logits)


def _dtypes(entry: Family, adapter: Adapter, level: str) -> list[str]:
    """The family's dtypes at this level, and one that the adapter takes if it takes none of those."""
    dtypes = entry.dtypes[level]
    if dtypes and adapter.dtypes.isdisjoint(dtypes):
        return [*dtypes, next(dtype for dtype in DTYPES if dtype in adapter.dtypes)]
    return dtypes
