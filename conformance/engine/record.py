"""Turning the findings of one case into its entry in the report."""

from dataclasses import dataclass
from typing import Any

from conformance.engine.finding import Finding
from conformance.engine.loading.resolving import Implementation
from conformance.losses import planning
from conformance.losses.cases.case import Case
from conformance.losses.cases.problem import Problem
from conformance.losses.checks import CHECKS
from conformance.ranks.instruments.observation import IN_THE_STEP, Outcome, Traffic
from conformance.ranks.processes.placement import Placement
from conformance.report.model import CaseRun, Result, StepErrors


@dataclass(frozen=True)
class Record:
    """A builder of the report's entry for one problem. ``replay`` is the command that runs the case again."""

    implementation: Implementation
    problem: Problem
    replay: str

    def not_run(self, why: Finding, undeclared: tuple[str, ...] = ()) -> CaseRun:
        """Build the entry of a case that did not run, with the finding ``why`` for each of its checks."""
        findings = dict.fromkeys(planning.checks(self.problem, self.implementation.adapter), why)
        return self._entry(self.problem, findings, None, collectives=None, notes=(), undeclared=undeclared)

    def judged(
        self,
        case: Case,
        findings: dict[str, Finding],
        where: Placement,
        outcomes: list[Outcome],
        plain: Outcome | None,
        parameters: dict[str, float] | None = None,
    ) -> CaseRun:
        """Build the entry of a case that ran. ``plain`` is the outcome of ``ONCE``, whose collectives are reported.

        ``parameters`` has, for a trainer, each parameter's largest error over its tolerance.
        """
        adapter, phases = self.implementation.adapter, (IN_THE_STEP,) if case.problem.step else ("forward", "backward")
        notes = sorted({note for outcome in outcomes for seen in outcome.observations.values() for note in seen.notes})
        notes += [*case.notes, *self.implementation.notes]
        notes += filter(None, [adapter.note, *(finding.note for finding in findings.values())])
        return self._entry(
            case.problem,
            findings,
            where,
            collectives=_collectives(plain.traffic, phases) if plain and plain.finished else None,
            step=_step(case, parameters or {}),
            notes=tuple(notes),
            host_syncs=next((f.host_syncs for f in findings.values() if f.host_syncs is not None), None),
            features=tuple(sorted(planning.features(case.problem, adapter))),
        )

    def _entry(
        self, problem: Problem, findings: dict[str, Finding], where: Placement | None, **rest: object
    ) -> CaseRun:
        name, grouping = self.implementation.name, problem.grouping
        backend, device = (where.backend, where.device_type) if where else (None, None)
        results = tuple(
            Result(
                *(name, str(problem.id), grouping.size, check, found.status, found.message, backend, device),
                *(found.cause, found.share, found.worst, max(problem.edition, CHECKS[check].edition, found.edition)),
                **(_of_a_failure(found) if found.status == "failed" else {}),
            )
            for check, found in findings.items()
        )
        described = (str(problem.id), grouping.world, problem.dtype, problem.scale, problem.traits, self.replay)
        return CaseRun(name, *described, results=results, **rest)  # type: ignore[arg-type]


def _of_a_failure(found: Finding) -> dict[str, Any]:
    return {"severity": found.severity, "kinds": found.kinds, "diagnosis": found.diagnosis}


def _collectives(traffic: Traffic, phases: tuple[str, ...]) -> dict[str, dict[str, int]]:
    totals = {"count": traffic.counts, "bytes": traffic.bytes}
    return {key: {phase: by_phase[phase] for phase in phases} for key, by_phase in totals.items()}


def _step(case: Case, parameters: dict[str, float]) -> StepErrors | None:
    if (step := case.problem.step) is None:
        return None
    return StepErrors(dict(case.partition.mesh), step.micro_batches, step.label, parameters)
