"""Finding out on two ranks what a function shards.

Only innocent conventions are tried. A result that each rank has a part of, or that is off by the number of ranks, is
what a lost collective looks like too, so it is pointed out and never declared.
"""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import replace

from conformance.cases.choices import MeshPlacement
from conformance.core.declaration import MESH_DIMS
from conformance.inference.calls import GROUPS
from conformance.inference.reading import Reading
from conformance.inference.trial import Fit, Trial

MOST_TRIED = 120
# One rank cannot tell these apart.
_ALIKE = (
    ("shard.group", "None"),
    ("shard.start", "shard.rank"),
    ("shard.total", "shard.stop", "shard.stop - shard.start"),
    ("1.0", "shard.world_size"),
)


def find(trial: Trial, reading: Reading, notes: list[str]) -> Reading:
    subject = reading.subject
    told = any(re.search(r"shard\.(group|mesh|start|rank|world)", value) for value in reading.values.values())
    named = re.search("(?i)parallel|shard|dist(?!il)|(^|_)[tsc]p(_|$)", subject.name)
    best: Fit | None = None
    for candidate in itertools.islice(_candidates(reading), MOST_TRIED):
        fit = _on_each_mesh(trial, candidate)
        splits_tokens = candidate.layout == "batch" and "tp" not in candidate.declares.get("mesh_dims", ["tp"])
        if splits_tokens and not fit.talks:  # any unsharded loss is right on a share of the tokens
            continue
        best = fit if best is None or _score(fit) < _score(best) else best
        if best.fits:
            break
    assert best is not None
    if not (best.fits or best.talks or told or named or reading.setup or reading.layout == "mesh"):
        notes.append("Assumed: it is not sharded, as it takes no group and issues no collective.")
        return reading.declaring(world_sizes={1})
    if not best.talks and not best.fits:
        notes.append("It seems meant for shards, but issued no collective. If it is not, declare world_sizes={1}.")
    if best.words:
        notes.append(f"On 2 ranks{'' if best.fits else ' nothing fits. The nearest reading gives'}: {flat(best.words)}")
    if (
        best.talks
        and not reading.setup
        and reading.layout != "mesh"
        and not any("group" in v for v in best.reading.values.values())
    ):
        notes.append("It takes no group and uses the default one, so the cases on subgroups will fail.")
    return _mesh_dims(trial, best.reading, notes) if reading.layout == "mesh" else best.reading


def flat(message: str) -> str:
    return "; ".join(line for line in message.splitlines() if "elements are wrong" not in line)


def _score(fit: Fit) -> tuple[bool, bool, bool]:
    """Where nothing fits, a reading that a known cause explains goes before the first."""
    return not fit.fits, not fit.explained, math.isinf(fit.distance)


def _on_each_mesh(trial: Trial, reading: Reading) -> Fit:
    dims = sorted(reading.declares.get("mesh_dims", ["tp"]))
    fits = [trial.fit(reading, 2, mesh=MeshPlacement({dim: 2})) for dim in dims]
    return replace(max(fits, key=lambda fit: fit.rank), talks=any(fit.talks for fit in fits))


def _candidates(reading: Reading) -> Iterator[Reading]:
    parameters = {each.name: each for each in reading.subject.parameters}
    unsure = {
        name: (value, *(other for other in alike if other != value))
        for name, value in reading.values.items()
        for alike in _ALIKE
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
    hints = {each.name: each.hint for each in reading.subject.parameters}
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
    dims = {"tp"} | {dim for dim in ("dp", "sp") if _on_each_mesh(trial, reading.declaring(mesh_dims={dim})).fits}
    if left := [dim for dim in MESH_DIMS if dim not in dims]:
        notes.append(f"It does not fit with its tokens sharded on {' or '.join(left)}. Assumed: they never are.")
    return reading.declaring(mesh_dims=dims) if len(dims) > 1 else reading
