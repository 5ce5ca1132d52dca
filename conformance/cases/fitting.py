"""Fitting a case to an adapter's declaration: its options, its reduction, and who holds what."""

import itertools
import math
import zlib
from collections.abc import Iterable
from dataclasses import replace

from conformance.cases.case import Case
from conformance.declaration import MESH_DIMS, Adapter, SplitRule, chunk_sizes
from conformance.errors import DeclarationError

_RAGGED = (5, -4, 0, 2, -7)


class Unsupported(Exception):
    """The adapter doesn't declare something that the case needs."""


def fit(case: Case, adapter: Adapter) -> Case:
    if case.dtype not in adapter.dtypes:
        raise Unsupported(f"does not declare the dtype {case.dtype}")
    if adapter.world_sizes is not None and case.world_size not in adapter.world_sizes:
        raise Unsupported(f"does not declare world size {case.world_size}")
    if case.grouping.strided and adapter.groups == "contiguous":
        raise Unsupported("declares contiguous groups only")
    case = replace(case, returns=adapter.returns, conventions=adapter.conventions)
    case = _fit_file(case, adapter) if case.file else _fit_options(case, adapter)
    case = _fit_reduction(case, adapter)
    if case.layout == "mesh":
        case = _fit_mesh(case, adapter)
    case = _fit_tokens(_fit_classes(case, adapter), adapter)
    sizes = (case.class_sizes, *case.token_sizes)
    if adapter.conventions["empty_shards"] == "refused" and any(min(each) == 0 < max(each) for each in sizes):
        raise Unsupported("does not declare empty shards")
    return case


def mesh_shapes(ranks: int, dims: Iterable[str]) -> list[dict[str, int]]:
    """Every way to lay the ranks out over these dimensions; the first has them all on the last."""
    names = [name for name in MESH_DIMS if name in dims]
    divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
    shapes = itertools.product(divisors, repeat=len(names))
    return [dict(zip(names, shape, strict=True)) for shape in shapes if math.prod(shape) == ranks]


def _fit_options(case: Case, adapter: Adapter) -> Case:
    declared = adapter.supports - ({"bias"} if case.layout in ("sequence", "mesh") else set())
    options = dict(case.options)
    if case.ignored:
        options.setdefault("ignore_index", -100)
    # What the case is about stays a need, even where the rest is optional.
    essential = {"soft_labels"} if case.targets == "soft" else set()
    if case.name.startswith("uneven"):
        essential.add("uneven")
    if case.layout == "linear" and case.rows.startswith("masked"):
        options["bias"] = True  # a matrix product cannot make -inf
        essential.add("bias")
    needs = {
        "token_temperature" if name == "temperature" and value is True else name for name, value in options.items()
    }
    needs |= {"uneven"} if case.split != "even" else set()
    needs |= {"padded"} if case.padding else set()
    if missing := (essential if case.optional else essential | needs) - declared:
        raise Unsupported(f"does not declare {', '.join(sorted(missing))}")
    if options.get("ignore_index", -100) != -100 and adapter.conventions["ignore_index"] == "-100":
        raise Unsupported("does not declare an ignore_index other than -100")
    if case.targets == "soft" and "log_probs" in adapter.returns:
        raise Unsupported("returns log_probs, which soft labels don't define")
    if case.probe == "bad_target" and {"loss", "log_probs"}.isdisjoint(adapter.returns):
        raise Unsupported("returns nothing that depends on the target")
    dropped = needs - declared
    return replace(
        case,
        options={name: value for name, value in options.items() if name not in dropped},
        ignored=None if "ignore_index" in dropped else case.ignored,
        split="even" if "uneven" in dropped else case.split,
        padding=None if "padded" in dropped else case.padding,
    )


def _fit_file(case: Case, adapter: Adapter) -> Case:
    assert case.file is not None
    if case.file.ignored and "ignore_index" in adapter.supports:
        return replace(case, ignored="file", options={"ignore_index": -100})
    if case.file.ignored:
        note = "the file's ignored tokens got their likeliest class, as ignore_index is not declared"
        return replace(case, note=note)
    return case


def _fit_reduction(case: Case, adapter: Adapter) -> Case:
    reduction = next(name for name in (case.reduction, "none", "sum", "mean") if name in adapter.reductions)
    if reduction == "none":
        return replace(case, reduction=reduction)
    if case.copies > 1:
        raise Unsupported("does not declare the reduction 'none'")
    return replace(case, reduction=reduction, upstream_memory="plain")


