"""The ``reuse`` check: two calls in flight don't disturb each other; a second backward repeats the first or raises."""

import functools
from collections.abc import Callable
from typing import Any

from conformance.engine import failures
from conformance.engine.finding import PASSED, Finding
from conformance.losses.calls.caller import ONCE, OTHER, Caller, Scenario
from conformance.losses.cases.case import Case
from conformance.losses.cases.choices import Tag
from conformance.losses.cases.problem import edition, family
from conformance.losses.cases.table import EVERYTHING, SOME_MEAN, WEIGH
from conformance.losses.checks.registry import check
from conformance.losses.judge import rules
from conformance.losses.judge.evidence import Evidence
from conformance.losses.operations import sampled

FAMILIES = edition(
    1,
    family("reuse", "fp32 bf16", probe="reuse"),
    family("reuse_options", probe="reuse", options=EVERYTHING | WEIGH, ignored="some", reduction="mean", optional=True),
    slow_network=False,
)
FAMILIES += edition(  # code that expects no backward is likely to reuse its buffers
    2,
    *(
        family(f"reuse_{mode}_{reduction}", "", "fp32 bf16", probe="reuse", mode=mode, reduction=reduction)
        for mode, reduction in (("no_grad", "none"), ("no_grad", "mean"), ("frozen", "none"))
    ),
)
FAMILIES += edition(
    3,
    # A DTensor does not see that its local tensor was written to, so the mesh layout has no such case.
    family("reuse_refilled", "fp32", "fp32", "fp32", probe="reuse", tags={Tag.REFILL}, options={"temperature": True},
           ignored="some", optional=True, layouts=("vocab", "sequence", "batch"), one_world="full"),
    family("reuse_candidates", "fp32", "fp32 bf16", probe="reuse", one_world="quick", **sampled.fields()),
    family("reuse_candidates_refilled", "fp32", "fp32", "fp32", probe="reuse", tags={Tag.REFILL}, one_world="full",
           **sampled.fields()),
    family("reuse_other_options", "fp32", "fp32", "fp32", probe="reuse", tags={Tag.OTHER_OPTIONS}, one_world="full",
           options={**EVERYTHING, "beta": 0.2, "ahead": 3}, scale=3.0, optional=True, **SOME_MEAN),
)  # fmt: skip
_VARIED = ("ahead", "temperature", "label_smoothing", "softcap", "z_loss", "beta")


def _interleaved(caller: Caller) -> None:
    # A joint backward handles the second call first. Two separate backwards then test the opposite order.
    both = caller.invocation(0), caller.invocation(1)
    caller.forward(*both)
    caller.backward(*both)
    both = caller.invocation(0), caller.invocation(1)
    caller.forward(*both)
    for invocation in both:
        caller.backward(invocation)


def _twice(caller: Caller) -> None:
    invocation = caller.invocation()
    caller.forward(invocation)
    caller.backward(invocation, retain=True)
    caller.record(invocation)
    caller.backward(invocation)


def _refilled(caller: Caller) -> None:
    invocation = caller.invocation()
    caller.forward(invocation)
    invocation.overwrite_labels(caller.inputs(1))
    caller.backward(invocation)


def _varied(case: Case) -> list[tuple[str, int]]:
    """List the case's options that are to be varied, each with the set of inputs to use for it: 1 and 0 in turn."""
    names = [name for name in _VARIED if name in case.problem.options]
    return [(name, (index + 1) % 2) for index, name in enumerate(names)]


def _between_other_calls(function: Callable[..., Any], name: str, *arguments: Any, **options: Any) -> Any:
    """Call ``function`` as asked, between two calls on the same tensors in which the option ``name`` is halved."""
    other = options | {name: options[name] // 2 if name == "ahead" else options[name] / 2}
    return [function(*arguments, **keywords) for keywords in (other, options, other)][1]


def _other_options(caller: Caller) -> None:
    function = caller.function
    for name, variant in _varied(caller.case):
        caller.function = functools.partial(_between_other_calls, function, name)
        caller.call(variant)


OTHER_OPTIONS = Scenario("other options", _other_options, isolated=True)
REFILLED = Scenario("refilled", _refilled, isolated=True)
INTERLEAVED = Scenario("interleaved", _interleaved, may_raise=True)
TWICE = Scenario("twice", _twice, may_raise=True)


def _scenarios(case: Case) -> list[Scenario]:
    if Tag.OTHER_OPTIONS in case.problem.tags:  # first, so that no cache has seen the second set of inputs
        return [OTHER_OPTIONS, OTHER]
    return [REFILLED] if Tag.REFILL in case.problem.tags else [OTHER, INTERLEAVED, TWICE]


@check(edition=1, families=lambda adapter: FAMILIES, scenarios=_scenarios)
def reuse(evidence: Evidence) -> Finding | None:
    if REFILLED in evidence.outcomes:
        return _judge_refilled(evidence)
    if OTHER_OPTIONS in evidence.outcomes:
        return _judge_other_options(evidence)
    together, twice = evidence.outcomes.get(INTERLEAVED), evidence.outcomes.get(TWICE)
    if together is None:
        return None
    if not together.finished:
        return failures.unfinished(together).during("with two calls in flight")
    for index, variant in enumerate((0, 1, 0, 1)):
        calls, alone = evidence.calls(INTERLEAVED, index), evidence.plain_calls[variant]
        difference = rules.differs_from_single_call(evidence, calls, alone, variant)
        if difference:
            return difference.during("with two calls in flight", against="each call alone")
    if twice is None:
        return None
    if twice.refused and all(error.phase == "backward" for error in twice.errors.values()):
        return Finding("passed", "a second backward raises")
    if not twice.finished:
        return failures.unfinished(twice).during("in a second backward")
    difference = rules.differs_from_single_call(evidence, evidence.calls(TWICE, 1), evidence.calls(TWICE, 0), 0)
    return difference.during("in a second backward", against="the first") if difference else PASSED


def _judge_other_options(evidence: Evidence) -> Finding | None:
    """Fail if a result changes when other calls use the same tensors with other options, as one model's heads do."""
    outcome = evidence.outcomes[OTHER_OPTIONS]
    if any(call.mutations for call in evidence.calls(ONCE).values()):
        return None  # the first call spoils the next one's input, which is for `non_mutation` to say
    if not outcome.finished:
        return failures.unfinished(outcome).during("between calls with other options")
    for index, (name, variant) in enumerate(_varied(evidence.case)):
        calls, alone = evidence.calls(OTHER_OPTIONS, index), evidence.plain_calls.get(variant, {})
        difference = rules.differs_from_single_call(evidence, calls, alone, variant)
        if difference:
            return difference.during(f"between calls with another {name}", against="a single call")
    return PASSED


def _judge_refilled(evidence: Evidence) -> Finding:
    """Judge a call whose labels were overwritten between forward and backward.

    It passes if backward gives the gradient for the original labels, or raises as autograd does for a saved tensor.
    """
    outcome, circumstance = evidence.outcomes[REFILLED], "when the labels' buffers are refilled before backward"
    if outcome.errors and not outcome.lost and all(error.phase == "backward" for error in outcome.errors.values()):
        return Finding("passed", f"it raises {circumstance}")
    if not outcome.finished:
        return failures.unfinished(outcome).during(circumstance)
    difference = rules.differs_from_single_call(evidence, evidence.calls(REFILLED), evidence.calls(ONCE), 0)
    if difference:
        advice = "keep such tensors with save_for_backward, which detects this, and not as attributes of ctx"
        return difference.during(circumstance, against="a single call").with_line(advice)
    return PASSED
