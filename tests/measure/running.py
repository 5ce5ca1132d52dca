"""Running an adapter only until a question about it is answered."""

from dataclasses import replace

from conformance.core.ids import CaseId
from conformance.core.settings import Settings
from conformance.engine.execution import Engine
from tests.subjects import loaded, planned

# Most faults show on two ranks, so those go first.
WORLDS = (2, 1, 4, 3)


def failures(adapter, level, worlds=WORLDS, wanted=lambda problem: True, **settings):
    """Each failing problem with its failed results, one at a time."""
    settings = Settings(level=level, world_sizes=worlds, **settings)
    subject = loaded(adapter)
    with Engine(settings) as engine:
        for problem in filter(wanted, subject.problems(settings)):
            run = engine.run(subject, problem)
            if run.failed:
                yield problem, [result for result in run.results if result.status == "failed"]


def over_seeds(adapter, seeds, stride=1):
    """Each result of level quick on two ranks. A case's seeds follow one another, so that it compiles once.

    With a ``stride``, each seed has only one in that many cases, in turn.
    """
    settings = Settings(level="quick", world_sizes=(2,))
    subject = loaded(adapter)
    with Engine(settings) as engine:
        for index, problem in enumerate(subject.problems(settings)):
            for seed in seeds[index % stride :: stride]:
                for result in engine.run(subject, problem, seed).results:
                    yield replace(result, case=f"{result.case} --seed {seed}")


def first_failure(adapter, check, level, **keywords):
    """The first failed result of this check, or of any if ``check`` is None."""
    results = (result for _, failed in failures(adapter, level, **keywords) for result in failed)
    return next((result for result in results if check in (None, result.check)), None)


def staged_failures(adapter, level="standard", **settings):
    """Each failed result of the level. The order only saves time: the crossed cases are many, and seldom first."""

    def late(problem):
        return problem.name.startswith(("mixed", "crossed")) or problem.edition < 2

    stages = [("quick", (2,), lambda problem: True), ("quick", (4,), lambda problem: not problem.grouping.whole)]
    stages += [(level, (2,), lambda problem: not late(problem)), (level, (2,), late)]
    stages += [(level, (4, 1, 3), lambda problem: True)]
    seen = set()
    for each, worlds, wanted in stages:
        problems = planned(adapter).problems(Settings(level=each, world_sizes=worlds, **settings))
        chosen = {problem.id for problem in problems if wanted(problem)} - seen
        seen |= chosen
        for _, failed in failures(adapter, each, worlds, among(chosen), **settings):
            yield from failed


def among(ids):
    return lambda problem: problem.id in ids


def twins(adapter, bases):
    """The correct losses that have its declaration."""
    found = [base for base in bases if _declaration(base) == _declaration(adapter)]
    assert found, f"{adapter.name} has no correct twin"
    return found


def _declaration(adapter):
    return adapter.operation, adapter.case_prefix, adapter.supports


def telling_failure(adapter, bases):
    """The first failure that the fault itself causes: its twins pass that check there."""
    correct = twins(adapter, bases)
    for result in staged_failures(adapter):
        case = CaseId.parse(result.case)
        there = {"worlds": (case.grouping.world,), "wanted": among({case})}
        if not any(first_failure(twin, result.check, "standard", **there) for twin in correct):
            return result
    return None
