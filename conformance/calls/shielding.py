"""Running a case again with the loss given copies of its inputs, to learn what only follows from overwriting them."""

import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor

from conformance.calls.caller import Caller, Scenario
from conformance.cases.case import Case
from conformance.instruments.observation import Outcome

# A copy of any other form would have other strides or alignment, and could hide a fault that depends on them.
_COPIED_ALIKE = {"plain", "leaf", "transposed", "class_major"}
_IN_PLACE = re.compile("in-?place", re.IGNORECASE)  # in autograd's errors about such a write


def could_tell(case: Case, outcomes: Iterable[Outcome]) -> bool:
    """Return whether to rerun a case on copies of its inputs, to see if a failure comes from overwriting them.

    That is so if autograd refused an in-place write, or if the loss wrote to an input and the case then raised or used
    that input again.
    """
    problem, seen = case.problem, list(outcomes)
    forms = {problem.memory, problem.target_memory, problem.upstream_memory}
    if not forms <= _COPIED_ALIKE or problem.probe in ("compiled", "bad_target") or any(each.lost for each in seen):
        return False
    errors = [error for outcome in seen for error in outcome.errors.values()]
    writes = any(call.mutations for outcome in seen for log in outcome.payloads.values() for call in log.calls)
    uses_again = bool(errors or problem.probe or problem.micro_batches > 1)
    return any(_IN_PLACE.search(error.text) for error in errors) or (writes and uses_again)


def shielded(scenario: Scenario) -> Scenario:
    return replace(scenario, run=functools.partial(_on_copies, scenario.run))


def _on_copies(run: Callable[[Caller], None], caller: Caller) -> None:
    function = caller.function

    def copy(value: Any) -> Any:
        return value.clone() if isinstance(value, Tensor) else value

    caller.function = lambda *given, **named: function(*map(copy, given), **{k: copy(v) for k, v in named.items()})
    run(caller)
