"""The failures that both wings share: a wrong number, an unfinished call, leaked state, a misused collective."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from conformance.core.wording import distinguishable
from conformance.engine.finding import Finding, failed
from conformance.ranks.instruments.observation import Outcome


def wrong_value(tensor: str, element: str, share: float, worst: dict[str, Any]) -> Finding:
    """Build the failure for a number that is off by ``share`` times its tolerance.

    ``tensor`` and ``element`` name it for the reader. ``worst`` has its "rank", and its values "got" and "expected".
    """
    got = worst["got"]
    shown = distinguishable(got, worst["expected"])
    excess = f" ({share:.3g} x the tolerance)" if math.isfinite(share) else ""
    message = f"rank {worst['rank']}, {element}: got {shown[0]}, expected {shown[1]}{excess}"
    if math.isfinite(got):
        finding = failed(f"wrong values in the {tensor}", message, kind="value")
    else:
        finding = failed(
            f"{'NaN' if math.isnan(got) else 'infinite values'} in the {tensor}", message, kind="non_finite"
        )
    return replace(finding, share=share, worst=worst)


def unfinished(outcome: Outcome) -> Finding:
    """Build the failure for a scenario that did not finish, from its root cause and not its effects on other ranks."""
    if outcome.lost:
        return failed(outcome.lost.cause, outcome.lost.message, kind="hang" if outcome.lost.kind == "hang" else "crash")
    for rank, error in outcome.errors.items():
        who = "every rank" if len(outcome.errors) == len(outcome.observations) > 1 else f"rank {rank}"
        lines = [f"{who} raised in {error.phase}: {error.summary}", error.traceback]
        lines += [f"rank {leaking} {leak}" for leaking, leak in outcome.leaks.items()]
        if outcome.stranded:
            lines.insert(1, f"rank {outcome.stranded[0]} would hang, waiting for it in a collective")
            return failed(f"{error.kind} at {error.where}", "\n".join(lines), kind="hang")
        return failed(f"{error.kind} at {error.where}", "\n".join(lines), "refuses", "exception")
    violation = outcome.traffic.violations[-1]
    return failed(violation.cause, f"the ranks would hang or exchange garbage: {violation.message}", kind="hang")


def leaked(outcomes: Iterable[Outcome]) -> Finding | None:
    """Return a failure for the first rank that left global state changed, such as the default dtype; else None."""
    for outcome in outcomes:
        for rank, leak in outcome.leaks.items():
            return failed(leak, f"rank {rank} {leak}", "side_effect")
    return None


def broken_collectives(outcomes: Iterable[Outcome]) -> Finding | None:
    """Return a failure if the ranks' collectives did not match, or NCCL would refuse one; else None.

    Of several broken rules it names the oldest, which more baselines gate on, with the gravest severity of any.
    """
    violations = [violation for outcome in outcomes for violation in outcome.traffic.violations]
    if not violations:
        return None
    first = min(violations, key=lambda violation: (violation.edition, violation.is_refused))
    is_loud = all(violation.is_refused for violation in violations)
    return replace(failed(first.cause, first.message, "refuses" if is_loud else "wrong"), edition=first.edition)


def never_waited(rank: int, where: str) -> Finding:
    """Build the failure for an async collective, started at the source line ``where``, that was never waited for."""
    words = f"rank {rank} never waits for the collective that it starts at {where}"
    cause = f"a collective at {where} is never waited for"
    return failed(cause, f"{words}, so its result may be read before it is written")
