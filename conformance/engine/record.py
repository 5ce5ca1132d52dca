"""Turning the findings of one case into its entry in the report."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from conformance.core.settings import Settings
from conformance.engine.examiner import Examined
from conformance.engine.finding import Finding
from conformance.engine.problems import BaseCase, BaseProblem
from conformance.engine.subject import AnySubject
from conformance.ranks.processes.placement import Placement
from conformance.report.model import CaseRun, Result


@dataclass(frozen=True)
class Record:
    """A builder of the report's entry for one implementation on one problem."""

    subject: AnySubject
    problem: BaseProblem
    settings: Settings

    def not_run(self, why: Finding, undeclared: tuple[str, ...] = ()) -> CaseRun:
        """Build the entry of a case that did not run, with the finding ``why`` for each of its checks."""
        findings = {check.name: why for check in self.subject.checks_of(self.problem)}
        return replace(self._entry(self.problem, findings, where=None), undeclared=undeclared)

    def judged(self, case: BaseCase[Any], examined: Examined, where: Placement, phases: tuple[str, ...]) -> CaseRun:
        """Build the entry of a case that ran on ``where``. Its collectives are counted for each of ``phases``."""
        observations = [seen for outcome in examined.outcomes for seen in outcome.observations.values()]
        notes = [*sorted({note for seen in observations for note in seen.notes}), *examined.notes]
        notes += self.subject.implementation.notes
        notes += filter(None, [self.subject.declaration.note, *(found.note for found in examined.findings.values())])
        collectives = None
        if examined.main and examined.main.finished:
            totals = {"count": examined.main.traffic.counts, "bytes": examined.main.traffic.bytes}
            collectives = {key: {phase: by_phase[phase] for phase in phases} for key, by_phase in totals.items()}
        entry = self._entry(case.problem, examined.findings, where)
        features = tuple(sorted(examined.features))
        return replace(entry, collectives=collectives, notes=tuple(notes), features=features, **examined.report_fields)

    def _entry(self, problem: BaseProblem, findings: Mapping[str, Finding], where: Placement | None) -> CaseRun:
        return CaseRun(
            implementation=self.subject.name,
            case=str(problem.id),
            ranks=problem.grouping.world,
            dtype=problem.dtype,
            traits=problem.traits,
            replay=self.settings.replay_command(
                self.subject.implementation.spec, str(problem.id), problem.is_from_file
            ),
            results=tuple(self._result(check, finding, where) for check, finding in findings.items()),
            **problem.report_fields,
        )

    def _result(self, check: str, finding: Finding, where: Placement | None) -> Result:
        backend, device = (where.backend, where.device_type) if where else (None, None)
        size, edition = self.problem.grouping.size, max(self.problem.edition, self.subject.checks[check].edition)
        result = finding.as_result(self.subject.name, str(self.problem.id), size, check, backend, device)
        return replace(result, edition=max(edition, finding.edition))
