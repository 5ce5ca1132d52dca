"""``conformance.check``."""

import os
from collections.abc import Iterable

from conformance.core.declaration import Adapter
from conformance.core.errors import UsageError
from conformance.core.settings import DEFAULT_TIMEOUT, Settings, parse_world_sizes
from conformance.processes import zygote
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
) -> Report:
    """Check adapters, given as objects or as the command names them; with none, the losses in ``impls``.

    The keywords are the flags of ``conformance check``. A failed check is in the report, whose ``ok`` is
    then false; ``UsageError`` is raised only if the run cannot start or go on. The ranks import the
    adapter afresh, and are given what the caller has since changed of the functions and constants that it names.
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
    )
    subjects: list[Requested] = []
    for each in implementations:
        subjects += each if isinstance(each, Iterable) and not isinstance(each, str) else [each]
    if implementations and not subjects:
        raise UsageError("the list of implementations is empty")
    zygote.get()  # so that its import of torch runs beside ours

    from conformance import engine

    report = Report()
    engine.run(engine.plan(subjects, settings), report)
    return report
