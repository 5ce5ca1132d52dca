"""The result of one check on one case."""

from dataclasses import dataclass, replace
from typing import Any, Self

from conformance.core.severities import Severity
from conformance.report.model import Diagnosis, Explanation, HostSync, Result, Status


@dataclass(frozen=True)
class Finding:
    """A check's verdict on one case.

    ``share`` is the largest ratio of error to tolerance, if numbers were compared. ``worst`` describes the worst
    element of a numeric failure, for the report.
    """

    status: Status
    message: str = ""
    cause: str | None = None  # shared by failures that are likely one fault
    share: float | None = None
    worst: dict[str, Any] | None = None
    edition: int = 1  # of the suite that added the rule which it applies, if that is newer than its check
    note: str | None = None  # for the report, whatever the status
    host_syncs: tuple[HostSync, ...] | None = None
    explained: bool = False  # whether its numbers fit a known cause
    severity: Severity = "wrong"  # if it is a failure. When in doubt, the graver one.
    kinds: tuple[str, ...] = ("other",)  # if it is a failure; see report.model.KINDS
    diagnosis: Diagnosis | None = None
    module: str | None = None  # of the model, where the fault was located

    def with_line(self, line: str) -> Self:
        """Return a copy whose message ends with ``line``."""
        return replace(self, message=f"{self.message}\n{line}")

    def during(self, circumstance: str, against: str = "") -> Self:
        """Return a copy whose message and cause say when it happened, as in "in a second backward".

        ``against`` names what the values were compared with, if that was not the reference.
        """
        prefix = f"{circumstance}, against {against}" if against else circumstance
        return replace(self, message=f"{prefix}: {self.message}", cause=f"{self.cause} {circumstance}")

    def because(self, cause: str, advice: str = "", fact: str = "") -> Self:
        """Return a copy with a likely cause. The message gives ``fact``, if that says more, and then ``advice``."""
        return replace(self.with_line(Explanation(cause, fact, advice).line), cause=cause, explained=True)

    def as_result(
        self, implementation: str, case: str, world_size: int, check: str, backend: str | None, device: str | None
    ) -> Result:
        has_failed = self.status == "failed"
        return Result(
            implementation=implementation,
            case=case,
            world_size=world_size,
            check=check,
            status=self.status,
            message=self.message,
            backend=backend,
            device=device,
            cause=self.cause,
            share=self.share,
            worst=self.worst,
            severity=self.severity if has_failed else None,
            kinds=self.kinds if has_failed else (),
            module=self.module,
            diagnosis=self.diagnosis if has_failed else None,
        )


PASSED = Finding("passed")


def failed(cause: str, message: str, severity: Severity = "wrong", kind: str = "other") -> Finding:
    """Build a failure. ``cause`` groups similar failures and is stored in baselines, so it must not be reworded."""
    return Finding("failed", message, cause, severity=severity, kinds=(kind,))
