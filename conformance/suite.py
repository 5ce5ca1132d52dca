"""The suite as pytest tests, one for each implementation and case.

pytest --pyargs conformance.suite --xent-impl my_adapters.py
"""

import pickle
from collections.abc import Iterator
from dataclasses import replace

import pytest

from conformance import plugin, wings
from conformance.core.errors import UsageError
from conformance.core.wording import printable
from conformance.engine import execution, preparation
from conformance.engine.problems import BaseProblem
from conformance.engine.subject import AnySubject
from conformance.report import summary

_PLAN = pytest.StashKey[preparation.Plan]()


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    config, shared = metafunc.config, plugin.shared(metafunc.config)
    try:
        plan = config.stash[_PLAN] = wings.plan(config.option.xent_impl or [], plugin.settings(config))
    except UsageError as error:
        shared["xent_problems"] = [str(error)]
        raise pytest.Collector.CollectError(f"conformance: {error}") from None
    shared["xent_asked"] = pickle.dumps(replace(plan.asked, select=config.option.keyword or None))
    shared.setdefault("xent_problems", []).extend(plan.errors)
    pairs = [pytest.param(one, case, id=f"{one.name}-{case.id}") for one, cases in plan.work.items() for case in cases]
    metafunc.parametrize(("implementation", "case"), pairs)


@pytest.fixture(scope="module")
def xent_engine(pytestconfig: pytest.Config) -> Iterator[execution.Engine]:
    plan = pytestconfig.stash[_PLAN]
    with execution.Engine(plan.settings, plan.baseline) as running:
        yield running
    plugin.shared(pytestconfig)["xent_problems"] += running.errors


def test_conforms(
    implementation: AnySubject, case: BaseProblem, xent_engine: execution.Engine, request: pytest.FixtureRequest
) -> None:
    try:
        run = request.node.stash[plugin.RUN] = xent_engine.run(implementation, case)
    except UsageError as error:
        plugin.shared(request.config)["xent_problems"].append(str(error))
        request.session.shouldstop = "the suite cannot go on"
        pytest.skip(f"conformance: {error}")
    if run.failed:
        blocks = [summary.block(result, run.replay) for result in summary.gravest_first(run.failures)]
        pytest.fail(printable("\n".join([*blocks, *run.notes])), pytrace=False)
    excuse = run.excuse
    if excuse:
        end = pytest.xfail if excuse.status == "xfailed" or excuse.tolerated else pytest.skip
        end(printable(f"{summary.status(excuse)}: {excuse.message}"))
