"""In the main process: sending scripts of calls (scenarios) to the ranks, and collecting what happened there."""

import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeVar

from conformance.engine.loading.resolving import AnyImplementation
from conformance.engine.problems import BaseCase
from conformance.engine.scenarios import BaseScenario, RankLog, perform, prepare
from conformance.ranks.instruments import cuda_only
from conformance.ranks.instruments.observation import Observation, Outcome, Raised
from conformance.ranks.processes import wire
from conformance.ranks.processes.placement import Placement
from conformance.ranks.processes.pool import Host, Pool
from conformance.ranks.processes.timeouts import INTERPRETED_TIMEOUTS, Timeouts, import_timeout

S = TypeVar("S", bound=BaseScenario)


class Observer:
    """The owner of the current pool of ranks, which it keeps while cases can share it, and replaces when it breaks."""

    def __init__(self, host: Host, timeout: float) -> None:
        self.host = host
        self.timeouts: dict[str, Timeouts] = defaultdict(lambda: Timeouts(timeout))  # by implementation
        self.errors: list[str] = []  # messages that belong to no case, and keep the run from passing
        self.holds_gpus = False  # whether the last case ran on GPUs
        self._timeout = timeout
        self._pool: Pool | None = None
        self._pool_key: tuple[object, ...] = ()
        self._prepared: object = None
        self._is_warm = False
        self._pinning: set[str] = set()  # the implementations that have asked a CPU for pinned memory

    def observe(
        self,
        implementation: AnyImplementation,
        case: BaseCase[Any],
        scenarios: Sequence[S],
        seed: int,
        where: Placement,
    ) -> dict[S, Outcome]:
        """Run the scenarios, dry runs first, and return the outcome of each one that ran.

        They end at the first that does not finish, unless it is a dry run or may cause a device assert. After one that
        leaves global state changed, they go on with new ranks, unless they need the same ones. ``scenarios[0]`` is the
        main one: if it could not run, it gets the outcome that kept it from running.
        """
        self.holds_gpus = bool(where.gpus)
        try:
            outcomes = self._run_scenarios(implementation, case, scenarios, seed, where)
        except BaseException:
            self.close(gently=False)
            raise
        last = list(outcomes.values())[-1]
        ending = last.lost.kind if last.lost else None
        if ending is None and not last.finished and not last.payloads:  # its import or setup failed
            ending = "crash"
        self.timeouts[implementation.name].record(case.grouping.world, ending)
        return outcomes

    @property
    def can_run(self) -> bool:
        """Whether there are ranks to run on. Those that torchrun started cannot be replaced once they break."""
        return self._pool is not None or self.host.can_restart()

    def device(self, where: Placement) -> contextlib.AbstractContextManager[str]:
        """Return a context that yields a device of the ranks' type, on which the runner may compute."""
        return self.host.gpu(self._pool) if where.gpus else contextlib.nullcontext("cpu")

    def add_error(self, message: str) -> None:
        """Keep the run from passing, with a message for the report that is shown once however often it is added."""
        if message not in self.errors:
            self.errors.append(message)

    def close(self, gently: bool = True) -> None:
        """End the ranks. If ``gently``, first run the teardown of the user's ``setup``, and report it if that fails."""
        pool, self._pool = self._pool, None
        failure = pool.close(gently) if pool else None
        if failure:
            self.add_error(f"{self._pool_key[0]}: the teardown of its setup {failure}")

    def _run_scenarios(
        self,
        implementation: AnyImplementation,
        case: BaseCase[Any],
        scenarios: Sequence[S],
        seed: int,
        where: Placement,
    ) -> dict[S, Outcome]:
        main, outcomes = scenarios[0], dict[S, Outcome]()
        timeouts = self.timeouts[implementation.name]
        limit = max(case.problem.time_limit, INTERPRETED_TIMEOUTS * implementation.is_interpreted(not where.gpus))
        pins = not where.gpus and implementation.name in self._pinning
        has_dry_run = any(scenario.dry_run for scenario in scenarios)
        on_a_rank = functools.partial(perform, seed=seed, has_dry_run=has_dry_run, bridges_pinning=pins)
        for scenario in sorted(scenarios, key=lambda scenario: not scenario.dry_run):
            if outcomes and self._pool is None and scenario.needs_the_same_ranks:
                break
            if outcomes and not self.can_run:
                return {main: list(outcomes.values())[-1]} | outcomes
            failure = self._prepare(implementation, case, scenario, where)
            if failure is not None:
                self.close(gently=False)
                return outcomes | {scenario if main in outcomes else main: failure}
            assert self._pool is not None
            is_first_call, began = not self._is_warm, time.monotonic()
            timeout = timeouts.allowed(is_first_call) + (limit - 1) * self._timeout
            task = wire.Task(on_a_rank, (implementation.reference, case, scenario))
            outcome = self._pool.run(task, case.grouping, timeout)
            if not (pins or where.gpus) and self._can_bridge_pinning(implementation, outcome):
                self._pinning.add(implementation.name)
                if not outcome.refused:
                    self.close(gently=False)
                return self._run_scenarios(implementation, case, scenarios, seed, where)
            if is_first_call and (outcome.lost or not scenario.dry_run):  # a dry run compiles nothing, so is no warm-up
                self._is_warm = True
                timeouts.first_call_took(time.monotonic() - began, outcome.lost)
            # Ranks that ended differently may disagree on which collective comes next.
            in_sync = outcome.finished or (outcome.refused and not scenario.dry_run)
            if outcome.cuda_context_lost or outcome.leaks or not in_sync:
                self.close(gently=False)
            outcomes[scenario] = _assert_as_exception(outcome, case.grouping.world) if scenario.asserts else outcome
            if not (scenario.dry_run or scenario.asserts or outcome.finished):
                break
        return outcomes

    def _can_bridge_pinning(self, implementation: AnyImplementation, outcome: Outcome) -> bool:
        """Return whether code for GPUs failed for lack of pinned memory, and there are ranks to retry it on."""
        has_ranks = outcome.refused or self.host.can_restart()
        return "cuda" in implementation.declaration.devices and has_ranks and cuda_only.lacked_pinned_memory(outcome)

    def _prepare(
        self, implementation: AnyImplementation, case: BaseCase[Any], scenario: BaseScenario, where: Placement
    ) -> Outcome | None:
        """Start or reuse ranks, and load the implementation on them. Return the outcome if that fails, else None."""
        # A setup may leave global state that belongs to its group, so each group then gets new ranks.
        key = (implementation.name, where, case.grouping if implementation.declaration.setup else None)
        if self._pool is None or key != self._pool_key:
            self.close()
            self._pool = self.host.open(where, implementation.environment(on_cpu=not where.gpus))
            self._pool_key, self._prepared, self._is_warm = key, None, False
        groups = implementation.reference, case.grouping, case.column_major, *case.mesh.items()
        if groups != self._prepared:
            task = wire.Task(prepare, (implementation.reference, case, scenario), traced=False)
            outcome = self._pool.run(task, case.grouping, import_timeout(self._timeout))
            if not outcome.finished:
                return outcome
            self._prepared = groups
        return None


def _assert_as_exception(outcome: Outcome, world: int) -> Outcome:
    """Turn ranks lost to a device assert into ranks that raised, since NCCL's watchdog aborts such a rank."""
    if outcome.lost is None or outcome.lost.kind != "device assert":
        return outcome
    raised = Raised(phase="forward", kind="a device-side assert", text="", where="the GPU", traceback="")
    return Outcome(dict.fromkeys(range(world), Observation(RankLog(), raised)) | outcome.observations)
