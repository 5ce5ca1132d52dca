"""The Python entry points, ``conformance.check`` and ``conformance.parity``."""

import os
import sys
from collections.abc import Iterable

from conformance.core.declaration import Declaration
from conformance.core.errors import UsageError
from conformance.core.settings import DEFAULT_TIMEOUT, Settings
from conformance.ranks.processes import zygote
from conformance.report.report import Report
from conformance.training.parity import request

Requested = str | os.PathLike[str] | Declaration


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
    """Check losses or training steps, and return the report. With none given, check the losses in ``impls``.

    A failed check does not raise: it makes the report's ``ok`` false. ``UsageError`` is raised only if the run cannot
    start or go on. The ranks import each function afresh, with any monkeypatches that you have made to what it uses.

    Args:
        implementations: Decorated functions, or names and paths as ``conformance check`` takes them.
        level: How many cases to run: "quick", "standard" or "full".
        world_sizes: The numbers of ranks; by default 1 to 4, and 8 too at level "full".
        backend: "nccl", "gloo" or "ucc". "auto" is NCCL if there is a GPU for each rank, and otherwise gloo.
        k: Run only the cases whose id matches this, such as "bf16 and not smoothing".
        exit_first: End each implementation's run at its first failure.
        seed: The random seed of the inputs.
        timeout: The seconds allowed for one forward and backward.
        logits: A file of your own logits and targets, from which to add cases.
        strict: Do not widen the tolerance by the error that PyTorch itself makes in that dtype.
        device: "cpu" or "cuda". With "cuda", ranks share GPUs over gloo if there are too few.
        require_gpus: Refuse to run with fewer GPUs than this.
        baseline: A TOML file of known failures, which then do not fail the run.
        update_baseline: Rewrite that file to match this run.
        fail_on: The severities that fail the run, such as "wrong,refuses"; by default all.
    """
    settings = Settings.parse(
        level=level, world_sizes=world_sizes, backend=backend, select=k, exit_first=exit_first, seed=seed,
        timeout=timeout, logits=logits, strict=strict, device=device, require_gpus=require_gpus, baseline=baseline,
        update_baseline=update_baseline, fail_on=fail_on,
    )  # fmt: skip
    requested: list[Requested] = []
    for given in implementations:
        requested += given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if implementations and not requested:
        raise UsageError("the list of implementations is empty")
    zygote.get()  # start the fork server now, so that it imports torch while this process does

    from conformance import wings
    from conformance.engine import execution

    report = Report()
    execution.run(wings.plan(requested, settings), report)
    return report


def parity(
    reference: str | os.PathLike[str],
    candidate: str,
    *,
    steps: int | None = None,
    logged: str | Iterable[str] = (),
    timeout: float = request.DEFAULT_TIMEOUT,
    fail_on: str | Iterable[str] | None = None,
    device: str = "auto",
) -> Report:
    """Say whether two commands train the same model, and return the report. Progress goes to standard error.

    The commands run on altered weights, so have them write any checkpoints to ``$XENT_RUN_DIR``. What cannot be judged
    makes the report's ``ok`` false, and stands in its ``problems``. ``UsageError`` is raised only for a bad argument or
    a damaged recording.

    Args:
        reference: The command that you trust, as a line for the shell, or the folder that `conformance record` wrote.
        candidate: The command to judge.
        steps: How many optimizer steps to judge; by default 5, or as many as a recording has.
        logged: Regular expressions with one group each. The numbers that they match in the two outputs are compared.
        timeout: The seconds allowed for each step, and for starting and finishing.
        fail_on: The severities that fail the run, such as "wrong,refuses"; by default all.
        device: "cpu" runs commands that were written for GPUs on CPUs and gloo. "auto" leaves it to the commands.
    """
    asked = request.Request.parse(steps, logged, timeout, fail_on, device)
    print(request.ALTERED_WEIGHTS, file=sys.stderr)

    from conformance.report import terminal
    from conformance.training.parity import procedure

    report = Report()
    with terminal.steps_progress(terminal.console(sys.stderr)) as progress:
        procedure.compare(reference, candidate, asked, report, progress)
    return report
