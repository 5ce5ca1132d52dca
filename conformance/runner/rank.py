"""A rank's life: join the group, then answer the runner's requests until it says to leave."""

import contextlib
import datetime
import faulthandler
import importlib
import inspect
import os
import signal
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from conformance import torch_internals
from conformance.cases import layouts
from conformance.cases.case import Case, Grouping
from conformance.declaration import Adapter, Shard
from conformance.loading import Reference
from conformance.observation import INTERPRETER, Observation
from conformance.runner import dtensors, frames, interpreter, self_test, steps, wire
from conformance.runner.devices import DeviceWatch
from conformance.runner.faults import Faults
from conformance.runner.tracer import Tracer

# The runner's own deadline comes first, and gives a better message than a back end's.
_BACKEND_TIMEOUT = datetime.timedelta(days=1)


def stack_file(directory: str, rank: int) -> str:
    return os.path.join(directory, f"stack-{rank}")


def main(channel: wire.Channel) -> None:
    start: wire.Start = wire.receive(channel)
    with open(stack_file(start.directory, start.rank), "w") as stacks:
        faulthandler.enable(stacks)
        faulthandler.register(signal.SIGUSR1, stacks)
        try:
            device = _join(start)
        except Exception as error:
            wire.send(channel, Observation(raised=frames.raised(error, "start")))
            channel.recv_bytes()
            return
        wire.send(channel, Observation())
        Rank(channel, device).serve()
    os._exit(0)


def _join(start: wire.Start) -> torch.device:
    device = torch.device(start.device)
    local = start.rank if device.index is None else device.index  # libraries take LOCAL_RANK for their GPU
    os.environ.update(RANK=str(start.rank), LOCAL_RANK=str(local), WORLD_SIZE=str(start.world))
    torch.set_num_threads(1)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    elif hasattr(os, "SCHED_BATCH"):
        # With more ranks than cores, waking ranks otherwise preempt each other at every message.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    dist.init_process_group(
        start.backend,
        store=dist.FileStore(os.path.join(start.directory, "store"), start.world),
        rank=start.rank,
        world_size=start.world,
        timeout=_BACKEND_TIMEOUT,
    )
    # NCCL connects on first use. A back end that cannot must not be mistaken for a faulty loss.
    probe = torch.ones(1, device=device)
    dist.all_reduce(probe)
    probe.item()
    return device


class Rank:
    """A member of a default process group that already exists."""

    def __init__(self, channel: wire.Channel, device: torch.device) -> None:
        self.device = device
        self.faults = Faults()
        self._channel = channel
        self._groups: dict[Grouping, dist.ProcessGroup] = {}
        self._meshes: dict[object, Any] = {}
        self._ready: dict[tuple[Reference, Grouping], Adapter] = {}
        self._current: Adapter | None = None
        self._teardown = contextlib.ExitStack()
        self._phase = "start"

    def serve(self) -> None:
        broken = self._equip()
        while (request := wire.receive(self._channel)) is not None:
            answer = Observation(suite_fault=broken) if broken else self._answer(request)
            wire.send(self._channel, answer if broken else self._with_own_state(answer))
        self._teardown.close()

    def _equip(self) -> str | None:
        """Set the instruments up and try them; return what is wrong with them, if anything."""
        with contextlib.suppress(Exception), self.faults.ours("trying torch's private APIs"):
            torch.set_float32_matmul_precision("highest")
            torch_internals.lift_recompile_limit()
            self.tracer = Tracer(self._ask, self.device, self.faults)
            self.watch = DeviceWatch(self.device, self.tracer.is_for_the_host)
            self_test.run(self.tracer, self.watch, self.device)
        return self.faults.take()

    def _with_own_state(self, answer: Observation) -> Observation:
        answer = replace(answer, suite_fault=self.faults.take())
        try:
            if self.device.type == "cuda" and not (answer.raised and answer.raised.stranded):
                torch.cuda.synchronize(self.device)
        except RuntimeError as error:
            return replace(answer, raised=answer.raised or frames.raised(error, "forward"), ruined=True)
        return answer

    def mend_interpreter(self) -> None:
        with self.faults.ours("mending Triton's interpreter"):
            interpreter.mend(self._launch)

    def _launch(self, kernel: str, arguments: list[Any]) -> contextlib.AbstractContextManager[None]:
        self.tracer.bridges.add(INTERPRETER)
        return self.watch.launch(kernel, arguments)

    def adapter(self, reference: Reference, case: Case) -> Adapter:
        """Imported and set up for the case's group, once."""
        if (reference, case.grouping) not in self._ready:
            phase, shard, self._phase = self._phase, self.shard(case), "import"
            self.mend_interpreter()
            with self.watch.watching("setup"):  # for the tensors that it makes now and uses later
                adapter = reference.load()
                for module in adapter.imports:
                    importlib.import_module(module)
                self._phase = "setup"
                made = adapter.setup(shard) if adapter.setup else None
                if inspect.isgenerator(made):
                    next(made, None)
                    self._teardown.callback(next, made, None)
                elif isinstance(made, contextlib._GeneratorContextManager):
                    self._teardown.enter_context(made)
            self.watch.take()
            self.mend_interpreter()  # which the import may have turned on
            self._ready[reference, case.grouping], self._phase = adapter, phase
        return self._ready[reference, case.grouping]

    def _answer(self, request: wire.Prepare | wire.Step | wire.Errand) -> Observation:
        self.tracer.stranded = None
        if isinstance(request, wire.Step):
            assert self._current is not None
            return steps.perform(request, self._current, self.shard(request.case), self.tracer, self.watch)
        try:
            if isinstance(request, wire.Errand):
                self._phase = "a call"
                return Observation(payload=request.function(self, *request.arguments))
            self._phase = "start"
            self.shard(request.case)
            if (request.reference, request.case.grouping) not in self._ready:
                # A launcher's ranks serve one implementation and group after another.
                self._teardown.close()
                self._ready.clear()
            self._current = self.adapter(request.reference, request.case)
        except BaseException as error:
            return Observation(raised=frames.raised(error, self._phase, self.tracer.stranded is not None))
        return Observation()

    def _ask(self, collective: wire.Collective) -> bool:
        wire.send(self._channel, collective)
        return wire.receive(self._channel)

    def shard(self, case: Case) -> Shard:
        grouping = case.grouping
        index, position = grouping.locate(dist.get_rank())
        if grouping not in self._groups:
            whole = grouping.size == grouping.world
            made: list[Any] = [
                dist.group.WORLD if whole else dist.new_group(ranks, _BACKEND_TIMEOUT) for ranks in grouping.members
            ]
            self._groups[grouping] = made[index]
        key = (grouping, *case.mesh.items())
        if case.mesh and key not in self._meshes:
            self._meshes[key] = dtensors.make_mesh(case, self.device)
        span = layouts.holding(case, position).span
        return Shard(self._groups[grouping], position, grouping.size, self.device, *span, self._meshes.get(key))
