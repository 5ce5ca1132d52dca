"""Preparing a run: list each implementation's cases, and refuse what cannot run before any rank starts."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from conformance.core.errors import UsageError
from conformance.core.settings import Settings
from conformance.engine import coverage, terms
from conformance.engine.baseline import document, gate
from conformance.engine.baseline.document import Baseline
from conformance.engine.problems import BaseProblem
from conformance.engine.subject import AnySubject
from conformance.report import files


@dataclass(frozen=True)
class Plan:
    """What a run will do: which implementations it checks, and the problems (test inputs) that each one gets."""

    settings: Settings
    work: dict[AnySubject, list[BaseProblem]]
    named: bool = True  # whether the user named the implementations, which are otherwise the losses in `impls`
    baseline: Baseline | None = None
    errors: list[str] = field(default_factory=list)  # messages about what was asked for and cannot be checked
    left_out: tuple[str, ...] = ()  # what the verdict must name as unchecked, besides what the cases show

    @property
    def asked(self) -> coverage.Asked:
        """What the run must have judged by its end, in order to pass."""
        return coverage.Asked(
            subjects=tuple(map(self._requirement, self.work)),
            world_sizes=self.settings.worlds,
            explicit_world_sizes=self.settings.world_sizes is not None,
            level=None if self.settings.replaying else self.settings.level,
            select=self.settings.select,
            logits=self.settings.logits,
            left_out=self.left_out,
        )

    def _requirement(self, subject: AnySubject) -> coverage.Requirement:
        declaration, replaying = subject.declaration, self.settings.replaying
        recorded = self.baseline.ran_of(subject.name).checks if self.baseline else ()
        return coverage.Requirement(
            name=subject.name,
            named=self.named,
            world_sizes=tuple(size for size in self.settings.worlds if replaying or declaration.runs_at(size)),
            features=tuple(sorted(declaration.supports)),
            unusable={} if replaying else subject.unusable_features(),
            file_cases=tuple(str(problem.id) for problem in self.work[subject] if problem.is_from_file),
            checks=subject.required_checks(replaying, recorded),
            empty_cases=tuple(str(problem.id) for problem in self.work[subject] if problem.is_empty and not replaying),
            reading=subject.implementation.reading,
        )


def read_baseline(settings: Settings, wings: Sequence[type[AnySubject]]) -> Baseline | None:
    """Read the run's baseline file, if it has one. Its entries may name the checks of any of ``wings``."""
    if settings.baseline is None:
        return None
    if settings.update_baseline:
        files.check_writable(settings.baseline)
    checks = dict.fromkeys(name for wing in wings for name in wing.checks)
    return document.read(settings.baseline, checks, may_be_missing=settings.update_baseline)


def plan(
    subjects: list[AnySubject],
    settings: Settings,
    baseline: Baseline | None,
    wings: Sequence[type[AnySubject]],
    *,
    named: bool,
    errors: list[str],
) -> Plan:
    """List the cases of each implementation. Raises ``UsageError`` if ``-k`` or the baseline does not fit them."""
    work = {subject: gate.problems(baseline, subject, settings) for subject in subjects}
    if work and not any(work.values()):
        raise UsageError(f"-k {settings.select!r} selects no case, so nothing would be checked")
    left_out = terms.unmatched(subjects, settings, wings)
    if baseline is not None and subjects:
        gate.check_fit(baseline, subjects, settings.update_baseline)
        gone, unseen = gate.gone(baseline, [subject.implementation for subject in subjects])
        lost = [message for subject in subjects for message in gate.lost_checks(baseline, subject)]
        errors, left_out = errors + gone + lost, unseen + left_out
    return Plan(settings, work, named=named, baseline=baseline, errors=errors, left_out=tuple(left_out))


def refuse_clashing_neighbours(subjects: list[AnySubject]) -> None:
    """Raise if two implementations' folders have a module of the same name: torchrun's ranks can import only one."""
    homes: dict[str, str] = {}
    for root in dict.fromkeys(filter(None, (subject.implementation.reference.root for subject in subjects))):
        for entry in os.listdir(root):
            is_module = entry.endswith(".py") or os.path.exists(os.path.join(root, entry, "__init__.py"))
            if is_module and homes.setdefault(entry, root) != root:
                raise UsageError(
                    f"{homes[entry]} and {root} both have {entry}, and a launcher's ranks can import only one"
                )
