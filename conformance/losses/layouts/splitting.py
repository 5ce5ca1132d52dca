"""Choosing shard sizes and a mesh shape for a test input (``problem``) and a loss's declaration (``adapter``)."""

import itertools
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace

from conformance.core.errors import DeclarationError
from conformance.core.ids import meshes
from conformance.engine.problems import Undeclared, Unsupported
from conformance.losses.cases.case import Partition
from conformance.losses.cases.problem import Problem
from conformance.losses.declaration import MESH_DIMS, Adapter, SplitRule, chunk_sizes

_RAGGED = (5, -4, 0, 2, -7)


def part(sizes: Sequence[int], index: int) -> slice:
    """Return the slice that shard ``index`` covers, given the sizes of all shards."""
    edges = [0, *itertools.accumulate(sizes)]
    return slice(edges[index], edges[index + 1])


def classes(problem: Problem, adapter: Adapter, parts: int, rule: SplitRule | None, even: bool = False) -> Partition:
    """Split the classes into ``parts`` shards, with the problem's padding. The tokens are left unsplit.

    ``rule(total, parts)`` gives the uneven sizes that the loss expects, or is None if it takes any. ``even`` forces
    equal shards, even if the problem asks for uneven ones.
    """
    if problem.file:
        return _file_classes(problem, adapter, parts, rule)
    total = problem.classes or problem.width * parts
    if problem.padding == "aligned":
        return Partition(problem.tokens, (-(-total // (128 * parts)) * 128,) * parts, total)
    if problem.split == "even" or even or parts == 1:
        sizes = (-(-total // parts),) * parts
    elif problem.classes is not None:
        sizes = _apply(rule or chunk_sizes, total, parts)
    else:
        sizes = _uneven(total, parts, problem.split, rule)
    padding = {None: 0, "few": 3, "shard": sizes[-1] + 2 if parts > 1 else 5}[problem.padding]
    if padding and padding >= sum(sizes):
        raise Unsupported("has no class left beside the padding")
    return Partition(problem.tokens, sizes, sum(sizes) - padding if padding else None)


def tokens(problem: Problem, partition: Partition, parts: Sequence[int], rule: SplitRule | None) -> Partition:
    """Return ``partition`` with leading token axis ``i`` split into ``parts[i]`` shards.

    In a small problem each shard gets about the problem's whole length, so the axis grows with the number of shards.
    """
    small = partition.count * partition.columns < 2**12 and not problem.file and problem.copies == 1
    shape, sizes = list(problem.tokens), []
    for axis, (length, count) in enumerate(zip(problem.tokens, parts, strict=False)):
        each = length if small else -(-length // count)
        if axis == 0 and problem.copies > 1:
            sizes.append(_apply(rule or chunk_sizes, length * problem.copies, count))
            if problem.split == "even" and len(set(sizes[0])) > 1:
                raise Unsupported(f"{length * problem.copies} tokens do not split evenly")
            continue
        even = problem.split == "even" or count == 1 or bool(problem.file)
        sizes.append((each,) * count if even else _uneven(each * count, count, problem.split, rule))
        shape[axis] = sum(sizes[-1])
    return replace(partition, tokens=tuple(shape), token_sizes=tuple(sizes))


def mesh_shapes(ranks: int, dims: Iterable[str]) -> list[dict[str, int]]:
    """Return every way to arrange ``ranks`` ranks over ``dims``. The first puts them all on the last dimension."""
    return meshes(ranks, [name for name in MESH_DIMS if name in dims])


def mesh_shape(problem: Problem, usable: frozenset[str]) -> dict[str, int]:
    """Return the problem's mesh shape, or else one over the ``usable`` dimensions, picked by its name and dtype.

    Dimensions of size 1 may be left out.
    """
    if given := problem.mesh.shape:
        if missing := {name for name, size in given.items() if size > 1} - usable:
            raise Undeclared(f"the mesh dimension {', '.join(sorted(missing))}")
        return dict(given)
    shapes = mesh_shapes(problem.grouping.size, usable)
    if not shapes:
        raise Unsupported("declares no mesh dimension that this input has")
    # Most faults are on the class axis, so half of the cases put every rank there.
    digest = zlib.crc32(f"{problem.name}-{problem.dtype}".encode())
    return shapes[digest // 2 % len(shapes) if digest % 2 else 0]


def _file_classes(problem: Problem, adapter: Adapter, parts: int, rule: SplitRule | None) -> Partition:
    """Split a ``--logits`` file's classes: evenly if possible, else unevenly if supported, else with padding."""
    assert problem.classes is not None
    width = -(-problem.classes // parts)
    if width * parts == problem.classes:
        return Partition(problem.tokens, (width,) * parts)
    if "uneven" in adapter.supports:
        return Partition(problem.tokens, _apply(rule or chunk_sizes, problem.classes, parts))
    masks = "padded" in adapter.supports
    how = "which it was told of by vocab_size" if masks else "of logits too low to count"
    note = f"the file's {problem.classes:,} classes were padded to {width * parts:,} for {parts} even shards"
    return Partition(
        problem.tokens, (width,) * parts, problem.classes if masks else None, note=f"{note}, with columns {how}"
    )


def _uneven(total: int, parts: int, split: str, rule: SplitRule | None) -> tuple[int, ...]:
    """Return ``parts`` unequal sizes. With ``split="ragged"`` they sum to about ``total``; else a shard is empty."""
    if rule is not None:
        # The rule picks the sizes, so pick a total that it cannot split evenly, or that is too small to fill every
        # shard.
        totals = {"ragged": total + 1, "empty_first": parts - 1, "empty_last": parts + 1 if parts > 2 else 1}
        return _apply(rule, totals[split], parts)
    sizes = [max(1, total // parts + delta) for delta, _ in zip(itertools.cycle(_RAGGED), range(parts))]
    if split != "ragged":
        sizes[0 if split == "empty_first" else -1] = 0
    return tuple(sizes)


def _apply(rule: SplitRule, total: int, parts: int) -> tuple[int, ...]:
    """Return ``rule(total, parts)``, or raise ``DeclarationError`` if those sizes are not a valid split."""
    sizes = tuple(rule(total, parts))
    if len(sizes) != parts or sum(sizes) != total or min(sizes) < 0:
        call = f"the adapter's split({total}, {parts})"
        raise DeclarationError(f"{call} must give {parts} sizes that sum to {total}, got {sizes}")
    return sizes
