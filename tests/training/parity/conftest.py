import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import conformance
from conformance.training.parity import procedure
from conformance.training.parity.request import Request
from tests.conftest import ROOT
from tests.corpus.runs import warm

EVALUATION = r"evaluation (\S+)"


def cold(words, python=sys.executable):
    """The command for one of the corpus's scripts, as a user would start it."""
    return f"cd {ROOT} && {python} -m tests.corpus.runs {words}"


def failures(report, check):
    return [result for result in report.failures if result.check == check]


class Scripts:
    """The corpus's scripts, started warm. Each is named by its words, and `` && `` joins two jobs."""

    def __init__(self, folder):
        self.folder, self._recordings = folder, {}

    def command(self, words):
        client = f"{sys.executable} -IS {warm.__file__} ask {self.folder / 'server'}"
        return " && ".join(f"{client} {job}" for job in words.split(" && "))

    def recording(self, words):
        if words not in self._recordings:
            folder = Path(tempfile.mkdtemp(dir=self.folder))
            procedure.record(folder, self.command(words), Request(), lambda *progress: None)
            self._recordings[words] = folder
        return self._recordings[words]

    def compare(self, reference, candidate, **options):
        return conformance.parity(self.recording(reference), self.command(candidate), **options)

    def judge(self, name, options="", **more):
        """Hold a script to ``Script`` with the same options."""
        return self.compare(f"Script {options}", f"{name} {options}", **more)


@pytest.fixture(scope="session")
def scripts():
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        serve = [sys.executable, "-u", "-m", warm.__name__, "serve", f"{folder}/server"]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}  # CUDA is not forked
        with subprocess.Popen(serve, cwd=ROOT, env=environment, stdout=subprocess.PIPE) as server:
            try:
                assert server.stdout.readline() == b"ready\n"
                yield Scripts(Path(folder))
            finally:
                server.kill()
