"""The pytest plugin. It loads in everybody's pytest run, so it imports no torch and only adds options."""

import re
from collections import defaultdict
from typing import Any

import pytest

from conformance.settings import BACKENDS, DEFAULT_TIMEOUT, DEVICES, LEVELS, Settings, parse_world_sizes

# Each test of the suite records which implementation it was for, and whether its loss was judged.
PROPERTY = "xent_judged"


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("xent", "sharded cross-entropy checks (pytest --pyargs conformance.suite)").addoption
    add("--xent-impl", action="append", metavar="IMPL", help="what to check; may repeat (default: impls)")
    add("--xent-level", choices=LEVELS, help="how many cases (default: standard)")
    add("--xent-world-sizes", metavar="1,2,4", help="default: 1,2,3,4, and 8 at level full")
    add(
        "--xent-backend",
        choices=BACKENDS,
        default="auto",
        help="auto: NCCL where the GPUs suffice, else gloo",
    )
    add("--xent-device", choices=DEVICES, default="auto", help="cuda: share the GPUs over gloo if there are too few")
    add("--xent-require-gpus", type=int, default=0, metavar="N", help="exit 2 unless N GPUs are there")
    add("--xent-baseline", metavar="FILE", help="a TOML file of known failures")
    add("--xent-seed", type=int, default=0, metavar="N", help="of the inputs (default: 0)")
    add("--xent-timeout", type=float, default=DEFAULT_TIMEOUT, metavar="SECONDS", help="for one call")
    add("--xent-logits", metavar="FILE", help="add cases from a .pt or .npz file")
    add("--xent-strict", action="store_true", help="allow nothing for F.cross_entropy's own error")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # under xdist, only the controller sees every report
        config.pluginmanager.register(_NothingJudged(config))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config: pytest.Config, log: Any) -> Any:
    """Under plain ``-n``, keep the cases of one pool on one worker. Runs without the suite are left alone."""
    has_suite = config.option.xent_impl or any(re.search(r"conformance[./]suite", path) for path in config.args)
    if not has_suite or config.option.dist != "load":
        return None
    from xdist.scheduler import LoadScopeScheduling

    class ByPool(LoadScopeScheduling):  # type: ignore[misc]
        def _split_scope(self, nodeid: str) -> str:
            return pool_of(nodeid)

    return ByPool(config, log)


def pool_of(nodeid: str) -> str:
    """The implementation and number of ranks of one of the suite's tests; any other test stands alone."""
    found = re.search(r"::test_conforms\[(.*)-w(?:\d+of)?(\d+)s?-\w+-\w+\]", nodeid)
    return f"{found[1]} on {found[2]}" if found else nodeid


def settings(config: pytest.Config) -> Settings:
    option = config.option
    return Settings(
        level=option.xent_level or "standard",
        world_sizes=parse_world_sizes(option.xent_world_sizes),
        backend=option.xent_backend,
        seed=option.xent_seed,
        timeout=option.xent_timeout,
        logits=option.xent_logits,
        strict=option.xent_strict,
        device=option.xent_device,
        require_gpus=option.xent_require_gpus,
        baseline=option.xent_baseline,
    )


class _NothingJudged:
    """Pytest exits 0 when every test skips. A gate must not."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._judged: dict[str, bool] = defaultdict(bool)
        self._problems: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for key, value in report.user_properties:
            if key == PROPERTY and isinstance(value, list | tuple):
                subjects, judged = value
                for subject in subjects:
                    self._judged[subject] |= judged

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus != pytest.ExitCode.OK or self._config.option.collectonly:
            return
        self._problems = [f"nothing was judged of {name}" for name, judged in self._judged.items() if not judged]
        if self._config.option.xent_impl and not self._judged:
            self._problems = ["--xent-impl was given, but no case ran: add --pyargs conformance.suite"]
        if self._problems:
            session.exitstatus = 2

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for problem in self._problems:
            terminalreporter.write_line(f"conformance: {problem}", red=True)
