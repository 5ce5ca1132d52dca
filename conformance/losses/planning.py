"""Which problems a run has for an adapter, and fitting each to its declaration."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from conformance.core.declaration import DTYPES, Adapter, Trainer
from conformance.core.errors import UsageError, suggest
from conformance.core.ids import CaseId, Grouping
from conformance.core.selection import compile_expression
from conformance.core.settings import LEVELS, MAX_WORLD_SIZE, Settings
from conformance.losses import layouts, options
from conformance.losses.cases import logits_file
from conformance.losses.cases.case import Case
from conformance.losses.cases.problem import UNDATED, Family, Problem, Undeclared, Unsupported
from conformance.losses.checks import CHECKS, checks_of
from conformance.losses.heads import HEADS
from conformance.losses.operations import OPERATIONS
from conformance.training import families as trainer_families

_SOME_OPERATIONS_ONLY = frozenset({"candidates"})  # a check's family for one of these is left out of other operations


def problems(adapter: Adapter, settings: Settings) -> list[Problem]:
    """Return the adapter's problems in running order, in which those that can share a pool of ranks are adjacent."""
    selected = compile_expression(settings.select or "")
    planned = []
    # Costly families run at one world size only: the smallest above 1, which is the cheapest that has collectives.
    declared = [world for world in settings.worlds if world in (adapter.world_sizes or [world])]
    favoured = min(declared or settings.worlds, key=lambda world: (world == 1, world))
    for world in settings.worlds:
        found = [
            _problem(entry, adapter, grouping, dtype)
            for grouping in groupings(world)
            for entry in _families(adapter, grouping, settings.logits)
            if world == favoured or not entry.one_world or LEVELS.index(settings.level) > LEVELS.index(entry.one_world)
            for dtype in _dtypes(entry, adapter, settings.level)
        ]
        again = settings.level == "quick" and world > favoured and not settings.select
        found = [replace(problem, repeats_smaller_world=again) for problem in found if selected(str(problem.id))]
        # Older editions run first, so that they have all run even if hangs in newer cases make the runner give up.
        planned += sorted(
            found, key=lambda each: (each.edition, sum(CHECKS[name].order for name in checks(each, adapter)))
        )
    return planned


def of_any_declaration(adapter: Adapter, settings: Settings) -> list[Problem]:
    """Return the problems that the adapter has, or would have if it declared all outputs, meshes or models."""
    if isinstance(adapter, Trainer):
        widest: list[Adapter] = [*trainer_families.widest(adapter)]
    else:
        widest = [replace(adapter, returns=tuple(OPERATIONS[adapter.operation].returns))]
    return list({problem.id: problem for wide in widest for problem in problems(wide, settings)}.values())


def checks(problem: Problem, adapter: Adapter) -> list[str]:
    """Return the names of the checks that judge the problem."""
    if isinstance(adapter, Trainer):
        return list(trainer_families.CHECKS)
    return [check.name for check in checks_of(problem, adapter)]


def find(adapter: Adapter, case_id: str, logits: str | None = None) -> Problem:
    """Return the problem with this case id, whatever its level. Raises ``UsageError`` if there is none."""
    wanted = CaseId.parse(case_id)
    grouping = wanted.grouping
    if wanted.layout != (own := adapter.case_prefix):
        raise UsageError(f"{case_id} is a {wanted.layout} case, but {adapter.name} has the {own} layout")
    if not 1 <= grouping.world <= MAX_WORLD_SIZE or grouping not in groupings(grouping.world):
        raise UsageError(f"{case_id}: the group size must divide a world size of 1 to {MAX_WORLD_SIZE}")
    if wanted.dtype not in DTYPES:
        raise UsageError(f"{case_id} has an unknown dtype{suggest(wanted.dtype, DTYPES)}")
    families = {entry.problem.name: entry for entry in _families(adapter, grouping, logits)}
    if wanted.family.startswith("file") and logits is None:
        raise UsageError(f"{case_id} came from a file: pass it again with --logits")
    if wanted.family not in families:
        raise UsageError(f"there is no case {wanted.family!r} at {grouping}{suggest(wanted.family, families)}")
    return _problem(families[wanted.family], adapter, grouping, wanted.dtype)


def fit(problem: Problem, adapter: Adapter) -> Case:
    """Turn a problem into a case for this adapter. Raises ``Unsupported`` if the declaration rules the problem out."""
    if isinstance(adapter, Trainer):
        return trainer_families.fit(problem, adapter)
    operation, layout, head = OPERATIONS[adapter.operation], layouts.of_adapter(adapter), HEADS[adapter.head]
    if problem.dtype not in adapter.dtypes:
        raise Undeclared(f"the dtype {problem.dtype}")
    if not adapter.dtypes.issuperset(problem.dtypes.values()):
        raise Undeclared(*(f"the dtype {dtype}" for dtype in set(problem.dtypes.values()) - adapter.dtypes))
    if adapter.world_sizes is not None and problem.grouping.size not in adapter.world_sizes:
        raise Undeclared(f"world size {problem.grouping.size}")
    if problem.only_output not in (None, *adapter.returns):
        raise Undeclared(f"the output {problem.only_output}")
    if problem.grouping.strided and adapter.groups == "contiguous":
        raise Unsupported("declares contiguous groups only")
    problem = layout.needs(head.needs(operation.fit(problem, adapter)))
    problem = _fit_reduction(_fit_features(problem, adapter), adapter)
    for check in checks_of(problem, adapter):
        check.fit(problem, adapter)
    partition = layout.partition(problem, adapter)
    sizes = (partition.class_sizes, *partition.token_sizes)
    if adapter.conventions["empty_shards"] == "refused" and any(min(each) == 0 < max(each) for each in sizes):
        raise Undeclared("empty shards")
    notes = (*operation.notes(problem, adapter), *filter(None, [partition.note]))
    notes += (logits_file.describe(problem.file.path),) if problem.file else ()
    narrow = head.narrow_dtype(problem)
    case = Case(problem, partition, operation.name, adapter.returns, adapter.conventions, narrow, notes)
    operation.check_sizes(case)
    return case


