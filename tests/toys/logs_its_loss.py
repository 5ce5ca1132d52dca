"""A check of a training step: every rank returns the loss."""

from conformance.core.settings import EDITION
from conformance.engine.finding import PASSED, failed
from conformance.training.declared.checks import check


@check(edition=EDITION)
def logs_its_loss(evidence):
    for rank, result in evidence.results.items():
        if result.loss is None:
            return failed("it returns no loss", f"rank {rank} returns None")
    return PASSED if evidence.results else None
