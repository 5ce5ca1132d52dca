"""The one place that joins the engine to its wings, losses and training, and to the names in ``conformance list``."""

import functools
from collections.abc import Sequence

from conformance import adapters
from conformance.core.errors import UsageError
from conformance.core.settings import Settings
from conformance.engine import preparation
from conformance.engine.loading import resolving
from conformance.engine.loading.resolving import AnyImplementation, Requested
from conformance.engine.subject import AnySubject
from conformance.losses.inference import search
from conformance.losses.subject import LossSubject
from conformance.ranks.processes import placement
from conformance.training.declared.subject import StepSubject
from conformance.training.programs.subject import ProgramSubject

WINGS: tuple[type[AnySubject], ...] = (LossSubject, StepSubject, ProgramSubject)


def subject_of(implementation: AnyImplementation) -> AnySubject:
    return next(wing(implementation) for wing in WINGS if isinstance(implementation.declaration, wing.declaration_type))


def load(
    requests: Sequence[Requested], settings: Settings, problems: list[str] | None = None, infer: bool = True
) -> list[AnySubject]:
    """Load what the user asked to check: files, modules, listed names or decorated functions.

    If ``problems`` is given, a broken name that another package added puts a message there, and does not raise. With
    ``infer``, a plain function is tried on new ranks, to find how to call it as a loss.
    """
    inference = functools.partial(search.as_implementation, settings=settings) if infer else None
    found = resolving.resolve(requests, adapters.listed(), problems=problems, timeout=settings.timeout, infer=inference)
    return [subject_of(implementation) for implementation in found]


def only_losses(subjects: Sequence[AnySubject], command: str) -> list[LossSubject]:
    """Return ``subjects``, or raise ``UsageError`` if one is a training step, which ``command`` does not take."""
    for subject in subjects:
        if not isinstance(subject, LossSubject):
            raise UsageError(f"{command} takes a loss, and {subject.name} is a training step: use `conformance check`")
    return [subject for subject in subjects if isinstance(subject, LossSubject)]


def plan(requests: Sequence[Requested], settings: Settings, local: bool = True) -> preparation.Plan:
    """Build the plan of a run, raising ``UsageError`` for whatever can be refused before any case runs.

    ``local`` is false if a launcher such as ``torchrun`` has started the ranks.
    """
    baseline, broken = preparation.read_baseline(settings, WINGS), list[str]()
    if local:
        placement.check_available(settings)
    subjects = load(requests, settings, broken, infer=local)
    if not local:
        preparation.refuse_clashing_neighbours(subjects)
    return preparation.plan(subjects, settings, baseline, WINGS, named=bool(requests), errors=broken)
