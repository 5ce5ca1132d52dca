"""The ``compiled`` check: what passes in eager mode passes under ``torch.compile``, bad class ids included."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from conformance.core import severities, torch_internals
from conformance.engine.finding import PASSED, Finding
from conformance.losses import operations
from conformance.losses.calls.caller import ONCE, OTHER, Caller, Scenario
from conformance.losses.cases.case import Case
from conformance.losses.cases.choices import Compilation
from conformance.losses.cases.problem import Family, edition, family
from conformance.losses.cases.table import EVERYTHING, SOME_MEAN, WEIGH
from conformance.losses.checks import bad_target
from conformance.losses.checks.registry import CHECKS, check
from conformance.losses.judge import rules
from conformance.losses.judge.evidence import Evidence
from conformance.losses.operations import predictions, sampled, token_weights


def _family(
    name: str, quick: str, standard: str, backend: str = "aot_eager", dynamic: bool = False, **fields: Any
) -> Family:
    """Define a test case of this check. Compiling takes seconds, so below level full it runs at one world size only."""
    fields |= {"compilation": Compilation(backend, dynamic), "bad_id": "end"}
    limits: dict[str, Any] = {"one_world": "standard", "time_limit": 10, "optional": True, "targets": "edges"}
    return family(name, quick, standard, standard, probe="compiled", **limits | fields)


_UNWEIGHTED: dict[str, Any] = {"options": EVERYTHING, "ignored": "some", "scale": 3.0}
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
        "compiled_ahead", "", "fp32", options={"ahead": 3}, needs=frozenset({"ahead"}), layouts=("batch",), **SOME_MEAN
    ),
)
FAMILIES += edition(
    4,
    _family("compiled_predictions", "", "bf16", **predictions.fields(**SOME_MEAN)),
    _family("compiled_token_weight", "", "fp32", **token_weights.fields(**SOME_MEAN)),
)


def _compiled(run: Callable[[Caller], None], caller: Caller) -> None:
    """Call ``run(caller)`` with the loss under ``torch.compile``. All the calls of a case share one compiled function.

    ``caller.extra`` becomes a list with one entry for each graph that has been compiled.
    """
    asked, function = caller.case.problem.compilation, caller.function
    if caller.rank.kept.get("compiled for") != caller.case:
        graphs: list[None] = []
        backend = torch_internals.counting_backend(asked.backend, lambda: graphs.append(None))
        wrapped = torch.compile(lambda *a, **k: function(*a, **k), backend=backend, dynamic=asked.dynamic)
        caller.rank.kept |= {"compiled for": caller.case, "compiled": (wrapped, graphs)}
    caller.function, caller.extra = caller.rank.kept["compiled"]
    run(caller)


FIRST = Scenario("compiled", functools.partial(_compiled, ONCE.run), isolated=True)
# This one has other inputs, to expose values that were baked into the graph.
SECOND = Scenario("compiled again", functools.partial(_compiled, OTHER.run), isolated=True)
BAD = Scenario("compiled, with a bad id", functools.partial(_compiled, bad_target.BAD.run), isolated=True, asserts=True)
# In eager mode a bad id may well raise or crash, and that is for `bad_target` to judge.
EAGER_BAD = replace(bad_target.BAD, isolated=True)
_REPEATED = ("completes", "loss", "gradient", "non_mutation", "agreement", "collectives")  # on the compiled calls


def _scenarios(case: Case) -> list[Scenario]:
    reads_ids = operations.of(case).reads_ids(case.returns)
    return [OTHER, FIRST, SECOND, *([BAD, EAGER_BAD] if reads_ids else [])]


@check(edition=2, order=2, families=lambda adapter: FAMILIES, scenarios=_scenarios)
def compiled(evidence: Evidence) -> Finding | None:
    outcomes = evidence.outcomes
    if FIRST not in outcomes:
        return None
    errors = list(outcomes[FIRST].errors.values())
    if errors and not outcomes[FIRST].lost:
        if "InvalidCxxCompiler" in errors[0].summary:
            return Finding("skipped", "Inductor needs a C++ compiler")
        return Finding("unsupported", f"cannot be compiled: {errors[0].summary.splitlines()[0]}")
    if outcomes[FIRST].finished and not any(log.extra for log in outcomes[FIRST].payloads.values()):
        return Finding("unsupported", "torch.compile captured no graph, so the whole loss ran eagerly")
    eager = evidence.with_outcomes({ONCE: outcomes[ONCE], OTHER: outcomes[OTHER]})
    second = {OTHER: outcomes[SECOND]} if SECOND in outcomes else {}
    when_compiled = evidence.with_outcomes({ONCE: outcomes[FIRST], **second})
    pairs = [(CHECKS[name].judge(eager), CHECKS[name].judge(when_compiled)) for name in _REPEATED]
    if BAD in outcomes and EAGER_BAD in outcomes:
        pairs.append((bad_target.judge_bad_id(evidence, EAGER_BAD), bad_target.judge_bad_id(evidence, BAD)))
    worst = rules.worst(_if_worse(before, after) for before, after in pairs if before and after)
    return worst.during(f"when compiled by {evidence.case.problem.compilation.backend}") if worst else PASSED


def _if_worse(eager: Finding, when_compiled: Finding) -> Finding | None:
    """Return the compiled call's failure if the eager call passed, or failed in a less grave way; else None."""
    if when_compiled.status != "failed":
        return None
    if eager.status == "passed":
        return when_compiled
    is_graver = eager.status == "failed" and severities.order(when_compiled.severity) < severities.order(eager.severity)
    return replace(when_compiled, edition=3) if is_graver else None
