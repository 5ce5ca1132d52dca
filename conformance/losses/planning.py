"""Which families of problems a loss gets, and fitting each problem to what its adapter declares."""

from collections.abc import Iterator
from dataclasses import replace

from conformance.core.ids import Grouping
from conformance.engine.problems import UNDATED, Undeclared, Unsupported
from conformance.losses import layouts, options
from conformance.losses.cases import logits_file
from conformance.losses.cases.case import Case
from conformance.losses.cases.problem import Family, Problem
from conformance.losses.checks import checks_of, probes
from conformance.losses.declaration import Adapter
from conformance.losses.heads import HEADS
from conformance.losses.operations import OPERATIONS


def families(adapter: Adapter, grouping: Grouping, logits: str | None) -> Iterator[Family]:
    """Yield the families that the adapter's operation, head, layout and checks have on these ranks.

    ``logits`` is the path of any ``--logits`` file, whose families come last.
    """
    operation, layout, head = OPERATIONS[adapter.operation], layouts.of_adapter(adapter), HEADS[adapter.head]
    candidates = [*operation.families, *head.families, *layout.families(grouping.size), *probes(adapter)]
    if logits is not None and operation.takes_files and layout.takes_files and not head.is_fused:
        candidates += logits_file.families(logits)
    # Checks and layouts have families for sampled candidates, which only some operations have.
    lacking = layout.without(adapter) | ({"candidates"} - operation.features)
    for family in candidates:
        problem = family.problem
        assert problem.edition != UNDATED, f"the family {problem.name} has no edition"
        required = problem.needs if problem.optional else problem.needs.union(problem.options)
        suits_the_layout = layout.name in (family.layouts or [layout.name]) and layout.can_run(problem)
        suits_the_call = family.head in (None, head.name) and problem.only_output in (None, *adapter.returns)
        has_ranks = grouping.size >= family.least_ranks and (grouping.whole or family.subgroups)
        if suits_the_layout and suits_the_call and has_ranks and required.isdisjoint(lacking):
            yield family


def fit(problem: Problem, adapter: Adapter) -> Case:
    """Choose the options and shard sizes with which this adapter runs the problem, or raise ``Unsupported``."""
    operation, layout, head = OPERATIONS[adapter.operation], layouts.of_adapter(adapter), HEADS[adapter.head]
    problem.check_declared(adapter)
    if not adapter.dtypes.issuperset(problem.dtypes.values()):
        raise Undeclared(*(f"the dtype {dtype}" for dtype in set(problem.dtypes.values()) - adapter.dtypes))
    if problem.only_output not in (None, *adapter.returns):
        raise Undeclared(f"the output {problem.only_output}")
    if problem.grouping.strided and adapter.groups == "contiguous":
        raise Unsupported("declares contiguous groups only")
    problem = layout.needs(head.needs(operation.fit(problem, adapter)))
    problem = _fit_reduction(_fit_features(problem, adapter), adapter)
    for check in checks_of(problem, adapter):
        refusal = check.refusal(adapter)
        if refusal:
            raise Unsupported(refusal)
    partition = layout.partition(problem, adapter)
    has_empty_shards = any(min(sizes) == 0 < max(sizes) for sizes in (partition.class_sizes, *partition.token_sizes))
    if has_empty_shards and adapter.conventions["empty_shards"] == "refused":
        raise Undeclared("empty shards")
    file_note = logits_file.describe(problem.file.path) if problem.file else None
    case = Case(
        problem=problem,
        partition=partition,
        operation=operation.name,
        returns=operation.returned(problem, adapter),
        conventions=adapter.conventions,
        narrow_dtype=head.narrow_dtype(problem),
        notes=tuple(filter(None, (*operation.notes(problem, adapter), partition.note, file_note))),
    )
    operation.check_sizes(case)
    return case


def features(problem: Problem, adapter: Adapter) -> frozenset[str]:
    """Return the words that an adapter must have in ``supports`` to run the problem as it is."""
    used = {options.feature(name, value) for name, value in problem.options.items()}
    if problem.split != "even":
        used.add("uneven")
    if problem.padding:
        used.add("padded")
    if problem.ignored:
        used.add(OPERATIONS[adapter.operation].ignoring)
    return problem.needs | used


def meaningful(adapter: Adapter) -> frozenset[str]:
    """Return the words for ``supports`` that exist in the adapter's operation and layout."""
    layout = layouts.of_adapter(adapter)
    return (OPERATIONS[adapter.operation].features | layout.features) - layout.without(adapter)


def _fit_features(problem: Problem, adapter: Adapter) -> Problem:
    """Drop the options that the adapter lacks from a problem that allows that; otherwise raise ``Undeclared``."""
    ignoring = OPERATIONS[adapter.operation].ignoring
    dropped = features(problem, adapter) - (adapter.supports & meaningful(adapter))
    essential = problem.needs | ({ignoring} if "ignored" in (problem.non_finite or ()) else set())
    missing = dropped & essential if problem.optional else dropped
    if missing:
        raise Undeclared(*missing)
    return replace(
        problem,
        options={name: value for name, value in problem.options.items() if options.feature(name, value) not in dropped},
        ignored=None if ignoring in dropped else problem.ignored,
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
