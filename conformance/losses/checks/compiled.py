"""The ``compiled`` check: what passes in eager mode passes under ``torch.compile``, bad class ids included."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from conformance.core import severities, torch_internals
from conformance.core.declaration import Adapter
from conformance.engine.finding import PASSED, Finding
from conformance.losses import operations
from conformance.losses.calls.caller import ONCE, OTHER, Caller, Scenario
from conformance.losses.cases.case import Case
from conformance.losses.cases.choices import Compilation
from conformance.losses.cases.problem import Family, edition, family
from conformance.losses.cases.table import EVERYTHING, WEIGH
from conformance.losses.checks import bad_target
from conformance.losses.checks.agreement import Agreement
from conformance.losses.checks.base import Check, Probe
from conformance.losses.checks.collectives import Collectives
from conformance.losses.checks.completes import Completes
from conformance.losses.checks.gradient import Gradient
from conformance.losses.checks.loss import Loss
from conformance.losses.checks.non_mutation import NonMutation
from conformance.losses.judge import rules
from conformance.losses.judge.evidence import Evidence
from conformance.losses.operations import sampled


def _family(
    name: str, quick: str, standard: str, backend: str = "aot_eager", dynamic: bool = False, **fields: Any
) -> Family:
    """Build a family of this check. Compiling takes seconds, so below level full it runs at one world size only."""
    fields |= {"compilation": Compilation(backend, dynamic), "bad_id": "end"}
    limits: dict[str, Any] = {"one_world": "standard", "time_limit": 10, "optional": True, "targets": "edges"}
    return family(name, quick, standard, standard, probe="compiled", **limits | fields)


_UNWEIGHTED: dict[str, Any] = {"options": EVERYTHING, "ignored": "some", "scale": 3.0}
_MEAN: dict[str, Any] = {"reduction": "mean", "ignored": "some"}
_OPTIONS: dict[str, Any] = _UNWEIGHTED | {"options": EVERYTHING | WEIGH}
FAMILIES = edition(
    2,
    _family("compiled_mean", "fp32", "fp32", reduction="mean", ignored="some"),
    _family("compiled_options", "", "fp32", reduction="mean", split="ragged", padding="few", **_UNWEIGHTED),
    _family("compiled_masks", "", "fp16", rows="masked_shard", offset=-1, memory="transposed", upstream="large"),
    _family("compiled_dynamic", "", "fp32", dynamic=True, reduction="sum", options=WEIGH, ignored="some", scale=1000.0),
    _family("compiled_no_grad", "", "bf16", mode="no_grad", reduction="mean", **_OPTIONS),
    _family("inductor_options", "", "fp32", "inductor", reduction="mean", **_OPTIONS),
    _family("inductor_per_token", "", "bf16", "inductor", ignored="some", scale=30.0),
)
FAMILIES += edition(
    3,
    _family("compiled_candidates", "", "fp32", **sampled.fields(options={"temperature": 0.7}, ignored="some")),
    _family(
        "compiled_ahead", "", "fp32", options={"ahead": 3}, needs=frozenset({"ahead"}), layouts=("batch",), **_MEAN
    ),
)


def _compile(caller: Caller) -> None:
    """Make ``caller`` use the compiled adapter, which all the scenarios of a case share.

    ``caller.extra`` becomes a list with one entry for each graph that has been compiled.
    """
    asked, function = caller.case.problem.compilation, caller.function
    if caller.rank.kept.get("compiled for") != caller.case:
        graphs: list[None] = []
        backend = torch_internals.counting_backend(asked.backend, lambda: graphs.append(None))
        compiled = torch.compile(lambda *a, **k: function(*a, **k), backend=backend, dynamic=asked.dynamic)
        caller.rank.kept |= {"compiled for": caller.case, "compiled": (compiled, graphs)}
    caller.function, caller.extra = caller.rank.kept["compiled"]


def _first(caller: Caller) -> None:
    _compile(caller)
    caller.call(0)


def _second(caller: Caller) -> None:
    """Call the compiled adapter on other inputs, to expose values that were baked into the graph."""
    _compile(caller)
    caller.call(1)


def _bad(caller: Caller) -> None:
    _compile(caller)
    bad_target.call_with_a_bad_id(caller)


FIRST, SECOND = Scenario("compiled", _first, isolated=True), Scenario("compiled again", _second, isolated=True)
BAD = Scenario("compiled, with a bad id", _bad, isolated=True, asserts=True)
# In eager mode a bad id may well raise or crash, and that is for `bad_target` to judge.
EAGER_BAD = replace(bad_target.BAD, isolated=True)
_SAME_VERDICTS: tuple[Check, ...] = (Completes(), Loss(), Gradient(), NonMutation(), Agreement(), Collectives())


class Compiled(Probe):
    name, edition = "compiled", 2
    order = 2

    def families(self, adapter: Adapter) -> Sequence[Family]:
        return FAMILIES

    def scenarios(self, case: Case) -> Sequence[Scenario]:
        reads_ids = operations.of(case).reads_ids(case.returns)
        return OTHER, FIRST, SECOND, *([BAD, EAGER_BAD] if reads_ids else [])

    def judge(self, evidence: Evidence) -> Finding | None:
        outcomes = evidence.outcomes
        if FIRST not in outcomes:
            return None
        for error in outcomes[FIRST].errors.values() if not outcomes[FIRST].lost else ():
            if "InvalidCxxCompiler" in error.summary:
                return Finding("skipped", "Inductor needs a C++ compiler")
            return Finding("unsupported", f"cannot be compiled: {error.summary.splitlines()[0]}")
        if outcomes[FIRST].finished and not any(log.extra for log in outcomes[FIRST].payloads.values()):
            return Finding("unsupported", "torch.compile captured no graph, so the whole loss ran eagerly")
        eager = evidence.with_outcomes({scenario: outcomes[scenario] for scenario in (ONCE, OTHER)})
        compiled = evidence.with_outcomes(
            {a: outcomes[b] for a, b in ((ONCE, FIRST), (OTHER, SECOND)) if b in outcomes}
        )
        pairs = [(check.judge(eager), check.judge(compiled)) for check in _SAME_VERDICTS]
        if BAD in outcomes and EAGER_BAD in outcomes:
            pairs.append((bad_target.judge_bad_id(evidence, EAGER_BAD), bad_target.judge_bad_id(evidence, BAD)))
        worse = [found for before, after in pairs if before and after and (found := _worse(before, after))]
        circumstance = f"when compiled by {evidence.case.problem.compilation.backend}"
        return rules.during(circumstance, found) if (found := rules.worst(worse)) else PASSED


def _worse(eager: Finding, compiled: Finding) -> Finding | None:
    """Return the compiled call's failure if the eager call passed, or failed in a less grave way."""
    if compiled.status != "failed" or eager.status == "passed":
        return compiled if compiled.status == "failed" else None
    is_graver = eager.status == "failed" and severities.order(compiled.severity) < severities.order(eager.severity)
    return replace(compiled, edition=3) if is_graver else None
