"""In the runner: having the ranks call a loss as each check asks, and then having the checks judge those calls."""

import functools
from collections.abc import Callable
from dataclasses import replace

from conformance.engine.examiner import TOO_LARGE_TO_INTERPRET, Examined, Examiner, plain_torch
from conformance.engine.finding import Finding
from conformance.losses import planning
from conformance.losses.calls import shielding
from conformance.losses.calls.caller import ONCE, Outcomes, Scenario
from conformance.losses.cases.case import Case
from conformance.losses.checks import checks_of
from conformance.losses.declaration import Adapter
from conformance.losses.judge.evidence import Evidence
from conformance.losses.operations.base import Judging
from conformance.ranks.processes import placement
from conformance.ranks.processes.placement import HardwareMissing, Placement

_FOLLOWS = "this only follows from overwriting an input: given copies of its inputs, the loss passes"
_HIDDEN = "this shows when the loss is given copies of the inputs that it overwrites"


class LossExaminer(Examiner[Adapter, Case]):
    phases = ("forward", "backward")

    def place(self, case: Case, may_assert: bool = False) -> Placement:
        may_assert = any(scenario.asserts and not scenario.isolated for scenario in self._scenarios(case))
        where, copies = super().place(case, may_assert), case.problem.copies
        if copies > 1:
            placement.check_memory(copies * case.partition.count * max(case.partition.class_sizes), where)
            if self.implementation.is_interpreted(on_cpu=not where.gpus):
                raise HardwareMissing(TOO_LARGE_TO_INTERPRET)
        return where

    def observe(self, case: Case, seed: int, where: Placement) -> Callable[[], Examined]:
        scenarios = self._scenarios(case)
        if where.gpus and not self.observer.host.is_local:  # a device assert would ruin ranks that cannot be replaced
            scenarios = [scenario for scenario in scenarios if not scenario.asserts]
        run = functools.partial(self.observer.observe, self.implementation, case, seed=seed, where=where)
        outcomes, on_copies = run(scenarios), Outcomes()
        if shielding.could_tell(case, outcomes.values()) and self.observer.can_run:
            on_copies = shielding.rerun(case, scenarios, outcomes, run)
        return functools.partial(self._judge, case, outcomes, on_copies, seed, where)

    def _scenarios(self, case: Case) -> list[Scenario]:
        checks = checks_of(case.problem, self.implementation.declaration)
        return [ONCE, *(scenario for check in checks for scenario in check.scenarios(case))]

    def _judge(self, case: Case, outcomes: Outcomes, on_copies: Outcomes, seed: int, where: Placement) -> Examined:
        """Apply each check to the ``outcomes``, and to those of any rerun on copies of overwritten inputs."""
        adapter = self.implementation.declaration
        checks = checks_of(case.problem, adapter)
        with self.observer.device(where) as device, plain_torch():
            judging = Judging(strict=self.settings.strict or self.implementation.strict, device=device)
            evidence = Evidence(case, outcomes, seed, judging)
            findings = {check.name: check.judge(evidence) for check in checks}
            if on_copies:
                shielded = evidence.with_outcomes(on_copies)
                findings = {check.name: _regraded(findings[check.name], check.judge(shielded)) for check in checks}
        ending = findings["completes"]
        if ending and ending.status == "unsupported":  # every rank refused an input that a loss may refuse
            findings = {
                name: found if found and found.status == "failed" else ending for name, found in findings.items()
            }
        made = {name: finding for name, finding in findings.items() if finding}
        syncs = next((finding.host_syncs for finding in made.values() if finding.host_syncs is not None), None)
        return Examined(
            findings=made,
            outcomes=list(outcomes.values()),
            main=outcomes[ONCE],
            features=planning.features(case.problem, adapter),
            notes=case.notes,
            report_fields={"host_syncs": syncs},
        )


def _regraded(found: Finding | None, on_copies: Finding | None) -> Finding | None:
    """Revise a check's finding on a loss that overwrites its inputs, given its finding when the loss gets copies.

    A grave failure that vanishes there is only a side effect. A wrong value that shows only there was hidden by one.
    """
    if on_copies is None:
        return found
    is_wrong_on_copies = on_copies.status == "failed" and on_copies.severity == "wrong"
    if found is None:
        return replace(on_copies.with_line(_HIDDEN), edition=4) if is_wrong_on_copies else None
    if found.status != "failed":
        return found
    if is_wrong_on_copies and found.severity != "wrong":
        return on_copies.with_line(_HIDDEN)
    if on_copies.status == "passed" and found.severity in ("wrong", "refuses"):
        return replace(found.with_line(_FOLLOWS), severity="side_effect")
    return found