def _fit_mesh(case: Case, adapter: Adapter) -> Case:
    usable = adapter.mesh_dims - set(("dp", "sp")[len(case.tokens) :])
    if missing := {name for name, size in case.mesh.items() if size > 1} - usable:
        raise Unsupported(f"does not declare the mesh dimension {', '.join(sorted(missing))}")
    shapes = [case.mesh] if case.mesh else mesh_shapes(case.world_size, usable)
    if not shapes:
        raise Unsupported("declares no mesh dimension that this input has")
    # Most faults are on the class axis, so half of the cases put every rank there.
    turn = zlib.crc32(f"{case.name}-{case.dtype}".encode())
    shape = shapes[turn // 2 % len(shapes) if turn % 2 else 0]
    mesh = {name: shape.get(name, 1) for name in MESH_DIMS if name in adapter.mesh_dims or name == "tp"}
    return replace(case, mesh=mesh, mesh_shards=frozenset(usable))


def _fit_classes(case: Case, adapter: Adapter) -> Case:
    # The sequence layout keeps the classes whole; their sizes then only shape the rows and targets.
    parts = case.mesh["tp"] if case.layout == "mesh" else case.world_size
    whole = case.layout == "sequence"
    if case.file:
        return _fit_file_classes(case, adapter, 1 if whole else parts)
    total = case.classes or case.width * parts
    if case.padding == "aligned":
        width = -(-total // (128 * parts)) * 128
        return replace(case, class_sizes=(width,) * parts, vocab_size=total)
    if case.split == "even" or whole or parts == 1:
        sizes = (-(-total // parts),) * parts
    else:
        sizes = _uneven(total, parts, case.split, _rule(case, adapter), exact=case.classes is not None)
    padding = {None: 0, "few": 3, "shard": sizes[-1] + 2 if parts > 1 else 5}[case.padding]
    return replace(case, class_sizes=sizes, vocab_size=sum(sizes) - padding if padding else None)


def _fit_file_classes(case: Case, adapter: Adapter, parts: int) -> Case:
    assert case.classes is not None
    width = -(-case.classes // parts)
    if width * parts == case.classes:
        return replace(case, class_sizes=(width,) * parts)
    if "uneven" in adapter.supports:
        sizes = _apply(_rule(case, adapter) or chunk_sizes, case.classes, parts)
        return replace(case, class_sizes=sizes, split="ragged")
    masks = "padded" in adapter.supports
    how = "which it was told of by vocab_size" if masks else "of logits too low to count"
    note = (
        f"the file's {case.classes:,} classes were padded to {width * parts:,} for {parts} even shards, "
        f"with columns {how}"
    )
    return replace(
        case,
        class_sizes=(width,) * parts,
        vocab_size=case.classes if masks else None,
        note=f"{case.note}; {note}" if case.note else note,
    )


def _fit_tokens(case: Case, adapter: Adapter) -> Case:
    if case.layout == "sequence":
        axes = [case.world_size]
    elif case.layout == "mesh":
        axes = [case.mesh.get(name, 1) for name in ("dp", "sp")][: len(case.tokens)]
    else:
        return case
    small = math.prod(case.tokens) * sum(case.class_sizes) < 2**12 and not case.file
    sizes = []
    for length, parts in zip(case.tokens, axes, strict=False):
        each = length if small else -(-length // parts)
        even = case.split == "even" or parts == 1 or bool(case.file)
        sizes.append((each,) * parts if even else _uneven(each * parts, parts, case.split, _rule(case, adapter)))
    tokens = (*map(sum, sizes), *case.tokens[len(sizes) :])
    return replace(case, tokens=tokens, token_sizes=tuple(sizes))


def _rule(case: Case, adapter: Adapter) -> SplitRule | None:
    return chunk_sizes if case.layout == "mesh" else adapter.split


def _uneven(total: int, parts: int, split: str, rule: SplitRule | None, exact: bool = False) -> tuple[int, ...]:
    """Sizes that differ, and add up to about ``total``."""
    if exact:
        return _apply(rule or chunk_sizes, total, parts)
    if rule is not None:
        # The rule picks the sizes, so pick a total that it cannot split evenly, or that runs out early.
        runs_out = {
            "ragged": total + 1,
            "empty_first": parts - 1,
            "empty_last": parts + 1 if parts > 2 else 1,
        }
        return _apply(rule, runs_out[split], parts)
    sizes = [max(1, total // parts + step) for step, _ in zip(itertools.cycle(_RAGGED), range(parts))]
    if split != "ragged":
        sizes[0 if split == "empty_first" else -1] = 0
    return tuple(sizes)


def _apply(rule: SplitRule, total: int, parts: int) -> tuple[int, ...]:
    sizes = tuple(rule(total, parts))
    if len(sizes) != parts or sum(sizes) != total or min(sizes) < 0:
        raise DeclarationError(f"split({total}, {parts}) must give {parts} sizes that sum to {total}, got {sizes}")
    return sizes
