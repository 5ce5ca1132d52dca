"""The zygote: a process that has already imported torch, and so can fork a rank in milliseconds.

multiprocessing's fork server would do the forking, but it runs the user's main script again, has one
fixed environment, and outlives a parent that is killed. The zygote exits when its socket closes, for
whatever reason, and kills every rank. It never runs a user's code and never touches CUDA.
"""

import atexit
import contextlib
import errno
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any

from conformance.core.errors import UsageError

# Read when torch, Triton or the loader starts, so a change to one of them takes a new zygote.
_EARLY_VARIABLES = ("TORCH_", "TORCHDYNAMO", "PYTORCH", "TRITON", "CUDA", "PYTHON", "LD_", "THP_")
# Each of these would otherwise cost every rank a good part of a second.
_PRELOADED = (
    "torch.distributed.tensor",
    "torch._dynamo",
    "conformance.losses.checks",
    "conformance.training.declared.oracle",
)
_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
_RANK_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # so that an import which asks for CUDA doesn't start it before the fork
    # NVIDIA's images turn TF32 on, which puts fp32 matrix products outside the tolerance.
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
}


class Zygote:
    """The main process's handle on a zygote process. The constructor starts it, and does not wait for its imports."""

    def __init__(self, extra: Mapping[str, str]) -> None:
        self.extra, self._asking = dict(extra), threading.Lock()
        self.directory = tempfile.mkdtemp(prefix="xent-")
        self._log = os.path.join(self.directory, "zygote.log")
        self._socket, theirs = socket.socketpair()
        self._connection = Connection(os.dup(self._socket.fileno()))
        program = (
            f"import gc, sys; gc.disable(); sys.path[:] = {sys.path!r}; "  # GC slows the imports by an eighth
            f"from {__package__}.forking import serve; serve(*sys.argv[1:])"
        )
        with theirs, open(self._log, "wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", program, str(theirs.fileno()), self.directory, *_PRELOADED],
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

    def disconnect(self) -> None:
        """Close this process's ends of the socket, without ending a zygote that another process still uses."""
        self._connection.close()
        self._socket.close()

    def close(self) -> None:
        """End the zygote, and with it all its ranks, and remove its directory."""
        with contextlib.suppress(OSError):  # ends the zygote even if a forked child still holds the socket
            self._socket.shutdown(socket.SHUT_RDWR)
        self.disconnect()
        try:
            self._process.wait(0.5)
        except subprocess.TimeoutExpired:
            if not os.path.exists(os.path.join(self.directory, "ready")):  # still importing, so no ranks
                self._process.kill()
            self._process.wait()
        shutil.rmtree(self.directory, ignore_errors=True)

    def _environment(self) -> dict[str, str]:
        inherited = {name: value for name, value in os.environ.items() if name != "NVIDIA_TF32_OVERRIDE"}
        return inherited | _RANK_ENVIRONMENT | self.extra

    def _ask(self, request: object, descriptors: list[int]) -> Any:
        try:
            with self._asking:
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
            self.close()  # interrupted before the reply, which the next request would otherwise read as its own
            raise


_zygotes: dict[object, Zygote] = {}
_lock = threading.Lock()


def get(extra: Mapping[str, str] | None = None) -> Zygote:
    """Return a live zygote whose ranks have the ``extra`` environment variables, starting one if needed."""
    early = {name: value for name, value in os.environ.items() if name.startswith(_EARLY_VARIABLES)}
    key = frozenset(early.items()), frozenset((extra or {}).items())
    with _lock, starting_processes():
        if key not in _zygotes or not _zygotes[key].alive:
            _zygotes[key] = Zygote(extra or {})
        return _zygotes[key]


@atexit.register
def _close_all() -> None:
    while _zygotes:
        _zygotes.popitem()[1].close()


@contextlib.contextmanager
def starting_processes() -> Iterator[None]:
    """Turn an ``OSError`` in the block, such as too many open files, into a ``UsageError``."""
    try:
        yield
    except OSError as error:
        hint = "; raise the limit with ulimit -n" if error.errno == errno.EMFILE else ""
        raise UsageError(f"cannot start the ranks: {error.strerror}{hint}") from None


def _forget_all() -> None:
    """Drop the zygotes in a forked child, such as a data loader's worker: only the parent may use or close them."""
    global _lock
    _lock = threading.Lock()
    while _zygotes:
        _zygotes.popitem()[1].disconnect()


os.register_at_fork(after_in_child=_forget_all)
