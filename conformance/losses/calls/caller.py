"""Running a scenario on one rank. A scenario is a short script of forward and backward calls that a check supplies."""

import contextlib
import importlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from conformance.core.declaration import Adapter, Shard
from conformance.engine.loading.references import Reference
from conformance.losses import layouts, operations
from conformance.losses.calls.invocation import Call, Invocation
from conformance.losses.cases import non_finite
from conformance.losses.cases.case import Case
from conformance.losses.cases.tensors import Inputs
from conformance.ranks.instruments import cuda_only
from conformance.ranks.processes.rank import Rank


@dataclass(frozen=True)
class Scenario:
    """A script of calls that every rank runs, as ``run(caller)``, and how its outcome is to be treated."""

    name: str
    run: Callable[["Caller"], None]  # defined at module level, since the ranks import it
    variant: int | None = None  # if the scenario is one plain call: which of the case's sets of inputs it uses
    may_raise: bool = False  # whether its own check judges an exception, and `completes` does not
    isolated: bool = False  # whether all checks but its own ignore the outcome
    dry_run: bool = False  # whether it runs before the other scenarios, with torch.compile off
    asserts: bool = False  # whether a device assert in it counts as raising
    needs_the_same_ranks: bool = False  # whether it uses what the scenario before it left on the ranks


@dataclass
class CallLog:
    """What one rank sends back from a scenario."""

    calls: list[Call] = field(default_factory=list)
    never_waited: list[str] = field(default_factory=list)  # "file:line" of each collective never waited for
    extra: Any = None  # any other data that the scenario passes to its check


def prepare(rank: Rank, reference: Reference, case: Case) -> None:
    """Import the adapter, make the case's groups, and run the adapter's ``setup``, each unless that was done."""
    if (reference, case.grouping) not in rank.kept:
        rank.tear_down()  # a launcher's ranks serve one implementation and group after another
    load(rank, reference, case)
    shard_of(rank, case)


def load(rank: Rank, reference: Reference, case: Case) -> Adapter:
    """Return the adapter, importing it and running its ``setup`` the first time that it is used with this grouping."""
    if (reference, case.grouping) not in rank.kept:
        with _preparing(rank, "import"):
            adapter = reference.load()
            for module in adapter.imports:
                importlib.import_module(module)
        shard = shard_of(rank, case)
        # Once for each rank, since a benchmark loads several adapters side by side.
        if rank.device.type == "cpu" and "cuda" in adapter.devices and "wide products" not in rank.kept:
            rank.teardown.enter_context(cuda_only.wide_products(rank.tracer.notes.add))
            rank.kept["wide products"] = True
        with _preparing(rank, "setup"):
            made = adapter.setup(shard) if adapter.setup else None
            if inspect.isgenerator(made):
                next(made, None)
                rank.teardown.callback(next, made, None)
            elif isinstance(made, contextlib._GeneratorContextManager):
                rank.teardown.enter_context(made)
        rank.kept[reference, case.grouping] = adapter
    return rank.kept[reference, case.grouping]


@contextlib.contextmanager
def _preparing(rank: Rank, phase: str) -> Iterator[None]:
    """Run an import or a ``setup`` under the device watch, to learn the place of tensors that it makes."""
    rank.phase = phase
    rank.patch_interpreter()
    with _pinning(rank.device.type == "cpu"), rank.watch.watching(phase):
        yield
    rank.watch.take()
    rank.patch_interpreter()  # the import or setup may have just turned the interpreter on


def _pinning(is_bridged: bool) -> contextlib.AbstractContextManager[None]:
    return cuda_only.ordinary_memory_as_pinned() if is_bridged else contextlib.nullcontext()


def shard_of(rank: Rank, case: Case) -> Shard:
    """Build the ``Shard`` that this rank passes to the adapter. Every rank must call this: it may create groups."""
    grouping, shape = case.grouping, case.partition.mesh
    position = grouping.locate(dist.get_rank())[1]
    holding = layouts.of(case).holding(case, position)
    group, mesh = rank.group(grouping), rank.mesh(grouping, shape, case.partition.column_major) if shape else None
    steps = None if holding.steps is None else holding.steps.to(rank.device)
    return Shard(group, position, grouping.size, rank.device, *holding.span, mesh, steps)