def features(problem: Problem, adapter: Adapter) -> frozenset[str]:
    """Return the features (words of ``supports``) that the problem uses."""
    if isinstance(adapter, Trainer):
        return trainer_families.features(problem)
    used = {options.feature(name, value) for name, value in problem.options.items()}
    used |= {"uneven"} if problem.split != "even" else set()
    used |= {"padded"} if problem.padding else set()
    used |= {OPERATIONS[adapter.operation].ignoring} if problem.ignored else set()
    return problem.needs | used


def meaningful(adapter: Adapter) -> frozenset[str]:
    """Return the features that exist for the adapter's operation and layout."""
    layout = layouts.of_adapter(adapter)
    return (OPERATIONS[adapter.operation].features | layout.features) - layout.without(adapter)


def unusable(adapter: Adapter) -> tuple[str, ...]:
    """Return the declared features that no case can use. Every family of every level is tried, on two ranks."""
    if isinstance(adapter, Trainer):
        return ()
    anywhere, left = replace(adapter, world_sizes=None), set(adapter.supports)
    for entry in _families(adapter, Grouping(2, 2), None):
        with contextlib.suppress(Unsupported):
            if left:
                problem = _problem(entry, adapter, Grouping(2, 2), adapter.first_dtype)
                left -= features(fit(problem, anywhere).problem, adapter)
    return tuple(sorted(left))


def _fit_features(problem: Problem, adapter: Adapter) -> Problem:
    """Drop the features that the adapter lacks from an optional problem; raise ``Undeclared`` if one is required."""
    dropped = features(problem, adapter) - (adapter.supports & meaningful(adapter))
    ignoring = {OPERATIONS[adapter.operation].ignoring} if "ignored" in (problem.non_finite or ()) else set()
    if missing := dropped & (problem.needs | ignoring) if problem.optional else dropped:
        raise Undeclared(*missing)
    return replace(
        problem,
        options={name: value for name, value in problem.options.items() if options.feature(name, value) not in dropped},
        ignored=None if OPERATIONS[adapter.operation].ignoring in dropped else problem.ignored,
        split="even" if "uneven" in dropped else problem.split,
        padding=None if "padded" in dropped else problem.padding,
    )


def _fit_reduction(problem: Problem, adapter: Adapter) -> Problem:
    """Keep the problem's reduction if the adapter declares it; else use the first declared of none, sum, mean."""
    reduction = next(name for name in (problem.reduction, "none", "sum", "mean") if name in adapter.reductions)
    if reduction == "none":
        return replace(problem, reduction=reduction)
    if problem.copies > 1 and problem.reduction == "none":
        raise Undeclared("the reduction 'none'")
    return replace(problem, reduction=reduction, upstream_memory="plain")


def _problem(entry: Family, adapter: Adapter, grouping: Grouping, dtype: str) -> Problem:
    return replace(
        entry.problem, layout=layouts.of_adapter(adapter).name, head=adapter.head, grouping=grouping, dtype=dtype
    )


def groupings(world: int) -> Iterator[Grouping]:
    """Yield each division of ``world`` ranks into equal groups, consecutive or strided, the whole world first."""
    yield Grouping(world, world)
    for size in range(world - 1, 0, -1):
        if world % size == 0:
            yield Grouping(world, size)
            if size > 1:
                yield Grouping(world, size, strided=True)


def _families(adapter: Adapter, grouping: Grouping, logits: str | None) -> Iterator[Family]:
    if isinstance(adapter, Trainer):
        yield from trainer_families.families(adapter, grouping)
        return
    operation, layout, head = OPERATIONS[adapter.operation], layouts.of_adapter(adapter), HEADS[adapter.head]
    probes = [entry for check in CHECKS.values() for entry in check.families(adapter)]
    for entry in (*operation.families, *head.families, *layout.families(grouping.size), *probes):
        assert entry.problem.edition != UNDATED, f"the family {entry.problem.name} has no edition"
        required = entry.problem.needs | set(() if entry.problem.optional else entry.problem.options)
        applies = layout.name in (entry.layouts or [layout.name]) and entry.head in (None, head.name)
        applies = applies and layout.can_run(entry.problem) and required.isdisjoint(layout.without(adapter))
        applies = applies and required.isdisjoint(_SOME_OPERATIONS_ONLY - operation.features)
        has_ranks = grouping.size >= entry.least_ranks and (grouping.whole or entry.subgroups)
        if applies and has_ranks and entry.problem.only_output in (None, *adapter.returns):
            yield entry
    if grouping.whole and logits is not None and operation.takes_files and layout.takes_files and not head.is_fused:
        yield from logits_file.families(logits)


def _dtypes(entry: Family, adapter: Adapter, level: str) -> list[str]:
    """Return the family's dtypes at this level, plus the adapter's first dtype if it declares none of them."""
    dtypes = entry.dtypes[level]
    return [*dtypes, adapter.first_dtype] if dtypes and adapter.dtypes.isdisjoint(dtypes) else dtypes
