"""In the runner: one case of a declared step, from its calls to its entry in the report."""

import tempfile
from collections.abc import Callable
from dataclasses import replace

from conformance.core.settings import Settings
from conformance.engine.examiner import Examined, Examiner, plain_torch
from conformance.engine.finding import PASSED, Finding
from conformance.engine.loading.resolving import Implementation
from conformance.engine.observer import Observer
from conformance.ranks.instruments.observation import IN_THE_STEP
from conformance.ranks.processes.placement import Placement
from conformance.report.model import StepErrors
from conformance.training.declared import procedure
from conformance.training.declared.batches import Recipe
from conformance.training.declared.cases import StepCase
from conformance.training.declared.checks import CHECKS, CaseEvidence
from conformance.training.declared.declaration import Trainer
from conformance.training.declared.runs import NoEvidence, Ranks, Runs
from conformance.training.judge import Undecided


class StepExaminer(Examiner[Trainer, StepCase]):
    phases = (IN_THE_STEP,)

    def __init__(self, implementation: Implementation[Trainer], observer: Observer, settings: Settings) -> None:
        super().__init__(implementation, observer, settings)
        self._ranks = Ranks(implementation, observer, settings)

    def close(self, gently: bool) -> None:
        self._ranks.close(gently)

    def observe(self, case: StepCase, seed: int, where: Placement) -> Callable[[], Examined]:
        examined = self._examine(case, seed, where)  # at once, since a tolerance or a cause may need the ranks again
        if _has_wrong_values(examined) and not self._ranks.sketches and self.observer.can_run:
            self._ranks.sketches = True
            located = self._examine(case, seed, where)
            examined = located if _has_wrong_values(located) else examined
        return lambda: examined

    def _examine(self, case: StepCase, seed: int, where: Placement) -> Examined:
        step = case.problem.step
        table = StepErrors(dict(case.mesh), step.micro_batches, step.label, parameters={})
        with tempfile.TemporaryDirectory(prefix="conformance-", ignore_cleanup_errors=True) as scratch, plain_torch():
            try:
                evidence = procedure.gather(Runs(self._ranks, case, Recipe.of(case, seed), where, scratch))
                examined = _judge(evidence, table)
            except NoEvidence as error:
                examined = Examined(error.findings, [error.outcome])
            except Undecided as why:
                self.observer.add_error(f"{self.implementation.name}: {str(why).splitlines()[0]}")
                examined = Examined(dict.fromkeys(CHECKS, Finding("skipped", str(why))))
        return replace(
            examined, features=case.problem.features, report_fields={"step": table, **examined.report_fields}
        )


def _has_wrong_values(examined: Examined) -> bool:
    finding = examined.findings.get("gradient", PASSED)
    return finding.status == "failed" and finding.share is not None


def _judge(evidence: CaseEvidence, table: StepErrors) -> Examined:
    for name, check in CHECKS.items():
        finding = check.judge(evidence)
        if finding:
            evidence.findings[name] = finding
    main, updates = evidence.trials[0], dict[str, float]()
    for name, share in (pair for step in main.steps if main.alone for pair in step.update_shares.items()):
        updates[name] = max(share, updates.get(name, 0))
    shares = main.first.gradient_shares if main.first else {}
    steps = main.got.optimizer_steps if main.alone else min(main.got.optimizer_steps, 1)
    table = replace(table, parameters=shares, steps=steps, scope=_scope(evidence))
    fields = {"step": table, "layers": {"update": updates} if updates else None}
    return Examined(evidence.findings, evidence.outcomes, main.got.outcome, report_fields=fields)


def _scope(evidence: CaseEvidence) -> dict[str, str]:
    """Return, for those of "gradients", "updates" and "clipping" that the case has, "" or why they were not judged."""
    got, found = evidence.got, dict[str, str]()
    for check in ("gradient", "update"):
        if evidence.trials[0].first and (finding := evidence.findings.get(check)):
            found[f"{check}s"] = finding.message if finding.status == "skipped" else ""
    if got.steps and not got.optimizer_steps:
        found["updates"] = "it returns its gradients" if got.returns_gradients else "no torch optimizer steps"
    elif found.get("updates") == "" and not evidence.case.is_split:
        found["updates"] = "they go downhill, but no case has several ranks or micro-batches to compare"
    if evidence.clip and not (evidence.clip.took_effect or evidence.trainer.max_norm):
        found["clipping"] = "it does not clip; if it should, declare max_norm"
    elif evidence.clip or evidence.why_no_clip:
        found["clipping"] = evidence.why_no_clip
    return found
