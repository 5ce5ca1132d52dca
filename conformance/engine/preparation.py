"""Preparing a run: find the implementations, list their cases, and refuse what cannot run before any rank starts."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from conformance.core.declaration import Trainer
from conformance.core.errors import UsageError
from conformance.core.settings import Settings
from conformance.engine import coverage, terms
from conformance.engine.baseline import document, gate
from conformance.engine.baseline.document import Baseline
from conformance.engine.loading import resolving
from conformance.engine.loading.resolving import Implementation, Requested
from conformance.losses import planning
from conformance.losses.cases.problem import Problem
from conformance.losses.checks import CHECKS
from conformance.losses.inference import search
from conformance.ranks.processes import placement
from conformance.report import files


@dataclass(frozen=True)
class Plan:
    """What a run will do: each implementation with its table problems. The field ``problems`` holds error messages."""

    settings: Settings
    work: list[tuple[Implementation, list[Problem]]]
    named: bool = True  # whether the implementations were named, and are not the default ones
    baseline: Baseline | None = None
    problems: list[str] = field(default_factory=list)
    left_out: tuple[str, ...] = ()  # what the verdict must name, besides what the cases show

    @property
    def asked(self) -> coverage.Asked:
        """What the run must cover, for ``coverage.conclude``."""
        settings = self.settings
        subjects = tuple(self._subject(implementation, problems) for implementation, problems in self.work)
        level = None if settings.replaying else settings.level
        explicit_world_sizes = settings.world_sizes is not None
        return coverage.Asked(
            subjects, settings.worlds, explicit_world_sizes, level, settings.select, settings.logits, self.left_out
        )

    def _subject(self, implementation: Implementation, problems: list[Problem]) -> coverage.Requirement:
        adapter, replaying = implementation.adapter, self.settings.replaying
        declared = [size for size in self.settings.worlds if replaying or size in (adapter.world_sizes or [size])]
        return coverage.Requirement(
            implementation.name,
            self.named,
            tuple(declared),
            tuple(sorted(adapter.supports)),
            () if replaying else planning.unusable(adapter),
            f"{adapter.operation} in the {adapter.case_prefix} layout",
            tuple(str(problem.id) for problem in problems if problem.file),
            self._required_checks(implementation),
            tuple(str(problem.id) for problem in problems if 0 in problem.tokens and not replaying),
            implementation.reading,
        )

    def _required_checks(self, implementation: Implementation) -> tuple[str, ...]:
        """Return the checks that must be judged. A trainer need not return its loss, unless it used to."""
        if not isinstance(implementation.adapter, Trainer):
            return ("loss",) if self.settings.replaying else ("loss", "gradient")
        ran = self.baseline.ran.get(document.fold(implementation.name)) if self.baseline else None
        return ("loss", "gradient") if ran and "loss" in ran.checks else ("gradient",)


def resolve(
    subjects: Sequence[Requested], settings: Settings, problems: list[str] | None = None, local: bool = True
) -> list[Implementation]:
    """Load the requested implementations, inferring an adapter for a plain function if ``local``.

    Inference calls the function on ranks that the suite starts itself, so it is not available under a launcher.
    """
    infer = functools.partial(search.as_implementation, settings=settings) if local else None
    return resolving.resolve(subjects, problems, settings.timeout, infer)


def plan(subjects: Sequence[Requested], settings: Settings, local: bool = True) -> Plan:
    """Build the plan of a run, raising ``UsageError`` for whatever can be refused before any case runs.

    ``local`` is false if a launcher such as ``torchrun`` has started the ranks.
    """
    baseline, problems = read_baseline(settings), list[str]()
    if local:
        placement.check_available(settings)
    implementations = resolve(subjects, settings, problems, local)
    if not local:
        _refuse_clashing_neighbours(implementations)
    work = [(each, gate.problems(baseline, each, settings)) for each in implementations]
    if work and not any(cases for _, cases in work):
        raise UsageError(f"-k {settings.select!r} selects no case, so nothing would be checked")
    left_out = terms.unmatched((each.adapter for each in implementations), settings)
    if baseline is not None and implementations:
        gate.check_fit(baseline, implementations, settings.update_baseline)
        gone, unseen = gate.gone(baseline, implementations)
        problems, left_out = problems + gone, unseen + left_out
        problems += [message for each in implementations for message in gate.lost_checks(baseline, each)]
    return Plan(settings, work, bool(subjects), baseline, problems, tuple(left_out))


def read_baseline(settings: Settings) -> Baseline | None:
    if settings.baseline is None:
        return None
    if settings.update_baseline:
        files.check_writable(settings.baseline)
    return document.read(settings.baseline, CHECKS, may_be_missing=settings.update_baseline)


def _refuse_clashing_neighbours(implementations: list[Implementation]) -> None:
    """Raise if two implementations' folders have a module of the same name: a launcher's ranks import only one."""
    homes: dict[str, str] = {}
    for root in dict.fromkeys(filter(None, (each.reference.root for each in implementations))):
        for entry in os.listdir(root):
            is_module = entry.endswith(".py") or os.path.exists(os.path.join(root, entry, "__init__.py"))
            if is_module and homes.setdefault(entry, root) != root:
                raise UsageError(
                    f"{homes[entry]} and {root} both have {entry}, and a launcher's ranks can import only one"
                )
