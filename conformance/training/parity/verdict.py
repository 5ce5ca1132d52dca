"""Running the checks on a comparison, and turning their findings into a report."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from conformance.core.wording import listing, percent
from conformance.engine.finding import Finding
from conformance.report.model import CaseRun, Results
from conformance.training.judge import Undecided
from conformance.training.judge.evidence import Evidence
from conformance.training.judge.locating import how_wrong
from conformance.training.judge.noise import Noise
from conformance.training.parity import checks, logged
from conformance.training.parity.commands import Run
from conformance.training.parity.request import Request

NAME = "candidate"  # in reports, where a loss's name would stand


@dataclass(frozen=True)
class Comparison:
    reference: Run
    candidate: Run
    count: int  # of the steps that were asked for and that the reference has
    noise: Noise
    has_own_noise: bool  # whether the noise was measured on the candidate too
    steps: list[Evidence]


def fill(report: Results, comparison: Comparison, request: Request, replay: str) -> None:
    candidate, steps = comparison.candidate, comparison.steps
    first = candidate.steps[0].ranks[0] if candidate.steps else None
    commands = f"the reference is: {comparison.reference.command}", f"the candidate is: {candidate.command}"

    def add(case: str, judges: Mapping[str, Callable[[], Finding]], evidence: Evidence | None = None) -> None:
        where = evidence.got.ranks[0] if evidence else first
        ranks, backend, device = (where.ranks, where.backend, where.device) if where else (1, None, None)
        results = []
        for check, judge in judges.items():
            try:
                finding = judge()
            except Undecided as why:
                finding = Finding("skipped", "it cannot be judged")
                report.problems += [] if str(why) in report.problems else [str(why)]
            result = finding.as_result(NAME, case, ranks, check, backend, device)
            results.append(
                replace(result, tolerated=result.status == "failed" and result.severity not in request.fail_on)
            )
        layers = {"gradient": evidence.gradient_shares, "update": evidence.update_shares} if evidence else {}
        notes = () if evidence else (*commands, *changes(comparison))
        judged = {result.check for result in results if result.status != "skipped"}
        report.runs.append(
            CaseRun(
                implementation=NAME,
                case=case,
                ranks=ranks,
                dtype=comparison.noise.precision,
                replay=replay,
                notes=notes,
                results=tuple(results),
                layers={check: shares for check, shares in layers.items() if check in judged} or None,
            )
        )

    add("whole run", {"completes": partial(completes, comparison)})
    for evidence in steps:
        judges = {check.__name__: partial(check, evidence) for check in checks.STEP_CHECKS}
        add(f"step {evidence.number}", judges, evidence)
    for number, pattern in enumerate(() if report.runs[0].failed else request.logged, 1):
        add(f"output {number}", {"logged": partial(_logged, comparison, pattern)})
    if candidate.failure and not report.failures:
        report.problems.append(f"the candidate {candidate.failure}, so its run was not judged to the end")
    if steps:
        report.environment["torch"] = steps[0].got.ranks[0].torch
        trained = len({name for evidence in steps for name in evidence.gradients})
        within = percent(max(evidence.tolerance.total for evidence in steps))
        report.readings.append(
            f"Compared {len(steps)} step(s) of {trained} parameters in {comparison.noise.precision}, "
            f"with a tolerance of {within} of the gradient"
        )


def completes(comparison: Comparison) -> Finding:
    reference, count = comparison.reference, comparison.count
    shortened = replace(
        reference, steps=reference.steps[:count], is_cut=reference.is_cut or count < len(reference.steps)
    )
    finding = checks.completes(comparison.candidate, shortened)
    if finding.status == "failed" and not comparison.candidate.failure:
        _require_comparable(comparison)
    return finding


def _logged(comparison: Comparison, pattern: re.Pattern[str]) -> Finding:
    reference, candidate = comparison.reference, comparison.candidate
    finding = logged.logged(
        pattern, candidate.output, reference.output, comparison.noise, comparison.count < len(reference.steps)
    )
    if finding.status == "failed":
        _require_comparable(comparison)
    return finding


def _require_comparable(comparison: Comparison) -> None:
    """Raise ``Undecided`` if the gradients differ for a reason that is no fault, from which all else may follow."""
    for step in comparison.steps:
        if step.wrong:
            checks.require_comparable(step)


def changes(comparison: Comparison) -> Iterator[str]:
    """Yield what the recorder and the stand-ins changed in the two runs."""
    runs = comparison.reference, comparison.candidate
    yield from dict.fromkeys(f"bridge: {text}" for run in runs for text in run.stand_ins)
    if any(step.dropout for run in runs for step in run.steps):
        yield "dropout was switched off in both"
    probes = [(step.number, step.right.probe) for step in comparison.steps if step.right.probe != 1]
    if probes:
        scaled = " and ".join(
            f"{f'{probe:g}' if probe > 1 else f'1/{1 / probe:g}'} in step {number}" for number, probe in probes
        )
        yield f"to test gradient clipping, the loss's gradient was multiplied by {scaled}"
    if comparison.steps and not any(probe > 1 for _, probe in probes):
        yield "no step had a large gradient, so gradient clipping may never have taken effect"
    if any(rank.has_scaler for run in runs for step in run.steps for rank in step.ranks):
        yield "a loss scaler whose scale is the default, 2^16, starts from 2^12 here, so that both skip the same steps"
    for step in (step for step in comparison.steps if step.is_excused):
        yield (
            f"the gradient of step {step.number} {how_wrong(step.whole)}, but is right on weights that differ by one "
            "rounding, as when a ReLU or a router falls the other way"
        )
    if lost := max((abs(step.factor_of_norms - 1) for step in comparison.steps), default=0):
        yield f"the clipped gradients differ in scale by up to {percent(lost)}, which a CPU's norm in fp32 loses"
    if comparison.steps and (frozen := comparison.steps[0].other_frozen_weights):
        yield f"the candidate's own frozen weights differ, and were replaced by the reference's: {listing(frozen)}"
    if comparison.has_own_noise:
        yield f"the tolerance includes the noise of the candidate's own arithmetic, in {comparison.noise.precision}"
