"""Calling a loss on one rank. A check scripts such calls as a ``Scenario``; an ``Invocation`` is a single call."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from conformance.engine.loading.references import Reference
from conformance.engine.scenarios import BaseScenario, RankContext, RankLog
from conformance.losses import layouts, operations
from conformance.losses.calls.invocation import Call, Invocation
from conformance.losses.cases import non_finite
from conformance.losses.cases.case import Case
from conformance.losses.cases.tensors import Inputs
from conformance.losses.declaration import Adapter
from conformance.ranks.instruments.observation import Outcome
from conformance.ranks.processes.rank import Rank


class Caller(RankContext[Adapter, Case]):
    """The object through which a scenario makes inputs, and runs the loss's forward and backward, on one rank."""

    def __init__(self, rank: Rank, reference: Reference, case: Case, seed: int = 0) -> None:
        super().__init__(rank, reference, case, seed)
        self.function: Callable[..., Any] = self.declaration.function
        # A scenario may set this to a context that is entered around each forward and backward of the loss.
        self.around: Callable[[str, tuple[Invocation, ...]], Any] = lambda phase, calls: contextlib.nullcontext()
        self._calls: list[Invocation | Call] = []

    def held_part(self, rank_in_group: int) -> tuple[tuple[int, int, int], torch.Tensor | None]:
        holding = layouts.of(self.case).holding(self.case, rank_in_group)
        return holding.span, holding.steps

    def log(self) -> RankLog:
        calls = [call.seen() if isinstance(call, Invocation) else call for call in self._calls]
        return replace(super().log(), calls=calls)

    def inputs(self, variant: int = 0, bad_id: int | None = None) -> Inputs:
        """Make the unsharded inputs of this rank's group, with any NaNs and infinities that the problem asks for.

        ``variant`` selects one of the case's random sets of inputs. ``bad_id`` replaces one target with that class id.
        """
        group = self.case.grouping.locate(dist.get_rank())[0]
        operation = operations.of(self.case)
        made = operation.make(self.case, self.seed, group, variant, bad_id)
        if self.case.problem.non_finite:
            return non_finite.plant(self.case, operation.specs(self.case), made).given
        return made

    def invocation(self, variant: int = 0, bad_id: int | None = None, guarded: bool = True) -> Invocation:
        """Prepare a call with its own copy of the inputs. Calls appear in the log in the order they were prepared."""
        # After a first call, a failure here may be the loss's doing.
        with contextlib.nullcontext() if self._calls else self.rank.faults.blame_suite("making a case's inputs"):
            made = Invocation(self.case, self.inputs(variant, bad_id), self.shard, guarded)
        self._calls.append(made)
        return made

    def record(self, invocation: Invocation) -> None:
        """Log what the invocation has given so far as an earlier call, so that running it again adds a second entry."""
        self._calls.insert(self._calls.index(invocation), invocation.seen())

    def forward(self, *invocations: Invocation) -> None:
        """Run the forward of each invocation in turn, and record its results and any change to its inputs."""
        self.rank.phase = "forward"
        for invocation in invocations:
            try:
                with self.rank.tracer.phase("forward"), self.around("forward", (invocation,)):
                    returned = invocation.call(self.function)
            finally:
                invocation.look_for_changes("forward")
            with self.rank.tracer.phase("suite"):
                invocation.receive(returned)
                invocation.read_results()
        for invocation in invocations[:-1]:  # read again: a later call may have overwritten an earlier result
            invocation.read_results()

    def backward(self, *invocations: Invocation, retain: bool = False, clear: bool = True) -> None:
        """Run one backward through all the invocations, if the problem has gradients, and record the gradients.

        ``retain`` keeps the graph. With ``clear=False``, ``.grad`` is kept, so that the next backward adds to it.
        """
        if not self.case.problem.differentiates:
            return
        self.rank.phase = "backward"
        roots = [root for invocation in invocations for root in invocation.roots()]
        if roots:
            values, upstream = zip(*roots, strict=True)
            with self.rank.tracer.phase("backward"), self.around("backward", invocations):
                torch.autograd.backward(values, upstream, retain_graph=retain)
        for invocation in invocations:
            invocation.look_for_changes("backward")
            invocation.read_gradients(clear)

    def call(self, variant: int = 0, guarded: bool = True) -> None:
        """Run one forward and one backward on new tensors."""
        invocation = self.invocation(variant, guarded=guarded)
        self.forward(invocation)
        self.backward(invocation)


@dataclass(frozen=True)
class Scenario(BaseScenario):
    """A script of calls to a loss, which every rank runs as ``run(caller)``. Its flags say which checks judge it."""

    context_type = Caller

    variant: int | None = None  # if the scenario is one plain call: which of the case's sets of inputs it uses
    may_raise: bool = False  # whether its own check judges an exception, and `completes` does not
    isolated: bool = False  # whether all checks but its own ignore the outcome


Outcomes = dict[Scenario, Outcome]
ONCE = Scenario("once", Caller.call, variant=0)  # the plain call that every case runs
OTHER = Scenario("other", functools.partial(Caller.call, variant=1), variant=1)
