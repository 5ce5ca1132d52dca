"""Check every framework's own program, confirm each fault without the suite, and write the page of findings."""

import argparse
import json
import sys
import time
from functools import partial
from pathlib import Path

from conformance.report.report import Report, load
from libraries.environments import ROOT, Environment, build
from libraries.findings import claim_failures
from libraries.programs import page
from libraries.programs.environments import CURRENT, ENVIRONMENTS
from libraries.programs.findings import explain
from libraries.running import NotConfirmedError, confirm, run


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m libraries.programs", description=__doc__)
    parser.add_argument("--home", type=Path, default=ROOT / ".libraries", help="for the environments and reports")
    parser.add_argument("--keep-reports", action="store_true", help="run only the checks and scripts that have none")
    arguments = parser.parse_args()

    rows, complaints = [], []
    for environment in ENVIRONMENTS:
        python, (name,) = build(environment, arguments.home.resolve()), environment.adapters
        row = page.Row(name, _report(environment, python, arguments.keep_reports))
        if environment in CURRENT:
            row.seconds, row.bare_seconds = _times(name, python, arguments.keep_reports)
        rows.append(row)
        findings, unexplained = claim_failures(name, row.report, partial(explain, environment))
        complaints += unexplained
        for finding in findings:
            script = ROOT / "libraries" / "confirm_programs" / f"{finding.script}.py"
            try:
                row.confirmed[finding] = confirm(python, script, name, python.parent.parent, arguments.keep_reports)
            except NotConfirmedError as error:
                complaints.append(str(error))
    if complaints:
        print("\n".join(complaints), file=sys.stderr)
        return 1
    (ROOT / "docs/check-training/framework-findings.md").write_text(page.render(rows))
    return 0


def _check(python: Path, name: str, *flags: str) -> None:
    print(f"checking {name} in {python.parent.parent.name}", *flags, file=sys.stderr, flush=True)
    run(python, "-m", "conformance", "check", name, "--device=cpu", *flags)


def _report(environment: Environment, python: Path, keep: bool) -> Report:
    file = python.parent.parent / "report.json"  # in the environment, so that new pins remove it
    if not (keep and file.exists()):
        _check(
            python, *environment.adapters, f"--json={file}", *(["-k", environment.select] * bool(environment.select))
        )
    return load(file)


def _times(name: str, python: Path, keep: bool) -> list[float]:
    """Return the seconds of the verdict at level quick, and of its commands by themselves."""
    file = python.parent.parent / "times.json"
    if not (keep and file.exists()):
        start = time.monotonic()
        _check(python, name, "--level=quick")
        seconds = time.monotonic() - start
        file.write_text(json.dumps([seconds, float(run(python, "-m", "libraries.programs.bare", name).stdout)]))
    return json.loads(file.read_text())


if __name__ == "__main__":
    sys.exit(main())
