"""The checks, one per file, and the ``CHECKS`` table that lists them by name."""

from conformance.core.declaration import Adapter
from conformance.losses.cases.problem import Problem
from conformance.losses.checks.agreement import Agreement
from conformance.losses.checks.bad_target import BadTarget
from conformance.losses.checks.base import Check
from conformance.losses.checks.collectives import Collectives
from conformance.losses.checks.compiled import Compiled
from conformance.losses.checks.completes import Completes
from conformance.losses.checks.device import Device
from conformance.losses.checks.gradient import Gradient
from conformance.losses.checks.loss import Loss
from conformance.losses.checks.non_mutation import NonMutation
from conformance.losses.checks.reuse import Reuse
from conformance.losses.checks.training import Training

_KINDS = (Completes, Loss, Gradient, NonMutation, Agreement, Collectives, Reuse, BadTarget, Device, Training, Compiled)
CHECKS: dict[str, Check] = {kind.name: kind() for kind in _KINDS}


def checks_of(problem: Problem, adapter: Adapter) -> list[Check]:
    return [check for check in CHECKS.values() if check.applies(problem, adapter)]
