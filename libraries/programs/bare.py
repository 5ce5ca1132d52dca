"""Print the seconds that a program's commands at level quick take with the stand-ins for a GPU, and no recorder."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from conformance import wings
from conformance.core.settings import Settings
from conformance.training.parity.commands import Runner


def main(name: str) -> None:
    (subject,) = wings.load([name], Settings())
    splits = [split for split in subject.declaration.splits if split.level == "quick" and not split.why_not_on_cpu]
    seconds = 0.0
    with tempfile.TemporaryDirectory() as scratch:
        for split in {*splits, *(each.reference for each in splits)}:
            command = subject.declaration.command(Path(scratch), split)
            environment = Runner(Path(scratch), 0, print, on_cpu=True).environment(Path(tempfile.mkdtemp(dir=scratch)))
            start = time.monotonic()
            subprocess.run(["bash", "-c", command], env=environment, capture_output=True, check=True)
            seconds += time.monotonic() - start
    print(seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
