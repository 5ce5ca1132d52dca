"""The suite as pytest tests, one for each implementation and case.

pytest --pyargs conformance.suite --xent-impl my_adapters.py
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from conformance import api, plugin
from conformance.errors import UsageError
from conformance.report import terminal
from conformance.report.model import JUDGED

if TYPE_CHECKING:
    from conformance.cases.case import Case
    from conformance.loading import Implementation
    from conformance.runner.session import Runner


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    try:
        work = api.prepare(metafunc.config.option.xent_impl or [], plugin.settings(metafunc.config))
    except UsageError as error:
        raise pytest.Collector.CollectError(f"conformance: {error}") from None
    pairs = [pytest.param(each, case, id=f"{each.name}-{case.id}") for each, cases in work for case in cases]
    metafunc.parametrize(("implementation", "case"), pairs)


@pytest.fixture(scope="module")
def xent_runner(pytestconfig: pytest.Config) -> Iterator[Runner]:
    from conformance.runner.session import Runner

    with Runner(plugin.settings(pytestconfig)) as runner:
        yield runner


def test_conforms(
    implementation: Implementation, case: Case, xent_runner: Runner, request: pytest.FixtureRequest
) -> None:
    try:
        run = xent_runner.run(implementation, case)
    except UsageError as error:
        pytest.exit(f"conformance: {error}", returncode=2)
    first = run.results[0]
    subjects = [implementation.name]
    if first.status != "unsupported" and case.grouping.world in (xent_runner.settings.world_sizes or ()):
        subjects.append(f"{implementation.name} at world size {case.grouping.world}")
    if case.file:
        subjects.append(str(xent_runner.settings.logits))
    judged = any(result.check == "loss" and result.status in JUDGED for result in run.results)
    request.node.user_properties.append((plugin.PROPERTY, (subjects, judged)))

    if failures := [result for result in run.results if result.status == "failed"]:
        pytest.fail("\n".join(terminal.block(result, run.replay) for result in failures), pytrace=False)
    if first.status not in JUDGED:
        pytest.skip(f"{first.status}: {first.message}")
