"""The ``bad_target`` check: a target out of range, or not among the classes that sampling kept, must raise or give NaN.

No rank may return a number for that token, and no rank that holds the token may be left waiting in a collective.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from conformance.engine import failures
from conformance.engine.finding import PASSED, Finding, failed
from conformance.losses import layouts, operations
from conformance.losses.calls.caller import Caller, Scenario
from conformance.losses.cases.case import Case
from conformance.losses.cases.problem import Family, edition, family
from conformance.losses.cases.tensors import Spec
from conformance.losses.checks.registry import check
from conformance.losses.declaration import Adapter
from conformance.losses.judge import describe, rules
from conformance.losses.judge.evidence import Evidence
from conformance.losses.layouts.base import local_token
from conformance.losses.operations import sampled
from conformance.losses.operations.base import bad_token


def _probe(name: str, bad_id: str, *dtypes: str, **fields: object) -> Family:
    return family(f"bad_target_{name}", *dtypes, probe="bad_target", bad_id=bad_id, **fields)  # type: ignore[arg-type]


FAMILIES = edition(
    1,
    _probe("at_the_end", "end"),
    _probe("negative", "negative"),
    _probe("mean", "far", "", "fp32 bf16", reduction="mean"),
    _probe("2_32", "wraps", "", "fp32"),
    _probe("in_padding", "end", "fp32", "fp32", padding="few"),
    _probe("minus_100", "minus_100", "", "fp32", ignored="some", options={"ignore_index": -1}),
    slow_network=False,
)
(UNDECLARED,) = edition(2, _probe("undeclared_ignore", "minus_100", "fp32", "fp32", "fp32"))
# A lookup that finds nothing may take slot 0, or the padding that it clamped to class 0; and -1 matches the padding.
SAMPLED = edition(
    3,
    _probe("no_candidates", "last", "fp32", "fp32 bf16", one_world="quick", **sampled.fields(k=1)),
    _probe("one_candidate", "last", "fp32", "fp32 bf16", one_world="quick", **sampled.fields(k=2)),
    *(
        _probe(name, kind, "fp32", "fp32 bf16", one_world="quick", **sampled.fields())
        for name, kind in (
            ("no_candidate", "first"),
            ("last_is_no_candidate", "last"),
            ("candidates_padding", "negative"),
        )
    ),
)
SEEMS_TO_IGNORE = 'it seems to ignore the target -100: declare supports={"ignore_index"}, so that this is checked'


def bad_id(case: Case) -> int:
    """Return the class id that this case puts in place of one target: out of range, or not among its candidates."""
    classes = case.partition.classes
    ids = {"end": classes, "negative": -1, "far": 3 * classes + 5, "wraps": 2**32 + 1, "minus_100": -100}
    ids |= {"first": 0, "last": classes - 1}
    return ids[case.problem.bad_id or "end"]


def call_with_a_bad_id(caller: Caller) -> None:
    caller.forward(caller.invocation(bad_id=bad_id(caller.case)))


BAD = Scenario("bad", call_with_a_bad_id, may_raise=True, asserts=True)


def _families(adapter: Adapter) -> Sequence[Family]:
    operation = operations.OPERATIONS[adapter.operation]
    if not operation.reads_ids(operation.returns):
        return []
    if operation.ignoring != "ignore_index":
        return [entry for entry in FAMILIES if not entry.problem.ignored]
    return [*FAMILIES, *SAMPLED, *([] if "ignore_index" in adapter.supports else [UNDECLARED])]


def _refusal(adapter: Adapter) -> str | None:
    reads_ids = operations.OPERATIONS[adapter.operation].reads_ids(adapter.returns)
    return None if reads_ids else "returns nothing that depends on the target"


# Its cases run late, since a device assert forces a restart of the ranks.
@check(edition=1, order=1, families=_families, scenarios=lambda case: [BAD], refusal=_refusal)
def bad_target(evidence: Evidence) -> Finding | None:
    if BAD not in evidence.outcomes:
        return None
    finding = judge_bad_id(evidence, BAD)
    if finding.status == "failed" and evidence.case.problem.name == UNDECLARED.problem.name and _ignores(evidence):
        return replace(PASSED, note=SEEMS_TO_IGNORE)
    return finding


def judge_bad_id(evidence: Evidence, scenario: Scenario) -> Finding:
    """Judge ``scenario``'s call with a bad class id: fail on a crash, a hang, or a number for that token."""
    case, outcome = evidence.case, evidence.outcomes[scenario]
    bad = f"class id {bad_id(case)} of {case.partition.classes} classes"
    if "candidates" in case.problem.options:
        bad = f"the target {bad_id(case)}, which is not among its candidates,"
    if outcome.lost:
        cause, message = f"a bad class id ends in a {outcome.lost.kind}", f"with {bad}: {outcome.lost.message}"
        return replace(failures.unfinished(outcome), cause=cause, message=message)
    results = {rank: call.results for rank, call in evidence.calls(scenario).items() if call.results}
    for spec, ranks, at in results_with_the_token(case):
        if not results.keys() >= set(ranks):
            continue
        value = sum(float(results[rank][spec.name][at]) for rank in ranks)
        if not math.isnan(value):
            where = describe.place(case, spec, _token(case)) if spec.has_tokens else ""
            words = f"{bad}{where} gives the {spec.name} {value:.6g}, where it should raise or give NaN"
            return failed("a bad class id passes silently", f"rank {ranks[0]}: {words}", "unguarded")
    # A rank that doesn't hold the token cannot know of the bad id, so it may be left waiting if another rank raised.
    for rank in outcome.stranded:
        if not outcome.errors or holds_the_token(case, rank):
            return failed("only some ranks raise", f"with {bad}: {failures.unfinished(outcome).message}", kind="hang")
    return PASSED


def results_with_the_token(case: Case) -> Iterator[tuple[Spec, list[int], tuple[int, ...]]]:
    """Yield each result that the bad id enters, the global ranks whose values add up to it, and its index there."""
    layout, specs = layouts.of(case), operations.of(case).specs(case)
    for spec in (specs[name] for name in ("loss", "log_probs") if name in case.returns):
        for members in case.grouping.members:
            for piece in layout.pieces(case, spec):
                region = layout.region(case, spec, piece.ranks[0])
                at = local_token(case, _token(case), region) if spec.has_tokens else ()
                if at is not None:
                    yield spec, [members[rank] for rank in piece.ranks], at


def holds_the_token(case: Case, rank: int) -> bool:
    """Return whether the token with the bad id is among those of this global rank."""
    holding = layouts.of(case).holding(case, case.grouping.locate(rank)[1])
    return local_token(case, _token(case), holding.tokens) is not None


def _token(case: Case) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(bad_token(case), case.tokens))


def _ignores(evidence: Evidence) -> bool:
    """Return whether the results match those of a loss that ignores the token with the bad id."""
    case = evidence.case
    with_the_token_ignored = functools.partial(operations.of(case).make, case, evidence.seed, bad_id=bad_id(case))
    ignoring = replace(evidence, source=with_the_token_ignored)
    found = rules.against_the_reference(ignoring, evidence.results(evidence.calls(BAD)), 0)
    return found is not None and found.status == "passed"
