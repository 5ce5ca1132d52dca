"""A process that has imported torch, and forks a rank in milliseconds.

multiprocessing's fork server would do the forking, but it runs the user's main script again, has one
environment for good, and outlives a parent that is killed. This one leaves when its socket closes, for
whatever reason, and takes every rank with it. It never runs a user's code and never touches CUDA.
"""

import atexit
import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from conformance.errors import UsageError

# Read when torch, Triton or the loader starts, so a change to one of them takes a new zygote.
_EARLY_VARIABLES = ("TORCH_", "TORCHDYNAMO", "PYTORCH", "TRITON", "CUDA", "PYTHON", "LD_", "THP_")
_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
_RANK_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # so that an import which asks for CUDA doesn't start it before the fork
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0",  # NVIDIA's images turn TF32 on, with which no fp32 product is in bound
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
}


class Zygote:
    """The parent's handle. Making one does not wait for the imports."""

    def __init__(self, extra: Mapping[str, str]) -> None:
        self.extra = dict(extra)
        self.directory = tempfile.mkdtemp(prefix="xent-")
        self._socket, theirs = socket.socketpair()
        self._connection = Connection(os.dup(self._socket.fileno()))
        program = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve(*sys.argv[1:])"
        with theirs, open(self._log, "wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", program, str(theirs.fileno()), self.directory],
                env=self._environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )

    @property
    def alive(self) -> bool:
        return not self._connection.closed and self._process.poll() is None

    def fork(self, channel: int, output: int) -> int:
        """Start a rank that talks on the descriptor ``channel`` and prints to ``output``; return its pid."""
        return self._ask(("fork", self._environment(), sys.path, os.getcwd()), [channel, output])

    def stop(self, pids: list[int]) -> list[int]:
        """Kill these ranks and whatever they started; return their exit codes."""
        return self._ask(("stop", pids), []) if self.alive else [-signal.SIGKILL] * len(pids)

    def close(self) -> None:
        self._connection.close()
        self._socket.close()
        try:
            self._process.wait(0.5)
        except subprocess.TimeoutExpired:
            if not os.path.exists(os.path.join(self.directory, "ready")):  # still importing, so no ranks
                self._process.kill()
            self._process.wait()
        shutil.rmtree(self.directory, ignore_errors=True)

    @property
    def _log(self) -> str:
        return os.path.join(self.directory, "zygote.log")

    def _environment(self) -> dict[str, str]:
        inherited = {name: value for name, value in os.environ.items() if name != "NVIDIA_TF32_OVERRIDE"}
        return inherited | _RANK_ENVIRONMENT | self.extra

    def _ask(self, request: object, descriptors: list[int]) -> Any:
        try:
            self._connection.send(request)
            if descriptors:
                socket.send_fds(self._socket, [b"."], descriptors)
            return self._connection.recv()
        except (EOFError, OSError):
            with open(self._log, errors="replace") as log:
                output = log.read()[-2000:]
            self.close()
            raise UsageError(f"the process that starts the ranks has died:\n{output}") from None
        except BaseException:
            self.close()  # interrupted between a question and its answer, so the two are out of step
            raise


_zygotes: dict[frozenset[tuple[str, str]], Zygote] = {}


def get(extra: Mapping[str, str] | None = None) -> Zygote:
    """This process's zygote for ranks with these added environment variables."""
    early = {name: value for name, value in os.environ.items() if name.startswith(_EARLY_VARIABLES)}
    key = frozenset({**early, **(extra or {})}.items())
    if key not in _zygotes or not _zygotes[key].alive:
        _zygotes[key] = Zygote(extra or {})
    _zygotes[key].extra = dict(extra or {})
    return _zygotes[key]


@atexit.register
def _close_all() -> None:
    while _zygotes:
        _zygotes.popitem()[1].close()


def serve(descriptor: str, directory: str) -> NoReturn:
    # Each of these would otherwise cost every rank a good part of a second on its first backward.
    import torch._dynamo
    import torch.distributed.tensor
    import torch.fx.experimental.symbolic_shapes  # noqa: F401

    from conformance.runner import rank

    control = socket.socket(fileno=int(descriptor))
    connection = Connection(os.dup(control.fileno()))
    children: set[int] = set()
    try:
        open(os.path.join(directory, "ready"), "w").close()
        while True:
            command, *arguments = connection.recv()
            if command == "stop":
                children.difference_update(arguments[0])
                connection.send(_kill(arguments[0]))
                continue
            _, descriptors, _, _ = socket.recv_fds(control, 1, 2)
            if (pid := os.fork()) == 0:
                try:
                    control.close()
                    connection.close()
                    rank.main(_become_rank(descriptors[0], descriptors[1], *arguments))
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
        shutil.rmtree(directory, ignore_errors=True)
        os._exit(0)


def _become_rank(channel: int, output: int, environment: dict[str, str], path: list[str], cwd: str) -> Connection:
    os.setpgid(0, 0)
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
    for pid in pids:
        for kill in (os.killpg, os.kill):  # it may have no group of its own yet, or have left it
            with contextlib.suppress(ProcessLookupError, PermissionError):
                kill(pid, signal.SIGKILL)
    return [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
