import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from conformance import cli
from tests.rank_pool import Ranks

ROOT = Path(__file__).parent.parent


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """The inputs here are small, and torch's threads would spin waiting for a core that another test worker has."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # for the processes that a test starts
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def this_python(monkeypatch):
    """A command's ``python`` and ``torchrun`` are this environment's, even if it is not activated."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.fixture(scope="module")
def on_ranks():
    """``on_ranks(world, function)`` gives each rank's result of ``function(rank)``.

    The ranks end with the module, since each group that a test leaves behind keeps a thread of gloo's polling.
    """
    pools = {}

    def run(world, function):
        if world not in pools or not pools[world].alive:
            pools[world] = Ranks(world)
        return pools[world].run(function)

    yield run
    for pool in pools.values():
        pool.close()


@pytest.fixture
def command(capsys, monkeypatch):
    """Run ``conformance`` in this process, from the repository's root: its exit code and all that it printed."""
    monkeypatch.chdir(ROOT)

    def run(*words):
        try:
            code = cli.main([str(word) for word in words])
        except SystemExit as exit:
            code = exit.code
        return code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def python():
    """Run Python in a process of its own."""

    def run(*words, cwd=ROOT, **keywords):
        words = [sys.executable, *map(str, words)]
        return subprocess.run(words, cwd=cwd, capture_output=True, text=True, timeout=240, check=False, **keywords)

    return run
