"""Running a library's own Python: a check, or a script that confirms a fault."""

import subprocess
from pathlib import Path
from typing import NamedTuple

from libraries.environments import activated


class Outcome(NamedTuple):
    """What a confirming script printed."""

    got: str
    right: str


class NotConfirmedError(Exception):
    """A script did not show the fault that its finding claims."""


def run(python: Path, *words: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([python, *words], env=activated(python), capture_output=True, text=True, check=False)


def confirm(python: Path, script: Path, name: str, folder: Path, keep: bool) -> Outcome:
    """Run the script on ``name`` and record its outcome in ``folder``. With ``keep``, an earlier record serves."""
    record = folder / f"{name}.{script.stem}.txt"
    if not (keep and record.exists()):
        record.unlink(missing_ok=True)
        done = run(python, str(script), name)
        result = done.stdout.partition("RESULT ")[2].partition("\n")[0]
        if done.returncode or not result:
            output = f"{done.stdout[-500:]}{done.stderr[-1500:]}"
            raise NotConfirmedError(f"{name}: {script.name} does not confirm it\n{output}")
        record.write_text(result)
    got, _, right = record.read_text().partition(" || ")
    return Outcome(got, right)
