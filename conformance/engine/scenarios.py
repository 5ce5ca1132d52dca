"""On a rank: loading the implementation, and running a scenario, which is a short script of calls to it."""

import contextlib
import importlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic

import torch.distributed as dist
from torch import Tensor

from conformance.core.declaration import D, Declaration, Shard
from conformance.engine.loading.references import Reference
from conformance.engine.problems import BaseCase, C
from conformance.ranks.instruments import cuda_only
from conformance.ranks.processes.rank import Rank


@dataclass
class RankLog:
    """What one rank sends back to the runner from a scenario, even if the scenario raised."""

    calls: list[Any] = field(default_factory=list)  # the wing's record of each call
    never_waited: list[str] = field(default_factory=list)  # "file:line" of each collective never waited for
    extra: Any = None  # any other data that the scenario passes to its check


class RankContext(ABC, Generic[D, C]):
    """What a scenario works with on one rank: the loaded implementation, the case, and this rank's ``Shard``.

    Every rank must create one at the same time, since that may create process groups. The first one for a grouping of
    the ranks imports the implementation, and runs its ``setup``.
    """

    def __init__(self, rank: Rank, reference: Reference, case: C, seed: int = 0) -> None:
        self.rank, self.case, self.seed = rank, case, seed
        self.never_waited: list[str] = []
        self.extra: Any = None  # a scenario leaves here what it wants to pass to its check
        key = reference, case.grouping
        self.declaration: D = rank.kept.get(key) or _imported(rank, reference)
        self.shard = self._make_shard()
        if key not in rank.kept:
            _set_up(rank, self.declaration, self.shard)
            rank.kept[key] = self.declaration

    @abstractmethod
    def held_part(self, rank_in_group: int) -> tuple[tuple[int, int, int], Tensor | None]:
        """Return ``(start, stop, total)`` of a rank's classes or positions, and any global index of its positions."""

    def declared_context(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context manager that the user declared with ``context=``, or one that does nothing."""
        return self.declaration.context(self.shard) if self.declaration.context else contextlib.nullcontext()

    def log(self) -> RankLog:
        return RankLog(never_waited=self.never_waited, extra=self.extra)

    def _make_shard(self) -> Shard:
        rank, grouping = self.rank, self.case.grouping
        _, rank_in_group = grouping.locate(dist.get_rank())
        span, steps = self.held_part(rank_in_group)
        group = rank.group(grouping)
        mesh = rank.mesh(grouping, self.case.mesh, self.case.column_major) if self.case.mesh else None
        steps = None if steps is None else steps.to(rank.device)
        return Shard(group, rank_in_group, grouping.size, rank.device, *span, mesh=mesh, steps=steps)


@dataclass(frozen=True)
class BaseScenario:
    """A script of calls that every rank runs. A wing's subclass names the ``RankContext`` that ``run`` is given."""

    context_type: ClassVar[type[RankContext[Any, Any]]]

    name: str
    run: Callable[[Any], None]  # defined at module level, since the ranks import it
    dry_run: bool = False  # whether it runs before the other scenarios, with torch.compile off
    asserts: bool = False  # whether a device assert in it counts as raising
    needs_the_same_ranks: bool = False  # whether it uses what the scenario before it left on the ranks


def prepare(rank: Rank, reference: Reference, case: BaseCase[Any], scenario: BaseScenario) -> None:
    """Import the implementation, make the case's process groups, and run its ``setup``, each unless that was done."""
    if (reference, case.grouping) not in rank.kept:
        rank.tear_down()  # a launcher's ranks serve one implementation and group after another
    scenario.context_type(rank, reference, case)


def perform(
    rank: Rank,
    reference: Reference,
    case: BaseCase[Any],
    scenario: BaseScenario,
    *,
    seed: int = 0,
    has_dry_run: bool = False,
    bridges_pinning: bool = False,
) -> None:
    """Run one scenario on this rank, and leave its ``RankLog`` to be sent to the runner even if it raises.

    ``has_dry_run`` says whether any scenario of this case is a dry run. With ``bridges_pinning``, a request for pinned
    memory, which a machine with no GPU would refuse, gets ordinary memory.
    """
    if bridges_pinning:
        rank.tracer.notes.add("bridge: ordinary memory stood in for pinned memory")
    context = scenario.context_type(rank, reference, case, seed)
    if not has_dry_run:
        rank.watch.forget()
    rank.phase, rank.answer = "setup", context.log
    rank.tracer.slow_network = case.problem.slow_network
    try:
        with rank.guarding_global_state(context.shard.group), _pinning(bridges_pinning), context.declared_context():
            scenario.run(context)
    finally:
        abandoned = rank.tracer.pending.abandoned()
    # A forward may start a collective that only backward waits for, so report these only after a backward.
    context.never_waited = abandoned if rank.phase == "backward" else []


def _imported(rank: Rank, reference: Reference) -> Any:
    with _preparing(rank, "import"):
        declaration = reference.load()
        for module in declaration.imports:
            importlib.import_module(module)
    return declaration


def _set_up(rank: Rank, declaration: Declaration, shard: Shard) -> None:
    """Run the user's ``setup``. If it is a generator or a context manager, its second half runs at the teardown."""
    # Once for each rank, since a benchmark loads several implementations side by side.
    if rank.device.type == "cpu" and "cuda" in declaration.devices and "wide products" not in rank.kept:
        rank.teardown.enter_context(cuda_only.wide_products(rank.tracer.notes.add))
        rank.kept["wide products"] = True
    with _preparing(rank, "setup"):
        made = declaration.setup(shard) if declaration.setup else None
        if inspect.isgenerator(made):
            next(made, None)
            rank.teardown.callback(next, made, None)
        elif isinstance(made, contextlib._GeneratorContextManager):
            rank.teardown.enter_context(made)


@contextlib.contextmanager
def _preparing(rank: Rank, phase: str) -> Iterator[None]:
    """Run an import or a ``setup``, and note for each tensor that it makes whether it would be on a GPU or the host."""
    rank.phase = phase
    rank.patch_interpreter()
    with _pinning(rank.device.type == "cpu"), rank.watch.watching(phase):
        yield
    rank.watch.take()
    rank.patch_interpreter()  # the import or setup may have just turned the interpreter on


def _pinning(is_bridged: bool) -> contextlib.AbstractContextManager[None]:
    return cuda_only.ordinary_memory_as_pinned() if is_bridged else contextlib.nullcontext()
