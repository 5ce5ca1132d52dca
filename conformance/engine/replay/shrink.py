"""``replay --shrink``: the smallest input with which a case still fails in the same way."""

from typing import Any

from conformance.engine.execution import Engine
from conformance.engine.problems import BaseProblem, Failure
from conformance.engine.subject import AnySubject
from conformance.report import summary
from conformance.report.model import Result

# A small input shows a fault only for some values, so each size is tried with this many seeds.
SEEDS = 4


def shrink(engine: Engine, subject: AnySubject, failure: Failure[Any]) -> Failure[Any]:
    """Run the smaller problems that the subject proposes, and return the smallest that fails as ``failure`` does."""
    original, smallest = summary.gravest_first(failure.run.failures)[0], failure
    seeds = range(failure.seed, failure.seed + (1 if original.cause == "a hang" else SEEDS))

    def still_fails(problem: BaseProblem) -> bool:
        nonlocal smallest
        for seed in seeds:
            engine.start_over()
            case_run = engine.run(subject, problem, seed)
            if any(_is_the_same_failure(result, original) for result in case_run.failures):
                smallest = Failure(problem, seed, case_run)
                return True
        return False

    subject.shrink(failure.problem, still_fails)
    return smallest


def _is_the_same_failure(result: Result, original: Result) -> bool:
    """Return whether two failures have the same check, severity and cause.

    Wrong numbers may lose their likely cause on a tiny input, but must not gain another that fits by chance.
    """
    if (result.check, result.severity) != (original.check, original.severity):
        return False
    names_no_cause = original.check in ("loss", "gradient") and not (result.diagnosis and result.diagnosis.fitting)
    return names_no_cause or result.cause == original.cause
