"""The one runner behind every door: it takes a case, and gives its results."""

import contextlib
import shlex
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Self

import torch

from conformance.cases.case import Case
from conformance.cases.fitting import Unsupported, fit
from conformance.judge import checks
from conformance.judge.evidence import Evidence, Finding
from conformance.loading import Implementation
from conformance.observation import BAD, INTERPRETER, ONCE, STEPS, WATCHED, Observation, Outcome, Raised
from conformance.report.model import CaseRun, HostSync, Result
from conformance.runner import placement, wire
from conformance.runner.local import LocalHost
from conformance.runner.patience import Patience
from conformance.runner.placement import Missing, Placement
from conformance.runner.pool import Host, Pool
from conformance.settings import DEFAULT_TIMEOUT, Settings


class Runner:
    """Keeps one pool alive for as long as the cases can share it."""

    def __init__(self, settings: Settings, host: Host | None = None) -> None:
        self.settings = settings
        self._host = host or LocalHost(settings)
        self._pool: Pool | None = None
        self._pool_key: object = None
        self._prepared: object = None
        self._warm = False
        self._patience: dict[str, Patience] = defaultdict(lambda: Patience(settings.timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *error: object) -> None:
        self._drop_pool(gently=error_type is None)

    def forget_failures(self) -> None:
        """Try again even an implementation that was given up on."""
        self._patience.clear()

    def run(self, implementation: Implementation, case: Case, seed: int | None = None) -> CaseRun:
        seed = self.settings.seed if seed is None else seed
        patience = self._patience[implementation.name]
        try:
            case = fit(case, implementation.adapter)
            where = self._host.place(case, implementation.adapter)
            placement.check_memory(case, where)
        except Unsupported as reason:
            return self._not_run(implementation, case, "unsupported", str(reason))
        except Missing as reason:
            return self._not_run(implementation, case, "skipped", str(reason))
        if given_up := patience.exhausted(case.grouping.world):
            return self._not_run(implementation, case, "skipped", given_up)

        try:
            outcomes = self._observe(implementation, case, seed, where, patience)
        except BaseException:
            self._drop_pool(gently=False)
            raise
        strict = self.settings.strict or implementation.strict
        with _plain_torch(), self._host.gpu(self._pool) if where.gpus else contextlib.nullcontext("cpu") as device:
            findings = checks.judge(Evidence(case, outcomes, seed, strict, device))
        return self._record(implementation, case, findings, where, outcomes)

    def _observe(
        self, implementation: Implementation, case: Case, seed: int, where: Placement, patience: Patience
    ) -> dict[str, Outcome]:
        outcomes: dict[str, Outcome] = {}
        for step in (*([WATCHED] if case.watched else []), *STEPS[case.probe]):
            if (failure := self._prepare(implementation, case, where)) is not None:
                patience.record(case.grouping.world, failure.lost.kind if failure.lost else "crash")
                self._drop_pool(gently=False)
                return {ONCE: failure}
            assert self._pool is not None
            first_call, began = not self._warm, time.monotonic()
            timeout = patience.timeout(first_call) + (case.patience - 1) * self.settings.timeout
            outcome = self._pool.run(wire.Step(case, seed, step), timeout)
            if first_call and (step != WATCHED or outcome.lost):  # which compiles nothing
                self._warm = True
                patience.first_call_took(time.monotonic() - began, outcome.lost)
            # Ranks that ended differently may be out of step.
            if outcome.ruined or outcome.leaks or not (outcome.finished or (outcome.refused and step != WATCHED)):
                self._drop_pool(gently=False)
            outcome = outcomes[step] = _as_exception(outcome, case) if step == BAD else outcome
            if step != WATCHED and (self._pool is None or not outcome.finished):
                break
        patience.record(case.grouping.world, outcome.lost.kind if outcome.lost else None)
        return outcomes

    def _prepare(self, implementation: Implementation, case: Case, where: Placement) -> Outcome | None:
        """Have a pool ready for the case, or return what went wrong."""
        adapter = implementation.adapter
        # A setup may leave global state that belongs to its group, so each group then gets new ranks.
        key = (implementation.name, where, case.grouping if adapter.setup else None)
        if self._pool is None or key != self._pool_key:
            self._drop_pool(gently=True)
            self._pool = self._host.open(where, implementation.environment(on_cpu=not where.gpus))
            self._pool_key, self._prepared, self._warm = key, None, False
        if (groups := (case.grouping, *case.mesh.items())) != self._prepared:
            timeout = Patience(self.settings.timeout).timeout(first_call=True)
            outcome = self._pool.run(wire.Prepare(implementation.reference, case), timeout)
            if not outcome.finished:
                return outcome
            self._prepared = groups
        return None

    def _drop_pool(self, gently: bool) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.close(gently)

    def _not_run(self, implementation: Implementation, case: Case, status: str, why: str) -> CaseRun:
        return self._record(implementation, case, dict.fromkeys(case.checks, Finding(status, why)), None, {})

    def _record(
        self,
        implementation: Implementation,
        case: Case,
        findings: dict[str, Finding],
        where: Placement | None,
        outcomes: dict[str, Outcome],
    ) -> CaseRun:
        backend, device = (where.backend, where.device_type) if where else (None, None)
        results = tuple(
            Result(
                implementation.name,
                case.id,
                case.world_size,
                check,
                backend=backend,
                device=device,
                **vars(finding),
            )
            for check, finding in findings.items()
        )
        bridges = {name for outcome in outcomes.values() for o in outcome.observations.values() for name in o.bridges}
        notes = [f"{name} was bridged: NCCL has it and gloo does not" for name in sorted(bridges - {INTERPRETER})]
        if INTERPRETER in bridges:
            notes.append("bridge: its kernels ran in Triton's interpreter")
        notes += filter(None, [case.note, implementation.adapter.note] if where else [])
        traffic = outcomes[ONCE].traffic if outcomes and outcomes[ONCE].finished else None
        return CaseRun(
            implementation=implementation.name,
            case=case.id,
            ranks=case.grouping.world,
            dtype=case.dtype,
            scale=case.scale,
            traits=case.traits,
            replay=self._replay_command(implementation, case),
            collectives={"count": traffic.counts, "bytes": traffic.bytes} if traffic else None,
            notes=tuple(notes),
            results=results,
            host_syncs=_host_syncs(outcomes.get(WATCHED)),
        )

    def _replay_command(self, implementation: Implementation, case: Case) -> str:
        settings, words = self.settings, ["conformance", "replay", implementation.spec, case.id]
        words += ["--seed", str(settings.seed)] if settings.seed else []
        words += ["--backend", settings.backend] if settings.backend != "auto" else []
        words += ["--device", settings.device] if settings.device != "auto" else []
        words += ["--timeout", f"{settings.timeout:g}"] if settings.timeout != DEFAULT_TIMEOUT else []
        words += ["--logits", str(settings.logits)] if case.file else []
        return shlex.join(words + (["--strict"] if settings.strict else []))


def _host_syncs(outcome: Outcome | None) -> tuple[HostSync, ...] | None:
    """Those of the rank that makes most."""
    if outcome is None or not outcome.finished:
        return None
    syncs = max((seen.payload.syncs for seen in outcome.observations.values()), key=len)
    return tuple(HostSync(sync.what, sync.where, sync.phase, count) for sync, count in Counter(syncs).items())


def _as_exception(outcome: Outcome, case: Case) -> Outcome:
    """NCCL's watchdog aborts a rank whose kernel asserted. For a bad class id, that is raising."""
    if outcome.lost is None or outcome.lost.kind != "device assert":
        return outcome
    raised = Observation(raised=Raised("forward", "a device-side assert", "the GPU", ""))
    return Outcome(dict.fromkeys(range(case.grouping.world), raised) | outcome.observations)


@contextlib.contextmanager
def _plain_torch() -> Iterator[None]:
    """The caller's settings must not reach the oracle, and its threads must not spin beside the ranks."""
    threads, dtype = torch.get_num_threads(), torch.get_default_dtype()
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float32)
    on_cpu = contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    try:
        with torch.inference_mode(False), torch.autocast("cpu", enabled=False), on_cpu:
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_default_dtype(dtype)
