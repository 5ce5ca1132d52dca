"""Running one split of a program against its reference, and turning the steps' findings into the case's."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from conformance.core.errors import UsageError
from conformance.core.settings import Settings
from conformance.engine.examiner import Examined, Examiner, plain_torch
from conformance.engine.finding import Finding
from conformance.engine.loading.resolving import Implementation
from conformance.engine.observer import Observer
from conformance.ranks.processes.placement import HardwareMissing, Placement
from conformance.training.judge import Undecided
from conformance.training.judge.evidence import Evidence
from conformance.training.parity import checks, commands, procedure, reference, verdict
from conformance.training.parity.commands import Runner
from conformance.training.parity.reference import Reference
from conformance.training.programs.cases import SplitCase
from conformance.training.programs.declaration import STEPS, Program, Split

CHECKS = ("completes", *(check.__name__ for check in checks.STEP_CHECKS))
_TIME_LIMIT = 10  # times the run's, since a program must start and build its data too
_NOT_JUDGED = Finding("skipped", "it cannot be judged")


class ProgramExaminer(Examiner[Program, SplitCase]):
    phases = ()

    def __init__(self, implementation: Implementation[Program], observer: Observer, settings: Settings) -> None:
        if "TORCHELASTIC_RUN_ID" in os.environ:
            raise UsageError(f"{implementation.name} starts its own ranks: check it without torchrun")
        super().__init__(implementation, observer, settings)
        self._scratch = tempfile.TemporaryDirectory(prefix="conformance-")
        self._references: dict[tuple[Split, bool], Reference | Undecided] = {}

    def place(self, case: SplitCase, may_assert: bool = False) -> Placement:
        where = super().place(case)
        if where.gpus and where.backend != "nccl":
            raise HardwareMissing("on GPUs, a program runs with NCCL and needs a GPU for each rank")
        if case.split.why_not_on_cpu and not where.gpus:
            raise HardwareMissing(f"it cannot run on a CPU: {case.split.why_not_on_cpu}")
        return where

    def observe(self, case: SplitCase, seed: int, where: Placement) -> Callable[[], Examined]:
        runner = Runner(Path(self._scratch.name), _TIME_LIMIT * self.settings.timeout, lambda *_: None, not where.gpus)
        try:
            with plain_torch():
                right = self._reference(runner, case.split)
                examined = self._judged(case, procedure.against(right, runner, self._command(case.split)))
        except Undecided as why:
            examined = Examined(dict.fromkeys(CHECKS, self._undecided(case, why)))
        return lambda: examined

    def close(self, gently: bool) -> None:
        self._scratch.cleanup()

    def _command(self, split: Split) -> str:
        return self.implementation.declaration.command(Path(self._scratch.name), split)

    def _reference(self, runner: Runner, split: Split) -> Reference:
        key = split.reference, runner.on_cpu
        if key not in self._references:
            try:
                self._references[key] = reference.record(runner, self._command(split.reference), STEPS)
            except Undecided as why:
                self._references[key] = why
        found = self._references[key]
        if isinstance(found, Undecided):
            raise found
        return found

    def _judged(self, case: SplitCase, comparison: verdict.Comparison) -> Examined:
        findings = {"completes": verdict.completes(comparison)}
        for check in checks.STEP_CHECKS:
            findings[check.__name__] = self._of_all_steps(case, check, comparison.steps)
        layers = {
            "gradient": _largest([step.gradient_shares for step in comparison.steps]),
            "update": _largest([step.update_shares for step in comparison.steps]),
        }
        notes = tuple(verdict.changes(comparison))
        commands.discard(comparison.candidate)
        return Examined(findings, notes=notes, report_fields={"layers": layers})

    def _of_all_steps(self, case: SplitCase, check: Callable[[Evidence], Finding], steps: list[Evidence]) -> Finding:
        """Return the first failure that has a cause, or else the first, or else the pass that came closest to one."""
        found = []
        for step in steps:
            try:
                finding = check(step)
            except Undecided as why:
                finding = self._undecided(case, why)
            found.append(finding.with_line(f"in step {step.number}") if finding.status == "failed" else finding)
        rank = {"failed": 2, "skipped": 1}
        return max(
            found,
            key=lambda one: (rank.get(one.status, 0), one.explained, one.status == "passed" and (one.share or 0)),
            default=Finding("skipped", "it took no step"),
        )

    def _undecided(self, case: SplitCase, why: Undecided) -> Finding:
        self.observer.add_error(f"{self.implementation.name} {case.problem.id}: {why}")
        return _NOT_JUDGED


def _largest(steps: list[dict[str, float]]) -> dict[str, float]:
    return {name: max(shares.get(name, 0.0) for shares in steps) for step in steps for name in step}
