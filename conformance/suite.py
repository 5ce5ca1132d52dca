"""The suite as pytest tests, one for each implementation and case.

pytest --pyargs conformance.suite --xent-impl my_adapters.py
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from conformance import api, plugin
from conformance.errors import UsageError
from conformance.report import summary
from conformance.report.model import JUDGED, NOT_RUN

if TYPE_CHECKING:
    from conformance.baseline.document import Baseline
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


@pytest.fixture(scope="module")
def xent_baseline(pytestconfig: pytest.Config) -> Baseline | None:
    return api.read_baseline(plugin.settings(pytestconfig))


def test_conforms(
    implementation: Implementation,
    case: Case,
    xent_runner: Runner,
    xent_baseline: Baseline | None,
    request: pytest.FixtureRequest,
) -> None:
    try:
        run = xent_runner.run(implementation, case)
    except UsageError as error:
        pytest.exit(f"conformance: {error}", returncode=2)
    if xent_baseline is not None:
        from conformance.baseline import gate

        run = gate.apply(xent_baseline, run)
    first = run.results[0]
    subjects = [implementation.name]
    if first.status != "unsupported" and case.grouping.world in (xent_runner.settings.world_sizes or ()):
        subjects.append(f"{implementation.name} at world size {case.grouping.world}")
    if first.message.startswith(NOT_RUN):
        subjects.append(f"the cases of {implementation.name} that were {first.message}")
    if case.file:
        subjects.append(str(xent_runner.settings.logits))
    judged = any(result.check == "loss" and result.status in JUDGED for result in run.results)
    request.node.user_properties.append((plugin.PROPERTY, (subjects, judged)))

    if run.failed:
        blocks = [summary.block(result, run.replay) for result in run.failures]
        pytest.fail(summary.printable("\n".join([*blocks, *run.notes])), pytrace=False)
    if excuse := run.excuse:
        (pytest.xfail if excuse.status == "xfailed" else pytest.skip)(
            summary.printable(f"{excuse.status}: {excuse.message}")
        )
