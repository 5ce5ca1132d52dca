"""Trials on two ranks that find which axis a function shards.

A ``Reading`` is a guess at how to call the function. None assumes that each rank returns a partial result, or one that
is off by a factor of the world size: a missing collective looks the same, so such results are only reported in a note.
"""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import replace

from conformance.losses.cases.choices import MeshPlacement
from conformance.losses.declaration import MESH_DIMS
from conformance.losses.inference.calls import GROUPS
from conformance.losses.inference.reading import Reading
from conformance.losses.inference.trial import Fit, Trial

MOST_TRIED = 120
# The arguments in each tuple behave alike on one rank, so two ranks are needed to choose among them.
_SAME_ON_ONE_RANK = (
    ("shard.group", "None"),
    ("shard.start", "shard.rank"),
    ("shard.total", "shard.stop", "shard.stop - shard.start"),
    ("1.0", "shard.world_size"),
)


def find(trial: Trial, reading: Reading, notes: list[str]) -> Reading:
    """Return ``reading`` with the layout and shard arguments that fit best on two ranks. Appends to ``notes``.

    A function that shows no sign of being sharded is declared for world size 1 only.
    """
    candidate = reading.candidate
    takes_shard_info = any(
        re.search(r"shard\.(group|mesh|start|rank|world)", value) for value in reading.values.values()
    )
    named = re.search("(?i)parallel|shard|dist(?!il)|(^|_)[tsc]p(_|$)", candidate.name)
    best: Fit | None = None
    for variant in itertools.islice(_variants(reading), MOST_TRIED):
        fit = _on_each_mesh(trial, variant)
        splits_tokens = variant.layout == "batch" and "tp" not in variant.declares.get("mesh_dims", ["tp"])
        if splits_tokens and not fit.communicates:  # even an unsharded loss is right on a subset of the tokens
            continue
        best = fit if best is None or _score(fit) < _score(best) else best
        if best.fits:
            break
    assert best is not None
    if not (best.fits or best.communicates or takes_shard_info or named or reading.setup or reading.layout == "mesh"):
        notes.append("Assumed: it is not sharded, as it takes no group and issues no collective.")
        return reading.declaring(world_sizes={1})
    if not best.communicates and not best.fits:
        notes.append("It looks sharded, but issued no collective. If it is unsharded, declare world_sizes={1}.")
    if best.message:
        notes.append(
            f"On 2 ranks{'' if best.fits else ' nothing fits. The nearest reading gives'}: {one_line(best.message)}"
        )
    if reading.layout == "mesh":
        return _mesh_dims(trial, best.reading, notes)
    if best.communicates and not reading.setup and not any("group" in value for value in best.reading.values.values()):
        notes.append("It takes no group and uses the default one, so the cases on subgroups will fail.")
    return best.reading


def one_line(message: str) -> str:
    """Join a failure's message into one line, without its count of wrong elements."""
    return "; ".join(line for line in message.splitlines() if "elements are wrong" not in line)


def _score(fit: Fit) -> tuple[bool, bool, bool]:
    """Return a sort key, lowest best: right values, then errors that match a known bug, then any result."""
    return not fit.fits, not fit.explained, math.isinf(fit.distance)


def _on_each_mesh(trial: Trial, reading: Reading) -> Fit:
    """Try the reading with two ranks along each of its mesh dimensions in turn, and return the worst fit."""
    dims = sorted(reading.declares.get("mesh_dims", ["tp"]))
    fits = [trial.fit(reading, 2, mesh=MeshPlacement({dim: 2})) for dim in dims]
    return replace(max(fits, key=lambda fit: fit.rank), communicates=any(fit.communicates for fit in fits))


def _variants(reading: Reading) -> Iterator[Reading]:
    """Yield ``reading`` with each choice of layout and of the arguments that one rank could not tell apart."""
    parameters = {each.name: each for each in reading.candidate.parameters}
    unsure = {
        name: (value, *(other for other in alike if other != value))
        for name, value in reading.values.items()
        for alike in _SAME_ON_ONE_RANK
        if value in alike and parameters[name].hint in (None, "total")
    }
    fillings = [
        dict(zip(unsure, each, strict=True)) for each in itertools.islice(itertools.product(*unsure.values()), 40)
    ]
    if "shard.group" not in reading.values.values():
        unused = (each for each in parameters.values() if each.hint is None and each.default == "None")
        fillings += [{each.name: "shard.group"} for each in unused if each.name not in reading.tensors]
    each = [_layouts(replace(reading, values={**reading.values, **filling})) for filling in fillings]
    yield from filter(None, itertools.chain.from_iterable(itertools.zip_longest(*each)))


def _layouts(reading: Reading) -> Iterator[Reading]:
    """Yield ``reading`` in each layout, and with each sharding convention, that its group parameters allow."""
    hints = {each.name: each.hint for each in reading.candidate.parameters}
    groups = {
        name: hints[name] if hints[name] in GROUPS else "group"
        for name, v in reading.values.items()
        if v == "shard.group"
    }
    by_name = {dim for dim in groups.values() if dim in MESH_DIMS}
    on_logits = reading.operation == "cross_entropy" and reading.layout in ("vocab", "batch")
    if not on_logits:
        yield replace(
            reading, values={**reading.values, **{name: "None" for name, dim in groups.items() if dim in ("sp", "dp")}}
        )
        return
    if by_name <= {"tp"}:
        yield reading
    if reading.layout == "vocab" and by_name <= {"sp"} and len(groups) < 2:
        yield replace(reading, layout="sequence")
    rest = [dim for dim in MESH_DIMS if dim not in by_name]
    for generic in rest if "group" in groups.values() or not groups else [None]:
        dims = by_name | ({generic} if generic else set())
        if dims == {"tp"}:
            continue
        named = {name: generic if dim == "group" else dim for name, dim in groups.items()}
        values = {name: f'shard.mesh.get_group("{dim}")' for name, dim in named.items()}
        batch = replace(reading, layout="batch", values={**reading.values, **values}).declaring(mesh_dims=dims)
        unusual = [
            ("target", "whole"),
            ("order", "zigzag"),
            *([("result", "whole")] if "none" in reading.reductions else []),
        ]
        for count in range(len(unusual) + 1 if "sp" in dims else 1):
            yield from (batch.following(**dict(some)) for some in itertools.combinations(unusual, count))


def _mesh_dims(trial: Trial, reading: Reading, notes: list[str]) -> Reading:
    """Declare the mesh dimensions, besides "tp", along which a function of DTensors gives right values."""
    dims = {"tp"} | {dim for dim in ("dp", "sp") if _on_each_mesh(trial, reading.declaring(mesh_dims={dim})).fits}
    if left := [dim for dim in MESH_DIMS if dim not in dims]:
        notes.append(f"It fails with tokens sharded on {' or '.join(left)}. Assumed: it is never used that way.")
    return reading.declaring(mesh_dims=dims) if len(dims) > 1 else reading
