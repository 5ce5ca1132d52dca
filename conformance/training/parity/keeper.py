"""The parent of a command, which ends all that the command started, however the command or the runner ends.

It reads one line of JSON from the runner, and prints the command's exit code. Any further line asks it to stop. If its
input ends without one, the runner has died, and it also deletes the runner's temporary folder.

It is run as a script, with the file of ``descendants`` as its argument, since the package is slow to import.
"""

import json
import os
import runpy
import select
import shutil
import subprocess
import sys
from types import SimpleNamespace


def main() -> None:
    descendants = SimpleNamespace(**runpy.run_path(sys.argv[1]))
    job = json.loads(sys.stdin.readline())
    descendants.adopt_orphans()
    with open(job["output"], "wb") as output:
        shell = subprocess.Popen(
            ["bash", "-o", "pipefail", "-c", job["command"]],
            env=job["environment"],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    is_asked = False
    while not is_asked and shell.poll() is None:
        is_asked = bool(select.select([sys.stdin], [], [], 0.02)[0])
    code = shell.poll()
    descendants.end_children(())
    if is_asked and not os.read(sys.stdin.fileno(), 1):
        shutil.rmtree(job["scratch"], ignore_errors=True)
    else:
        print(json.dumps(code))


if __name__ == "__main__":
    main()
