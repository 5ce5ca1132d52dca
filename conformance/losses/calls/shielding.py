"""Running a test case again on copies of the inputs that the loss overwrites, to see if that is why it fails.

Nothing else may differ from the first run, or another fault could vanish too. So the other inputs are passed as they
are, and a copy keeps its address from call to call, as its input does.
"""

import contextlib
import functools
import re
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from conformance.core import torch_internals
from conformance.losses import operations
from conformance.losses.calls.caller import Caller, Outcomes, Scenario
from conformance.losses.calls.invocation import Invocation
from conformance.losses.calls.memory import InputBuffer
from conformance.losses.cases.case import Case
from conformance.ranks.instruments.observation import Outcome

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
    uses_again = any(outcome.errors for outcome in seen) or problem.probe or problem.micro_batches > 1
    return _autograd_refused(seen) or bool(_changed(seen) and uses_again)


def rerun(
    case: Case, scenarios: list[Scenario], outcomes: Outcomes, run: Callable[[list[Scenario]], Outcomes]
) -> Outcomes:
    """Have ``run`` repeat the ``scenarios`` (scripts of calls) on copies of the inputs that ``outcomes`` saw changed.

    Returns the new outcomes, or {} if there is no input to copy. A run on copies may get further, and overwrite another
    input. It is then repeated with that one copied too.
    """
    copied, on_copies = frozenset[str](), Outcomes()
    while more := _overwritten(case, list(outcomes.values()), copied):
        copied |= more
        originals = {
            replace(s, run=functools.partial(_on_copies, s.run, copied)): s for s in scenarios if not s.dry_run
        }
        outcomes = on_copies = {originals[scenario]: outcome for scenario, outcome in run(list(originals)).items()}
    return on_copies


def _overwritten(case: Case, outcomes: list[Outcome], copied: frozenset[str]) -> set[str]:
    """Return the names of the inputs, besides those ``copied``, that the loss wrote to or may have tried to."""
    inputs = [
        spec for spec in operations.of(case).specs(case).values() if not spec.returned and spec.name not in copied
    ]
    changed = _changed(outcomes).intersection(spec.name for spec in inputs)
    if changed or not _autograd_refused(outcomes):
        return changed
    # Autograd does not say which input it protected. Activations are likelier than parameters, so they go first.
    suspects = [spec for spec in inputs if spec.differentiable]
    return {spec.name for spec in suspects if spec.has_tokens} or {spec.name for spec in suspects}


def _changed(outcomes: list[Outcome]) -> set[str]:
    calls = [call for outcome in outcomes for log in outcome.payloads.values() for call in log.calls]
    return {mutation.name for call in calls for mutation in call.mutations}


def _autograd_refused(outcomes: list[Outcome]) -> bool:
    return any(_IN_PLACE.search(error.text) for outcome in outcomes for error in outcome.errors.values())


def _on_copies(run: Callable[[Caller], None], names: frozenset[str], caller: Caller) -> None:
    copier, function = _Copier(names), caller.function
    caller.around = copier.around
    caller.function = lambda *given, **named: function(
        *map(copier.copy, given), **{name: copier.copy(value) for name, value in named.items()}
    )
    run(caller)


class _Copier:
    """The copies of the inputs with these ``names``, on one rank."""

    def __init__(self, names: frozenset[str]) -> None:
        self._names = names
        self._inputs = weakref.WeakSet[InputBuffer]()
        self._memory = weakref.WeakKeyDictionary[InputBuffer, Tensor]()  # where each input's copy goes
        self._in_use = weakref.WeakSet[InputBuffer]()

    def around(self, phase: str, invocations: tuple[Invocation, ...]) -> contextlib.AbstractContextManager[None]:
        if phase == "forward":
            self._inputs.update(invocation.placed[name] for invocation in invocations for name in self._names)
            self._in_use.clear()
        return contextlib.nullcontext()

    def copy(self, value: Any) -> Any:
        """Return a copy of ``value`` if it is one of the inputs, and otherwise ``value`` itself."""
        storage = torch_internals.storage_of(value) if isinstance(value, Tensor) else None
        placed = next((each for each in self._inputs if torch_internals.storage_of(each.tensor) is storage), None)
        if storage is None or placed is None:
            return value
        if placed in self._in_use or isinstance(value, DTensor):  # an earlier call's graph may still need that memory
            return value.clone()
        self._in_use.add(placed)
        return self._memory.setdefault(placed, value.detach().clone()).detach().copy_(value)
