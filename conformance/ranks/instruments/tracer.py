"""Intercepting each collective of a rank, so that the runner (the suite's main process) approves it before it runs."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from conformance.core import torch_internals
from conformance.core.torch_internals import Arguments
from conformance.ranks.instruments import bridges, collectives, frames
from conformance.ranks.instruments.faults import Faults
from conformance.ranks.instruments.observation import Collective
from conformance.ranks.instruments.pending import Pending

_MOVING = [
    *(
        "allgather",
        "_allgather_base",
        "all_gather_single",
        "allgather_into_tensor_coalesced",
        "all_gather_single_coalesced",
    ),
    *("alltoall", "alltoall_base", "all_to_all_single", "broadcast", "gather", "scatter", "barrier"),
]
_SCATTERING = [
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
    *("reduce_scatter_single", "reduce_scatter_single_coalesced"),
]
# ProcessGroup's methods. Each one that reduces maps to the index of the argument that holds its inputs.
_METHODS = (
    dict.fromkeys(_MOVING)
    | dict.fromkeys(("allreduce", "allreduce_coalesced", "reduce"), 0)
    | dict.fromkeys(_SCATTERING, 1)
)
_FUNCTIONAL = [
    *("all_reduce", "all_reduce_", "all_reduce_coalesced", "all_reduce_coalesced_", "all_to_all_single", "broadcast"),
    *("reduce_scatter_tensor", "reduce_scatter_tensor_coalesced", "all_gather_into_tensor", "broadcast_"),
]


class Stranded(RuntimeError):
    """Raised in place of a collective that could never finish."""


class Tracer:
    """Hooks that announce each collective to the runner, emulate ("bridge") those that gloo lacks, and track the waits.

    ``ask(collective)`` blocks until the runner answers. If it returns False, ``Stranded`` is raised in the loss.
    """

    def __init__(self, ask: Callable[[Collective], bool], device: torch.device, faults: Faults) -> None:
        self.stranded: Stranded | None = None
        self.stranded_at = ""  # the implementation's line that issued the collective at which it was last stopped
        self.notes: set[str] = set()
        self.pending = Pending()
        self.slow_network = False  # whether an async collective's results appear only when it is waited for
        self._ask, self._device, self._faults = ask, device, faults
        self._gloo = dist.get_backend() == "gloo"
        self._phase: str | None = None
        self._reduction = "SUM"  # of the call in progress, as it was seen above the dispatcher
        self._named_backends: dict[str, str] = {}  # of the groups that the loss made, by their names
        self._from_python = False  # whether Python made the current call; waits in C++ cannot be seen
        # While NCCL coalesces calls, the tensors to hold back once it has launched them, each with its earlier values.
        self._coalesced: list[tuple[Tensor, Tensor]] | None = None
        self._lock = threading.RLock()
        self._hooks = self._install()

    @contextlib.contextmanager
    def phase(self, name: str | None) -> Iterator[None]:
        """Attribute the block's collectives to "forward", "backward" or "suite" (our own). None turns tracing off."""
        before, self._phase = self._phase, name
        try:
            yield
        finally:
            self._phase = before

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Collective]]:
        """Collect the block's collectives in the list that is yielded, without announcing them to the runner."""
        seen: list[Collective] = []
        ask, self._ask = self._ask, lambda collective: seen.append(collective) is None  # type: ignore[func-returns-value]
        try:
            with self.phase("suite"):
                yield seen
        finally:
            self._ask = ask
            self.notes.clear()

    @contextlib.contextmanager
    def removed(self) -> Iterator[None]:
        """Uninstall the hooks during the block, for timing: they slow a collective down even when tracing is off."""
        self._hooks.close()
        try:
            yield
        finally:
            self._hooks = self._install()

    def is_for_the_host(self, group: dist.ProcessGroup) -> bool:
        """Return whether the loss made this group with an explicit gloo back end, which it keeps in an NCCL run."""
        return "gloo" in self._named_backends.get(group.group_name, "")

    def _never_meets_nccl(self, group: dist.ProcessGroup) -> bool:
        """Return whether the group uses gloo even for CUDA tensors, so that NCCL's rules and bridges don't apply."""
        return self.is_for_the_host(group) and "nccl" not in self._named_backends[group.group_name]

    def _install(self) -> contextlib.ExitStack:
        hooks = [
            torch_internals.intercepted("c10d", list(collectives.FORMS), self._intercept),
            torch_internals.intercepted("_c10d_functional", _FUNCTIONAL, self._functional),
            torch_internals.on_new_group(self._new_group),
            *self.pending.hooks(),
            torch_internals.replaced(dist.Work, "get_future", self._get_future),
            torch_internals.replaced(dist.ProcessGroup, "_start_coalescing", self._start_coalescing),
            torch_internals.replaced(dist.ProcessGroup, "_end_coalescing", self._end_coalescing),
        ]
        # NCCL gives one work for a whole batch of sends and receives, so there theirs are never waited for.
        for name, terms in (_METHODS | dict.fromkeys(("send", "recv") if self._gloo else ())).items():
            if hasattr(dist.ProcessGroup, name):
                hooks.append(torch_internals.replaced(dist.ProcessGroup, name, functools.partial(self._method, terms)))
        with contextlib.ExitStack() as stack:
            for hook in hooks:
                stack.enter_context(hook)
            return stack.pop_all()

    def _bridged(self, form: str) -> None:
        self.notes.add(f"{form} was bridged: NCCL has it and gloo does not")

    def _new_group(self, group: Any, backend: str | None) -> None:
        if isinstance(group, dist.ProcessGroup):
            self._named_backends[group.group_name] = str(backend).lower()

    def _method(self, terms: int | None, method: Any) -> Any:
        """Wrap a ``ProcessGroup`` method to record its reduction and work. ``terms`` is its value in ``_METHODS``."""

        def call(group: Any, *values: Any, **keywords: Any) -> Any:
            if terms is not None:
                values = self._read_reduction(terms, values, [*values, *keywords.values()])
            self._from_python = True
            try:
                work = method(group, *values, **keywords)
            finally:
                self._from_python = False
            if work is not None and self._phase is not None and self._coalesced is None:
                self.pending.started(work)
            return work

        return call

    def _start_coalescing(self, method: Any) -> Any:
        def call(*values: Any, **keywords: Any) -> None:
            method(*values, **keywords)
            self._coalesced = []

        return call

    def _end_coalescing(self, method: Any) -> Any:
        """Wrap ``_end_coalescing``, to delay the results of all coalesced collectives until its ``Work`` is awaited."""

        def call(*values: Any, **keywords: Any) -> Any:
            held, self._coalesced = self._coalesced, None
            work = method(*values, **keywords)
            if held and work is not None:
                self._hold_back(work, held)
            return work

        return call

    def _get_future(self, method: Any) -> Any:
        """Wrap ``Work.get_future`` to finish copying delayed results, which its callbacks may read on other streams."""

        def call(work: dist.Work) -> Any:
            future = method(work)
            if self._phase is not None and self._delays():
                self._finish_copies()
            return future

        return call

    def _delays(self) -> bool:
        """Return whether async results appear only at their wait. Never in CUDA graph capture, which forbids syncs."""
        return self.slow_network and not (self._device.type == "cuda" and torch.cuda.is_current_stream_capturing())

    def _hold_back(self, work: dist.Work, held: list[tuple[Tensor, Tensor]]) -> None:
        """Give each tensor in ``held`` its earlier values until ``work`` is waited for, on whichever stream."""
        with torch_internals.unobserved():
            self.pending.hold_back(work, [tensor for tensor, _ in held], [before for _, before in held])
        self._finish_copies()

    def _finish_copies(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()

    def _read_reduction(self, terms: int, values: tuple[Any, ...], given: list[Any]) -> tuple[Any, ...]:
        """Record a call's reduction and return its positional arguments, with PREMUL_SUM turned into SUM on gloo.

        This is done above the dispatcher, since below it PREMUL_SUM's factor cannot be read, nor any reduction in torch
        2.8.
        """
        options = next((value for value in given if hasattr(value, "reduceOp")), None)
        plain = (value for value in given if isinstance(value, dist.ReduceOp))
        reduction: Any = options.reduceOp if options else next(plain, dist.ReduceOp.SUM)
        self._reduction = getattr(reduction, "op", reduction).name
        if not (self._gloo and options and self._reduction == "PREMUL_SUM"):
            return values
        self._bridged("PREMUL_SUM")
        scaled = bridges.premultiplied(values[terms], torch_internals.premul_factor(reduction), in_place=terms == 0)
        options.reduceOp = dist.ReduceOp.SUM
        return (*values[:terms], scaled, *values[terms + 1 :])

    def _functional(self, op: Any, arguments: Arguments, proceed: Any) -> Any:
        self._reduction = str(arguments.get("reduce_op")).upper()
        results = proceed()
        if self._phase is not None:
            self.pending.started_functional(results)
        return results

    def _intercept(self, op: Any, arguments: Arguments, proceed: Any) -> Any:
        """Handle a c10d op: announce it, run it or its bridge, and delay its results if ``slow_network`` is set."""
        name = torch_internals.op_name(op)
        with self._lock, torch_internals.unobserved():
            if any(tensor.is_meta for tensor in collectives.tensors_in(list(arguments.values()))):
                return proceed()
            traced = self._phase is not None
            if self._phase is not None:
                self._announce(name, arguments, self._phase)
            # The dispatcher leaves out an argument that has its default. A receive must not block: its send may follow.
            is_async = arguments.get("async_op", True) and name not in collectives.POINT_TO_POINT
            late = traced and self._from_python and is_async and self._delays()
            written = collectives.tensors_in(arguments.get(collectives.FORMS[name].written or "")) if late else []
            held = [(tensor, tensor.data.clone()) for tensor in written]
            stands_for_nccl = not self._never_meets_nccl(torch_internals.group_of(arguments["process_group"]))
            if self._gloo and stands_for_nccl and (bridge := bridges.find(name, arguments)):
                self._bridged(bridge.label)
                with self.phase(None):
                    result, deliver = bridge.run(op, arguments)
                if deliver:
                    self.pending.deliver_on_wait(torch_internals.work_of(result), deliver)
            else:
                result = proceed()
            if self._coalesced is not None:
                self._coalesced += held
            elif held:
                self._hold_back(torch_internals.work_of(result), held)
            return result

    def _announce(self, op: str, arguments: Arguments, phase: str) -> None:
        """Tell the runner of a collective and wait. Raises ``Stranded`` if the collective could never finish."""
        with self._faults.blame_suite("reading a collective"):
            group = torch_internals.group_of(arguments["process_group"])
        dist.get_process_group_ranks(group)  # raises if the loss has destroyed it, which is no fault of ours
        with self._faults.blame_suite("reading a collective"):
            reduction = None
            if "reduce_op" in arguments:
                reduction = torch_internals.reduction_of(arguments["reduce_op"]) or self._reduction
            collective = collectives.describe(op, arguments, reduction, phase, self._objection(op, arguments))
            if self._never_meets_nccl(group):
                collective = dataclasses.replace(collective, violation=None)
        if self.stranded or not self._ask(collective):
            self.stranded_at = next(map(frames.quoted, frames.own_frames()), "")
            self.stranded = Stranded("stopped by the suite: this collective could never finish")
            raise self.stranded

    def _objection(self, op: str, arguments: Arguments) -> str | None:
        """Return why NCCL would refuse a call that gloo accepts, or None. Explicit gloo groups are exempt."""
        if self.is_for_the_host(torch_internals.group_of(arguments["process_group"])):
            return None
        if collectives.FORMS[op].lacking:
            return "only gloo has it"
        if any(tensor.device.type != self._device.type for tensor in collectives.payload(op, arguments)):
            return "a tensor is on the host"
        return None
