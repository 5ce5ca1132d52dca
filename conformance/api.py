"""The Python entry point, ``conformance.check``."""

import os
from collections.abc import Iterable

from conformance.core import severities
from conformance.core.declaration import Adapter
from conformance.core.errors import UsageError
from conformance.core.settings import DEFAULT_TIMEOUT, Settings, parse_world_sizes
from conformance.ranks.processes import zygote
from conformance.report.report import Report

Requested = str | os.PathLike[str] | Adapter


def check(
    *implementations: Requested | Iterable[Requested],
    level: str = "standard",
    world_sizes: str | int | Iterable[int] | None = None,
    backend: str = "auto",
    k: str | None = None,
    exit_first: bool = False,
    seed: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
    logits: str | os.PathLike[str] | None = None,
    strict: bool = False,
    device: str = "auto",
    require_gpus: int = 0,
    baseline: str | os.PathLike[str] | None = None,
    update_baseline: bool = False,
    fail_on: str | Iterable[str] | None = None,
) -> Report:
    """Check implementations, and return the report. With none given, check the losses in ``impls``.

    Each is an adapter object, or a name or path as ``conformance check`` takes it, and the keywords are that command's
    flags. A failed check does not raise: it makes the report's ``ok`` false. ``UsageError`` is raised only if the run
    cannot start or continue. The ranks import each adapter afresh. If you pass an adapter object and have monkeypatched
    a function or constant that it uses, the ranks get your version too.
    """
    settings = Settings(
        level=level,
        world_sizes=parse_world_sizes(world_sizes),
        backend=backend,
        select=k,
        exit_first=exit_first,
        seed=seed,
        timeout=timeout,
        logits=None if logits is None else os.fspath(logits),
        strict=strict,
        device=device,
        require_gpus=require_gpus,
        baseline=None if baseline is None else os.fspath(baseline),
        update_baseline=update_baseline,
        fail_on=severities.parse(fail_on),
    )
    requested: list[Requested] = []
    for each in implementations:
        requested += each if isinstance(each, Iterable) and not isinstance(each, str) else [each]
    if implementations and not requested:
        raise UsageError("the list of implementations is empty")
    zygote.get()  # start the fork server now, so that it imports torch while this process does

    from conformance.engine import execution, preparation

    report = Report()
    execution.run(preparation.plan(requested, settings), report)
    return report
