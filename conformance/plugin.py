"""The pytest plugin. It loads in everybody's pytest run, so it imports no torch and only adds options."""

from collections import defaultdict

import pytest

from conformance.settings import BACKENDS, DEFAULT_TIMEOUT, LEVELS, Settings, parse_world_sizes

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
    add("--xent-seed", type=int, default=0, metavar="N", help="of the inputs (default: 0)")
    add("--xent-timeout", type=float, default=DEFAULT_TIMEOUT, metavar="SECONDS", help="for one call")
    add("--xent-logits", metavar="FILE", help="add cases from a .pt or .npz file")
    add("--xent-strict", action="store_true", help="allow nothing for F.cross_entropy's own error")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # under xdist, only the controller sees every report
        config.pluginmanager.register(_NothingJudged(config))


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
