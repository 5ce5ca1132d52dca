"""Ranks that ``torchrun`` started, on any number of machines. The suite can neither start nor restart them.

Every process serves as a rank in its main thread. Another thread of rank 0 is the runner, which hands out the tests.
It has two connections to each rank: one for tasks, and one to a watcher thread that answers even while the rank hangs.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Mapping
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge, wait
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from conformance.core.errors import UsageError
from conformance.core.ids import Grouping
from conformance.core.settings import Settings
from conformance.ranks.instruments import frames
from conformance.ranks.instruments.observation import Lost, Outcome
from conformance.ranks.processes import placement, wire
from conformance.ranks.processes.placement import HardwareMissing, Placement
from conformance.ranks.processes.pool import Host, Pool
from conformance.ranks.processes.rank import Rank

CONNECT_TIMEOUT = 120.0


def take_part(settings: Settings, lead: Callable[[Host], int]) -> NoReturn:
    """Serve as a rank, and on rank 0 also call ``lead(host)``. Every process exits with ``lead``'s return value."""
    placement.check_available(settings, local_ranks=int(os.environ["LOCAL_WORLD_SIZE"]))
    backend, gpus = placement.choose(int(os.environ["LOCAL_WORLD_SIZE"]), settings, {"cpu", "cuda"})
    device = torch.device(f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}" if gpus else "cpu")
    if gpus:
        torch.cuda.set_device(device)
    dist.init_process_group(backend)
    first, world = dist.get_rank() == 0, dist.get_world_size()
    one_machine = int(os.environ["LOCAL_WORLD_SIZE"]) == world

    server = _listen(one_machine) if first else None
    invitation: list[Any] = [server and server.getsockname()[1], os.urandom(32)]
    dist.broadcast_object_list(invitation)
    port, key = invitation
    if server is not None:
        # Python runs signal handlers in the main thread, which may be stuck in the loss.
        alarm, ring = socket.socketpair()
        ring.setblocking(False)
        signal.set_wakeup_fd(ring.fileno())
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        where = Placement(backend, world, gpus)
        threading.Thread(target=_lead, args=(server, key, where, alarm, lead), daemon=True).start()

    address = ("127.0.0.1" if one_machine else os.environ["MASTER_ADDR"], port)
    work, watch = (_connect(address, key, role) for role in ("work", "watch"))
    watcher = threading.Thread(target=_watch, args=(watch,), daemon=True)
    watcher.start()
    with contextlib.suppress(EOFError, OSError):
        Rank(work, device).serve()
    work.close()
    watcher.join()  # the watcher thread ends the process
    os._exit(2)


