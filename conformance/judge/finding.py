"""What a check makes of a case."""

from dataclasses import dataclass
from typing import Any

from conformance.report.model import HostSync, Status


@dataclass(frozen=True)
class Finding:
    status: Status
    message: str = ""
    cause: str | None = None  # shared by failures that are likely one fault
    share: float | None = None
    worst: dict[str, Any] | None = None
    edition: int = 1  # of the rule that it applies, if that is newer than its check
    note: str | None = None  # for the report, whatever the status
    host_syncs: tuple[HostSync, ...] | None = None
    explained: bool = False  # whether its numbers fit a known cause


PASSED = Finding("passed")


def failed(cause: str, message: str) -> Finding:
    return Finding("failed", message, cause)