def perform(
    rank: Rank, reference: Reference, case: Case, seed: int, scenario: Scenario, has_dry_run: bool, pins: bool = False
) -> None:
    """Run one scenario on this rank, and leave its ``CallLog`` to be sent to the runner even if it raises.

    ``has_dry_run`` says whether any scenario of this case is a dry run. With ``pins``, requests for pinned memory get
    ordinary memory.
    """
    if pins:
        rank.tracer.notes.add("bridge: ordinary memory stood in for pinned memory")
    caller = Caller(rank, load(rank, reference, case), case, seed)
    if not has_dry_run:
        rank.watch.forget()
    rank.phase, rank.answer = "setup", caller.log
    rank.tracer.slow_network = case.problem.edition > 1
    try:
        with rank.guarding_global_state(caller.shard.group), _pinning(pins), caller.context():
            scenario.run(caller)
    finally:
        abandoned = rank.tracer.pending.abandoned()
    # A forward may start a collective that only backward waits for, so report these only after a backward.
    caller.never_waited = abandoned if rank.phase == "backward" else []


class Caller:
    """The object through which a scenario makes inputs, and runs forward and backward, on one rank."""

    def __init__(self, rank: Rank, adapter: Adapter, case: Case, seed: int) -> None:
        self.rank, self.adapter, self.case, self.shard = rank, adapter, case, shard_of(rank, case)
        self.function: Callable[..., Any] = adapter.function
        # A scenario may set this to a context that is entered around each forward and backward of the loss.
        self.around: Callable[[str, tuple[Invocation, ...]], Any] = lambda phase, calls: contextlib.nullcontext()
        self.never_waited: list[str] = []
        self.extra: Any = None
        self._seed = seed
        self._calls: list[Invocation | Call] = []

    def context(self) -> contextlib.AbstractContextManager[Any]:
        return self.adapter.context(self.shard) if self.adapter.context else contextlib.nullcontext()

    def log(self) -> CallLog:
        calls = [call.seen() if isinstance(call, Invocation) else call for call in self._calls]
        return CallLog(calls, self.never_waited, self.extra)

    def inputs(self, variant: int = 0, bad_id: int | None = None) -> Inputs:
        """Make the unsharded inputs of this rank's group, with any NaNs and infinities that the problem asks for.

        ``variant`` selects one of the case's random sets of inputs. ``bad_id`` replaces one target with that class id.
        """
        group = self.case.grouping.locate(dist.get_rank())[0]
        operation = operations.of(self.case)
        made = operation.make(self.case, self._seed, group, variant, bad_id)
        return (
            non_finite.plant(self.case, operation.specs(self.case), made).given
            if self.case.problem.non_finite
            else made
        )

    def invocation(self, variant: int = 0, bad_id: int | None = None, guarded: bool = True) -> Invocation:
        """Prepare a call with its own copy of the inputs. Calls appear in the log in the order they were prepared."""
        # After a first call, a failure here may be the loss's doing.
        with contextlib.nullcontext() if self._calls else self.rank.faults.blame_suite("making a case's inputs"):
            made = Invocation(self.case, self.inputs(variant, bad_id), self.shard, guarded)
        self._calls.append(made)
        return made

    def record(self, invocation: Invocation) -> None:
        """Log a snapshot of the invocation's results so far, just before its own entry, so that it can be run again."""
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
        if roots := [root for invocation in invocations for root in invocation.roots()]:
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


def _once(caller: Caller) -> None:
    caller.call()


def _other(caller: Caller) -> None:
    caller.call(variant=1)


ONCE = Scenario("once", _once, variant=0)  # the plain call that every case runs
OTHER = Scenario("other", _other, variant=1)
