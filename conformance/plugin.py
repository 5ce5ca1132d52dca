"""The pytest plugin: the ``--xent-*`` options, and the suite's verdict at the end of a run.

pytest loads it in every run, even of unrelated projects, so it imports no torch.
"""

import pickle
import re
from collections.abc import Generator
from typing import Any

import pytest

from conformance.core.flags import FLAGS
from conformance.core.ids import CaseId
from conformance.core.settings import Settings
from conformance.core.wording import printable
from conformance.engine import coverage
from conformance.report import consensus
from conformance.report.model import CaseRun
from conformance.report.report import Report

RUN = pytest.StashKey[CaseRun]()  # where each of the suite's tests stores its results
_SHARED = pytest.StashKey[dict[str, Any]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("xent", "sharded cross-entropy checks (pytest --pyargs conformance.suite)").addoption
    add("--xent-impl", action="append", metavar="IMPL", help="a loss or trainer to check; may repeat (default: impls)")
    for name, keywords in FLAGS.items():
        add(f"--xent-{name.replace('_', '-')}", **keywords)


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # under xdist, only the controller sees every report
        config.pluginmanager.register(_Verdict(config))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config: pytest.Config, log: Any) -> Any:
    """Under plain ``-n``, send all cases that share a pool of ranks to one worker. Other runs are left alone."""
    has_suite = config.option.xent_impl or any(re.search(r"conformance[./]suite", path) for path in config.args)
    if not has_suite or config.option.dist != "load":
        return None
    from xdist.scheduler import LoadScopeScheduling

    class ByPool(LoadScopeScheduling):  # type: ignore[misc]
        def _split_scope(self, nodeid: str) -> str:
            return pool_of(nodeid)

    return ByPool(config, log)


def pool_of(nodeid: str) -> str:
    """Return a test's scheduling key: its implementation and number of ranks, or ``nodeid`` outside the suite."""
    found = CaseId.ending(nodeid.partition("::test_conforms[")[2].removesuffix("]"))
    return f"{found[0]} on {found[1].grouping.world}" if found else nodeid


def settings(config: pytest.Config) -> Settings:
    """Build the run's settings from the ``--xent-*`` options."""
    return Settings.parse(**{name: getattr(config.option, f"xent_{name}") for name in FLAGS})


def shared(config: pytest.Config) -> dict[str, Any]:
    """Return the dict in which the suite records what was requested and what could not be checked.

    Under xdist this is the worker's output, which is sent to the controller when the worker ends.
    """
    return config.workeroutput if hasattr(config, "workeroutput") else config.stash.setdefault(_SHARED, {})


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    report = yield
    if call.when == "call" and RUN in item.stash:
        report.xent_run = pickle.dumps(item.stash[RUN])  # xdist passes on a report's attributes, and JUnit does not
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    """Report the mistake ``--xent-impl a.py b.py``, in which pytest takes ``b.py`` for a file of tests."""
    report = yield
    named = isinstance(collector, pytest.Module) and collector.session.isinitpath(collector.path)
    if named and collector.config.option.xent_impl and report.passed and not report.result:
        problem = f"{collector.path.name} has no tests: if it is to be checked, give it an --xent-impl of its own"
        shared(collector.config).setdefault("xent_problems", []).append(problem)
    return report


class _Verdict:
    """A plugin that gathers the suite's results, and reaches the same verdict as ``conformance check``."""

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._report = config, Report()
        self._outputs = [shared(config)]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        pickled = getattr(report, "xent_run", None)
        if pickled:
            run: CaseRun = pickle.loads(pickled)
            self._report.runs.append(run)
            for plugin in self._config.pluginmanager.get_plugins():
                if type(plugin).__name__ == "LogXML":  # outside the root folder, pytest would give no class
                    plugin.node_reporter(report).add_attribute("classname", printable(run.implementation))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        self._outputs.append(getattr(node, "workeroutput", {}))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        report, option = self._report, self._config.option
        report.problems += dict.fromkeys(p for output in self._outputs for p in output.get("xent_problems", ()))
        asked = next((pickle.loads(output["xent_asked"]) for output in self._outputs if "xent_asked" in output), None)
        if option.collectonly or getattr(option, "setuponly", False):
            return
        nothing_ran = session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED
        # Among a project's own tests, a selection may leave out all of the default losses.
        if asked and (report.runs or option.xent_impl or option.xent_logits or nothing_ran):
            report.runs = consensus.settle(report.runs)
            coverage.conclude(report, asked)
            was_stopped = session.shouldstop or session.exitstatus == pytest.ExitCode.INTERRUPTED
            report.complete = bool(report.failures) or not was_stopped
        elif option.xent_impl and not asked and not report.problems:
            report.problems.append("--xent-impl was given, but no case ran: add --pyargs conformance.suite")
        passing = session.exitstatus == pytest.ExitCode.OK or nothing_ran
        if report.problems and (passing or not asked):
            session.exitstatus = 2

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> Generator[None, None, None]:
        """Show the suite's failures grouped by cause, instead of in pytest's list of failed tests."""
        failed = terminalreporter.stats.get("failed", [])
        everything = list(failed)
        failed[:] = [report for report in failed if not hasattr(report, "xent_run")]
        try:
            yield
        finally:
            failed[:] = everything
        if self._report.runs or self._report.problems:
            terminalreporter.section("conformance")
            terminalreporter.write(str(self._report).lstrip("\n"))
