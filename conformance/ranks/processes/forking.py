"""The code that runs inside the zygote, the process that imports torch once and then forks and kills ranks."""

import contextlib
import gc
import importlib
import os
import shutil
import signal
import socket
import sys
import traceback
from multiprocessing.connection import Connection
from typing import NoReturn

from conformance.ranks.processes import child, descendants, rank, wire


def serve(descriptor: str, directory: str, *modules: str) -> NoReturn:
    """Import ``modules``, then answer the main process's "fork" and "stop" requests on the socket ``descriptor``.

    When the socket closes, kill all descendants, remove ``directory`` and exit.
    """
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # so that garbage collection in a rank neither walks nor copies the imported objects
    gc.enable()
    descendants.adopt_orphans()
    control = socket.socket(fileno=int(descriptor))
    connection = Connection(os.dup(control.fileno()))
    children: set[int] = set()
    try:
        open(os.path.join(directory, "ready"), "w").close()
        while True:
            command, *arguments = connection.recv()
            if command == "stop":
                children.difference_update(arguments[0])
                codes = _kill(arguments[0])
                descendants.end_children(spared=children)
                connection.send(codes)
                continue
            _, descriptors, _, _ = socket.recv_fds(control, 1, 2)
            if (pid := os.fork()) == 0:
                try:
                    control.close()
                    connection.close()
                    _work(_become_rank(descriptors[0], descriptors[1], *arguments))
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(1)
            children.add(pid)
            for received in descriptors:
                os.close(received)
            connection.send(pid)
    finally:
        _kill(list(children))
        descendants.end_children(spared=())
        shutil.rmtree(directory, ignore_errors=True)
        os._exit(0)


def _work(channel: Connection) -> None:
    """Serve as a rank if the first message is a ``Start``, and otherwise run that message as a single task."""
    request = wire.receive(channel)
    if isinstance(request, wire.Start):
        rank.main(channel, request)
    else:
        child.serve(channel, request)


def _become_rank(channel: int, output: int, environment: dict[str, str], path: list[str], cwd: str) -> Connection:
    """Give a forked child its own process group, output and environment; return its channel to the main process."""
    os.setpgid(0, 0)
    descendants.adopt_orphans()
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:] = path
    os.chdir(cwd)
    # The runner sees a death as the end of this channel, so no child of the rank may keep it open.
    os.set_inheritable(channel, False)
    connection = Connection(channel)
    os.register_at_fork(after_in_child=connection.close)
    return connection


def _kill(pids: list[int]) -> list[int]:
    """Kill these processes and their process groups, and return their exit codes."""
    for pid in pids:
        for kill in (os.killpg, os.kill):  # the process may have no group of its own yet, or have left its group
            with contextlib.suppress(ProcessLookupError, PermissionError):
                kill(pid, signal.SIGKILL)
    return [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
