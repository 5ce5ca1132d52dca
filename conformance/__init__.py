"""A conformance suite that checks sharded losses and whole training steps against plain torch, across world sizes.

The pytest plugin imports this package in every pytest run, so torch is imported only when a check needs it.
"""

from conformance.api import check, parity
from conformance.core.declaration import Shard
from conformance.core.errors import DeclarationError, UsageError
from conformance.losses.declaration import Adapter
from conformance.losses.decorator import adapter
from conformance.report.model import Result
from conformance.report.report import Report
from conformance.training.declared.declaration import Trainer, trainer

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
    "parity",
    "trainer",
]
