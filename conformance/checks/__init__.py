"""The checks, one per file, and the ``CHECKS`` table that lists them by name."""

from conformance.cases.problem import Problem
from conformance.checks.agreement import Agreement
from conformance.checks.bad_target import BadTarget
from conformance.checks.base import Check
from conformance.checks.collectives import Collectives
from conformance.checks.compiled import Compiled
from conformance.checks.completes import Completes
from conformance.checks.device import Device
from conformance.checks.gradient import Gradient
from conformance.checks.loss import Loss
from conformance.checks.non_mutation import NonMutation
from conformance.checks.reuse import Reuse
from conformance.checks.training import Training
from conformance.core.declaration import Adapter

_KINDS = (Completes, Loss, Gradient, NonMutation, Agreement, Collectives, Reuse, BadTarget, Device, Training, Compiled)
CHECKS: dict[str, Check] = {kind.name: kind() for kind in _KINDS}


def checks_of(problem: Problem, adapter: Adapter) -> list[Check]:
    return [check for check in CHECKS.values() if check.applies(problem, adapter)]