class LaunchedRanks(Pool):
    """The launcher's ranks, as both a ``Host`` and the only ``Pool`` that this host can open."""

    is_local = False

    def __init__(self, where: Placement, links: dict[tuple[str, int], Connection], alarm: socket.socket) -> None:
        self.channels = [links["work", rank] for rank in range(where.world)]
        self._watchers = [links["watch", rank] for rank in range(where.world)]
        self._where, self._alarm, self._broken = where, alarm, False

    def place(self, world: int, devices: Collection[str], may_assert: bool) -> Placement:
        if self._where.device_type not in devices:
            raise HardwareMissing(
                f"the adapter does not run on {self._where.device_type}, where the launcher's ranks are"
            )
        if may_assert and self._where.gpus:
            raise HardwareMissing("a bad class id may ruin a CUDA context, and a launcher's ranks cannot be restarted")
        return self._where

    def open(self, placement: Placement, environment: Mapping[str, str]) -> Pool:
        if self._broken:
            raise UsageError(
                "the run ends here: a failure left the ranks unusable, and a launcher's cannot be restarted"
            )
        if unset := [f"{name}={value}" for name, value in environment.items() if os.environ.get(name) != value]:
            raise UsageError(f"under a launcher, set {' '.join(unset)} yourself before the launcher starts")
        return self

    def can_restart(self) -> bool:
        return not self._broken

    def gpu(self, pool: Pool | None) -> contextlib.AbstractContextManager[str]:
        return contextlib.nullcontext(f"cuda:{int(os.environ['LOCAL_RANK']) % self._where.gpus}")

    def run(self, task: wire.Task, grouping: Grouping, timeout: float) -> Outcome:
        self._broken = True  # stays set if the task is interrupted
        outcome = super().run(task, grouping, timeout)
        # Ranks that were stopped before a collective are still in sync, since nothing was sent.
        self._broken = bool(outcome.lost or outcome.leaks or outcome.cuda_context_lost) or len(
            outcome.observations
        ) < len(self.channels)
        return outcome

    def close(self, gently: bool) -> str | None:
        """Leave the ranks running, since torchrun's cannot be restarted.

        If ``gently`` and they are usable, run the teardown of the user's ``setup=``, and return how it failed, or None.
        """
        return self.tear_down() if gently and not self._broken else None

    def wait(self, channels: list[Connection], deadline: float) -> list[Connection]:
        ready = wait([*channels, self._alarm], max(0, deadline - time.monotonic()))
        if ready == [self._alarm]:
            raise KeyboardInterrupt
        return [item for item in ready if isinstance(item, Connection)]

    def crash(self, rank: int) -> Lost:
        return Lost("crash", "a rank died", f"rank {rank} died or was cut off; the launcher's log says how")

    def stacks(self, ranks: list[int]) -> dict[int, list[str]]:
        found: dict[int, list[str]] = {rank: [] for rank in ranks}
        for rank in ranks:
            with contextlib.suppress(EOFError, OSError):
                self._watchers[rank].send(None)
                found[rank] = self._watchers[rank].recv() if self._watchers[rank].poll(2) else []
        return found

    def finish(self, code: int) -> None:
        """Make every process exit with ``code``."""
        if not self._broken:
            for rank in range(len(self.channels)):
                self.send(rank, None)
            for channel in self.channels:  # each closes once its rank has left
                channel.poll(10)
        for watcher in reversed(self._watchers):  # rank 0 goes last, since its exit ends this thread
            with contextlib.suppress(OSError):
                watcher.send(code)


def _listen(one_machine: bool) -> socket.socket:
    if one_machine:
        return socket.create_server(("127.0.0.1", 0))
    both = socket.has_dualstack_ipv6()
    return socket.create_server(("", 0), family=socket.AF_INET6 if both else socket.AF_INET, dualstack_ipv6=both)


def _channel(link: socket.socket) -> Connection:
    link.settimeout(None)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return Connection(link.detach())


def _connect(address: tuple[str, int], key: bytes, role: str) -> Connection:
    """Open an authenticated connection to the runner on rank 0. ``role`` is "work" or "watch"."""
    try:
        channel = _channel(socket.create_connection(address, CONNECT_TIMEOUT))
        answer_challenge(channel, key)
        deliver_challenge(channel, key)
        channel.send((role, dist.get_rank()))
    except (OSError, EOFError, AuthenticationError) as error:
        raise UsageError(f"rank {dist.get_rank()} cannot reach rank 0 at {address[0]}:{address[1]}: {error}") from None
    return channel


def _lead(
    server: socket.socket, key: bytes, where: Placement, alarm: socket.socket, lead: Callable[[Host], int]
) -> None:
    """Act as the runner: accept both connections of every rank, call ``lead``, and send all ranks its exit code."""
    try:
        links: dict[tuple[str, int], Connection] = {}
        with server:
            server.settimeout(CONNECT_TIMEOUT)
            while len(links) < 2 * where.world:
                channel = _channel(server.accept()[0])
                with contextlib.suppress(EOFError, OSError, AuthenticationError):  # authenticate before unpickling
                    deliver_challenge(channel, key)
                    answer_challenge(channel, key)
                    links[channel.recv()] = channel
        ranks = LaunchedRanks(where, links, alarm)
        code = lead(ranks)
        sys.stdout.flush()
        ranks.finish(code)
    except BaseException:
        traceback.print_exc()
        os._exit(2)


def _watch(channel: Connection) -> None:
    """Serve the runner's requests: None asks for the main thread's stack, and a number is a code to exit with.

    If the connection to the runner is lost, exit with code 2.
    """
    code = 2
    with contextlib.suppress(EOFError, OSError):
        while (message := channel.recv()) is None:
            stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
            channel.send(
                frames.from_dump(
                    "\n".join(f'File "{f.filename}", line {f.lineno} in {f.name}' for f in reversed(stack))
                )
            )
        code = message
    os._exit(code)
