"""A search for failures with Hypothesis, which steers toward the largest error / tolerance and shrinks failures."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import hypothesis
from hypothesis import strategies as st
from hypothesis.errors import HypothesisException

from conformance.core.ids import CaseId, Grouping
from conformance.engine.execution import Engine
from conformance.engine.problems import Failure
from conformance.losses import layouts
from conformance.losses.cases.problem import Problem
from conformance.losses.fuzz import strategies
from conformance.losses.operations import OPERATIONS
from conformance.losses.subject import LossSubject
from conformance.report.model import JUDGED, CaseRun, Result

EXAMPLES_IN_A_ROUND = 200  # at one world size, so on one pool of ranks
SECONDS_TO_SHRINK = 20.0


class _Found(Exception):
    pass


class _OutOfTime(BaseException):
    """Stops a round. It is not an ``Exception``, because Hypothesis would treat that as a failing example."""


@dataclass
class Search:
    """The state of fuzzing one implementation."""

    engine: Engine
    subject: LossSubject
    judged: int = 0  # the number of cases whose gradient was judged
    closest: Failure[Problem] | None = None  # the case whose passing checks came closest to the tolerance
    _known: set[tuple[str, str | None]] = field(default_factory=set)

    def plain(self, world: int) -> Problem:
        """Return the default test input at this world size. Each drawn one is a copy of it with some fields changed."""
        prefix = self.subject.declaration.case_prefix
        return self.subject.find(str(CaseId(prefix, Grouping(world, world), "fp32", "fuzz")))

    def failures(self, worlds: list[int], seed: int, seconds: float) -> Iterator[Failure[Problem]]:
        """Search for ``seconds``, and yield one shrunk failure for each new pair of failed check and likely cause.

        Shrinking the last failure may run a little past the time limit.
        """
        for world in worlds[:1]:  # start the ranks before the clock starts
            self.engine.run(self.subject, self.plain(world), seed)
        deadline = time.monotonic() + seconds
        for round_, world in enumerate(itertools.cycle(worlds)):
            if (left := deadline - time.monotonic()) <= 0:
                return
            limit = time.monotonic() + min(left, seconds / len(worlds))
            if failure := self._round(world, seed * 10**6 + round_, limit):
                self._known |= set(map(_kind, failure.run.failures))
                yield failure

    def _round(self, world: int, seed: int, limit: float) -> Failure[Problem] | None:
        """Draw problems at one world size until the monotonic time ``limit``. Return a new failure, shrunk, or None."""
        adapter, found = self.subject.declaration, list[Failure[Problem]]()

        @hypothesis.seed(seed)
        @hypothesis.settings(
            max_examples=EXAMPLES_IN_A_ROUND,
            deadline=None,
            database=None,
            report_multiple_bugs=False,
            verbosity=hypothesis.Verbosity.quiet,
            suppress_health_check=list(hypothesis.HealthCheck),
            phases=[hypothesis.Phase.generate, hypothesis.Phase.target, hypothesis.Phase.shrink],
        )
        @hypothesis.given(strategies.problems(adapter, self.plain(world)), st.integers(0, 2**16))
        def attempt(problem: Problem, input_seed: int) -> None:
            nonlocal limit
            if time.monotonic() > limit and self.closest is not None:
                raise _OutOfTime
            hypothesis.assume(
                OPERATIONS[adapter.operation].is_well_defined(problem) and layouts.of_adapter(adapter).can_run(problem)
            )
            run = self._run(problem, input_seed)
            if fresh := [result for result in run.failures if _kind(result) not in self._known]:
                limit = limit if found else time.monotonic() + SECONDS_TO_SHRINK
                found.append(Failure(problem, input_seed, replace(run, results=tuple(fresh))))
                raise _Found
            hypothesis.target(share_in_passes(run))

        with contextlib.suppress(_Found, _OutOfTime, HypothesisException):
            attempt()
        return found[-1] if found else None  # shrinking only tries simpler examples, so the last is simplest

    def _run(self, problem: Problem, seed: int) -> CaseRun:
        self.engine.start_over()
        run = self.engine.run(self.subject, problem, seed)
        self.judged += any(result.check == "gradient" and result.status in JUDGED for result in run.results)
        if self.closest is None or share_in_passes(run) > share_in_passes(self.closest.run):
            self.closest = Failure(problem, seed, run)
        return run


def _kind(result: Result) -> tuple[str, str | None]:
    return result.check, result.cause


def share_in_passes(run: CaseRun) -> float:
    """Return the largest error of the run's passing checks, as a fraction of the tolerance."""
    return max((result.share or 0.0 for result in run.results if result.status == "passed"), default=0.0)
