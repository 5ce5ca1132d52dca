"""A conformance suite that checks a sharded cross-entropy against ``F.cross_entropy``, across world sizes.

The pytest plugin imports this package in every pytest run, so torch is imported only when a check needs it.
"""

from conformance.api import check
from conformance.core.declaration import Adapter, Shard, Trainer
from conformance.core.errors import DeclarationError, UsageError
from conformance.losses.decorator import adapter
from conformance.report.model import Result
from conformance.report.report import Report
from conformance.training.declaration import trainer

__all__ = [
    "Adapter",
    "DeclarationError",
    "Report",
    "Result",
    "Shard",
    "Trainer",
    "UsageError",
    "adapter",
    "check",
    "trainer",
]
