"""The runner's side of running a case's scenarios. One pool of ranks is kept for as long as cases can share it."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Sequence

from conformance.engine.loading.resolving import Implementation
from conformance.losses.calls import caller
from conformance.losses.calls.caller import ONCE, Scenario
from conformance.losses.cases.case import Case
from conformance.ranks.instruments import cuda_only
from conformance.ranks.instruments.observation import Observation, Outcome, Raised
from conformance.ranks.processes import wire
from conformance.ranks.processes.placement import Placement
from conformance.ranks.processes.pool import Host, Pool
from conformance.ranks.processes.timeouts import INTERPRETED_TIMEOUTS, Timeouts, import_timeout


class Observer:
    """The owner of the current pool of ranks, which runs scenarios on it and replaces it when it breaks.

    ``problems`` collects messages about failed teardowns, which belong to no case.
    """

    def __init__(self, host: Host, timeout: float) -> None:
        self.timeouts: dict[str, Timeouts] = defaultdict(lambda: Timeouts(timeout))  # by implementation
        self.problems: list[str] = []
        self._host, self._timeout = host, timeout
        self._pool: Pool | None = None
        self._pool_key: tuple[object, ...] = ()
        self._prepared: object = None
        self._warm = False
        self._pinning: set[str] = set()  # the implementations that have asked a CPU for pinned memory
        self.holds_gpus = False  # whether the last case ran on GPUs

    def observe(
        self, implementation: Implementation, case: Case, scenarios: Sequence[Scenario], seed: int, where: Placement
    ) -> dict[Scenario, Outcome]:
        """Run the scenarios, dry runs first, and return the outcome of each one that ran.

        They end at the first that does not finish, unless it is a dry run or may cause a device assert. After one that
        leaves global state changed, they go on with new ranks, unless they need the same ones.
        """
        self.holds_gpus = bool(where.gpus)
        try:
            outcomes = self._run_scenarios(
                implementation, case, sorted(scenarios, key=lambda scenario: not scenario.dry_run), seed, where
            )
        except BaseException:
            self.close(gently=False)
            raise
        last = list(outcomes.values())[-1]
        unprepared = not last.finished and not last.payloads
        ending = last.lost.kind if last.lost else "crash" if unprepared else None
        self.timeouts[implementation.name].record(case.grouping.world, ending)
        return outcomes

    @property
    def has_ranks(self) -> bool:
        """Whether a pool is open."""
        return self._pool is not None

    def device(self, where: Placement) -> contextlib.AbstractContextManager[str]:
        """Return a context that yields a device of the ranks' type, on which the runner may compute."""
        return self._host.gpu(self._pool) if where.gpus else contextlib.nullcontext("cpu")

    def close(self, gently: bool = True) -> None:
        """Close the pool. If ``gently``, run the adapter's teardown first, and add any failure to ``problems``."""
        pool, self._pool = self._pool, None
        if pool is not None and (failure := pool.close(gently)):
            problem = f"{self._pool_key[0]}: the teardown of its setup {failure}"
            self.problems += [] if problem in self.problems else [problem]

    def _run_scenarios(
        self, implementation: Implementation, case: Case, scenarios: Sequence[Scenario], seed: int, where: Placement
    ) -> dict[Scenario, Outcome]:
        timeouts, outcomes = self.timeouts[implementation.name], dict[Scenario, Outcome]()
        limit = max(case.problem.time_limit, INTERPRETED_TIMEOUTS * implementation.is_interpreted(not where.gpus))
        for scenario in scenarios:
            if outcomes and self._pool is None and scenario.needs_the_same_ranks:
                break
            if outcomes and self._pool is None and not self._host.can_restart():
                # with no ranks left, the dry run stands in for ONCE
                return {ONCE: list(outcomes.values())[-1]} | outcomes if ONCE in scenarios else outcomes
            if (failure := self._prepare(implementation, case, where)) is not None:
                self.close(gently=False)
                return outcomes | {ONCE if ONCE in scenarios and ONCE not in outcomes else scenario: failure}
            assert self._pool is not None
            first_call, began = not self._warm, time.monotonic()
            timeout = timeouts.allowed(first_call) + (limit - 1) * self._timeout
            pins = not where.gpus and implementation.name in self._pinning
            task = wire.Task(
                caller.perform, (implementation.reference, case, seed, scenario, scenarios[0].dry_run, pins)
            )
            outcome = self._pool.run(task, case.grouping, timeout)
            if not (pins or where.gpus) and self._can_bridge_pinning(implementation, outcome):
                self._pinning.add(implementation.name)
                if not outcome.refused:
                    self.close(gently=False)
                return self._run_scenarios(implementation, case, scenarios, seed, where)
            if first_call and (outcome.lost or not scenario.dry_run):  # a dry run compiles nothing, so is no warm-up
                self._warm = True
                timeouts.first_call_took(time.monotonic() - began, outcome.lost)
            # Ranks that ended differently may disagree on which collective comes next.
            in_sync = outcome.finished or (outcome.refused and not scenario.dry_run)
            if outcome.cuda_context_lost or outcome.leaks or not in_sync:
                self.close(gently=False)
            outcomes[scenario] = _assert_as_exception(outcome, case) if scenario.asserts else outcome
            if not (scenario.dry_run or scenario.asserts or outcome.finished):
                break
        return outcomes

    def _can_bridge_pinning(self, implementation: Implementation, outcome: Outcome) -> bool:
        """Return whether a loss for GPUs failed for lack of pinned memory, and there are ranks to retry it on."""
        has_ranks = outcome.refused or self._host.can_restart()
        return "cuda" in implementation.adapter.devices and has_ranks and cuda_only.lacked_pinned_memory(outcome)

    def _prepare(self, implementation: Implementation, case: Case, where: Placement) -> Outcome | None:
        """Open or reuse a pool, and load the adapter and groups on it. Return the outcome if that fails, else None."""
        # A setup may leave global state that belongs to its group, so each group then gets new ranks.
        key = (implementation.name, where, case.grouping if implementation.adapter.setup else None)
        if self._pool is None or key != self._pool_key:
            self.close()
            self._pool = self._host.open(where, implementation.environment(on_cpu=not where.gpus))
            self._pool_key, self._prepared, self._warm = key, None, False
        groups = implementation.reference, case.grouping, case.partition.column_major, *case.partition.mesh.items()
        if groups != self._prepared:
            task = wire.Task(caller.prepare, (implementation.reference, case), traced=False)
            outcome = self._pool.run(task, case.grouping, import_timeout(self._timeout))
            if not outcome.finished:
                return outcome
            self._prepared = groups
        return None


def _assert_as_exception(outcome: Outcome, case: Case) -> Outcome:
    """Turn ranks lost to a device assert into ranks that raised, since NCCL's watchdog aborts such a rank."""
    if outcome.lost is None or outcome.lost.kind != "device assert":
        return outcome
    raised = Observation(caller.CallLog(), Raised("forward", "a device-side assert", "", "the GPU", ""))
    return Outcome(dict.fromkeys(range(case.grouping.world), raised) | outcome.observations)
