"""The main loop of a rank: join the process group, then run the tasks that the runner (the main process) sends."""

import contextlib
import datetime
import faulthandler
import os
import signal
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from conformance.core import torch_internals
from conformance.core.ids import Grouping
from conformance.ranks.instruments import frames, global_state, interpreter, self_test, tf32
from conformance.ranks.instruments.devices import DeviceWatch
from conformance.ranks.instruments.faults import Faults
from conformance.ranks.instruments.observation import Collective, Observation
from conformance.ranks.instruments.tracer import Tracer
from conformance.ranks.processes import wire

# The runner's own deadline comes first, and gives a better message than a back end's.
_BACKEND_TIMEOUT = datetime.timedelta(days=1)


def stack_file(directory: str, rank: int) -> str:
    """Return the path to which ``faulthandler`` writes this rank's stack, on a crash or on SIGUSR1."""
    return os.path.join(directory, f"stack-{rank}")


def main(channel: Connection, start: wire.Start) -> None:
    """Join the default process group, tell the runner whether that worked, and then serve its tasks."""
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
    # Trainers such as accelerate read these too. The group exists already, so nothing connects to that address.
    os.environ.update(LOCAL_WORLD_SIZE=str(start.world), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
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
    """A member of a default process group that already exists, with the instruments that watch a loss on it."""

    tracer: Tracer
    watch: DeviceWatch

    def __init__(self, channel: Connection, device: torch.device) -> None:
        self.device, self.faults = device, Faults()
        self.kept: dict[object, Any] = {}  # a cache that tasks share, until the teardown
        self.teardown = contextlib.ExitStack()
        # A task updates these as it runs, so that they are reported even if it raises. If `answer` is set, its result
        # is sent to the runner in place of the task's return value.
        self.phase = "start"
        self.answer: Callable[[], Any] | None = None
        self._channel = channel
        self._leak: str | None = None
        self._groups: dict[Grouping, dist.ProcessGroup] = {}
        self._meshes: dict[object, DeviceMesh] = {}

    def serve(self) -> None:
        """Run the runner's tasks, answering each with an ``Observation``, until the runner sends None."""
        broken = self._install_instruments()
        while (task := wire.receive(self._channel)) is not None:
            wire.send(self._channel, Observation(suite_fault=broken) if broken else self._run(task))

    def tear_down(self) -> None:
        """Clear the cache and undo the adapter's ``setup``."""
        self.phase = "teardown"
        self.kept.clear()
        self.teardown.close()

    def group(self, grouping: Grouping) -> dist.ProcessGroup:
        """Return this rank's process group in ``grouping``. Every rank must call this, since it may create groups."""
        if grouping not in self._groups:
            made: list[Any] = [
                dist.group.WORLD if grouping.whole else dist.new_group(ranks, _BACKEND_TIMEOUT)
                for ranks in grouping.members
            ]
            self._groups[grouping] = made[grouping.locate(dist.get_rank())[0]]
        return self._groups[grouping]

    def mesh(self, grouping: Grouping, shape: Mapping[str, int], column_major: bool) -> DeviceMesh:
        """Return a device mesh over this rank's group, with the dimension names and sizes in ``shape``.

        Every rank must call this. With ``column_major``, consecutive ranks lie along the first dimension, not the last.
        """
        key, names = (grouping, column_major, *shape.items()), tuple(shape)
        if key not in self._meshes:
            places = np.arange(grouping.size).reshape(*shape.values(), order="F" if column_major else "C")
            ranks = torch.tensor(grouping.members)[:, torch.from_numpy(places)].contiguous()
            if grouping.whole:
                self._meshes[key] = DeviceMesh(self.device.type, ranks[0], mesh_dim_names=names)
            else:
                self._meshes[key] = DeviceMesh(self.device.type, ranks, mesh_dim_names=("replica", *names))[names]
        return self._meshes[key]

    def patch_interpreter(self) -> None:
        """Patch Triton's interpreter, if it is on, to compute as a GPU does and to report its kernel launches."""
        with self.faults.blame_suite("mending Triton's interpreter"):
            interpreter.mend(self._launch)

    @contextlib.contextmanager
    def guarding_global_state(self, group: dist.ProcessGroup) -> Iterator[None]:
        """Record any global state that the block leaves changed, to be reported as the task's ``leak``.

        TF32 settings, which a trainer may change, are restored and not reported, so that later tests keep full fp32.
        """
        before = global_state.read(group, self.device)
        try:
            with tf32.restored():
                yield
        finally:
            self._leak = global_state.change(before, global_state.read(group, self.device))

    def _install_instruments(self) -> str | None:
        """Install and self-test the instruments. Return a description of the failure, or None."""
        with contextlib.suppress(Exception), self.faults.blame_suite("trying torch's private APIs"):
            tf32.turn_off()
            torch_internals.lift_recompile_limit()
            self.tracer = Tracer(self._ask, self.device, self.faults)
            self.watch = DeviceWatch(self.device, self.tracer.is_for_the_host)
            self_test.run(self.tracer, self.watch, self.device)
        return self.faults.take()

    def _run(self, task: wire.Task) -> Observation:
        self.phase, self.answer, self._leak, self.tracer.stranded = "start", None, None, None
        payload, raised, cuda_context_lost = None, None, False
        try:
            payload = task.function(self, *task.arguments)
        except BaseException as error:  # sys.exit() in a loss is its failure, not the rank's end
            raised = frames.raised(error, self.phase)
        if self.tracer.stranded:  # even if the loss caught the exception that stopped it
            raised = frames.raised(self.tracer.stranded, self.phase, stranded=True)
        elif self.device.type == "cuda":
            try:
                torch.cuda.synchronize(self.device)
            except RuntimeError as error:
                raised, cuda_context_lost = raised or frames.raised(error, self.phase), True
        payload, self.answer = self.answer() if self.answer else payload, None
        return Observation(payload, raised, self._leak, tuple(self.tracer.notes), cuda_context_lost, self.faults.take())

    def _ask(self, collective: Collective) -> bool:
        """Announce a collective to the runner, and wait for its answer: True to go on, False to stop."""
        wire.send(self._channel, collective)
        return wire.receive(self._channel)

    def _launch(self, kernel: str, arguments: list[Any]) -> contextlib.AbstractContextManager[None]:
        self.tracer.notes.add("bridge: its kernels ran in Triton's interpreter")
        return self.watch.launch(kernel, arguments)
