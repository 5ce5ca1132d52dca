"""Running an adapter only until a question about it is answered."""

from conformance import planning
from conformance.engine import Engine
from conformance.loading.resolving import resolve
from conformance.settings import Settings

# Most faults show on two ranks, so those go first.
WORLDS = (2, 1, 4, 3)


def failures(adapter, level, worlds=WORLDS, wanted=lambda problem: True, **settings):
    """Each failing problem with its failed results, one at a time."""
    settings = Settings(level=level, world_sizes=worlds, **settings)
    (implementation,) = resolve([adapter])
    with Engine(settings) as engine:
        for problem in filter(wanted, planning.problems(implementation.adapter, settings)):
            run = engine.run(implementation, problem)
            if run.failed:
                yield problem, [result for result in run.results if result.status == "failed"]


def first_failure(adapter, check, level, **keywords):
    """The first failed result of this check, or of any if ``check`` is None."""
    results = (result for _, failed in failures(adapter, level, **keywords) for result in failed)
    return next((result for result in results if check in (None, result.check)), None)
