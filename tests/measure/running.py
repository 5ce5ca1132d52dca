"""Running an adapter only until a question about it is answered."""

from conformance import loading
from conformance.cases.plan import plan
from conformance.runner.session import Runner
from conformance.settings import Settings

# Most faults show on two ranks, so those go first.
WORLDS = (2, 1, 4, 3)


def failures(adapter, level, worlds=WORLDS, wanted=lambda case: True, **settings):
    """Each failing case with its failed results, one at a time."""
    settings = Settings(level=level, world_sizes=worlds, **settings)
    (implementation,) = loading.resolve([adapter])
    with Runner(settings) as runner:
        for case in filter(wanted, plan(adapter, settings)):
            run = runner.run(implementation, case)
            if run.failed:
                yield case, [result for result in run.results if result.status == "failed"]


def first_failure(adapter, check, level, **keywords):
    """The first failed result of this check, or of any if ``check`` is None."""
    results = (result for _, failed in failures(adapter, level, **keywords) for result in failed)
    return next((result for result in results if check in (None, result.check)), None)
