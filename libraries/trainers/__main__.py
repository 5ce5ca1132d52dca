"""Check every real trainer, confirm each fault without the suite, and write the page on real trainers."""

import argparse
import subprocess
import sys
from pathlib import Path

from conformance.report.report import load
from libraries.environments import ROOT, Environment, activated, build
from libraries.page import FLAGS
from libraries.trainers import page
from libraries.trainers.environments import ENVIRONMENTS
from libraries.trainers.findings import explain


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m libraries.trainers", description=__doc__)
    parser.add_argument("--home", type=Path, default=ROOT / ".libraries", help="for the environments and reports")
    parser.add_argument("--world-sizes", default="1,2,4", help="for the checks that are run (default: %(default)s)")
    parser.add_argument("--keep-reports", action="store_true", help="run only the checks and scripts that have none")
    arguments = parser.parse_args()

    rows, complaints = list[page.Row](), list[str]()
    for environment in ENVIRONMENTS:
        python = build(environment, arguments.home.resolve())
        for name in environment.adapters:
            # In the environment's folder, so that new pins remove the reports of the old ones.
            file = python.parent.parent / f"{name}.json"
            if not (arguments.keep_reports and file.exists()):
                print(f"checking {name} in {environment.name}", file=sys.stderr, flush=True)
                file.unlink(missing_ok=True)
                flags = [*FLAGS.split(), "--world-sizes", arguments.world_sizes, "--json", str(file)]
                done = _run(python, "-m", "conformance", "check", name, *flags)
                if not file.exists():
                    complaints.append(f"{name}: the check wrote no report\n{done.stderr[-1500:]}")
                    continue
            rows.append(page.Row(name, load(file)))
            complaints += _confirm_failures(rows[-1], environment, python, arguments.keep_reports)
    if complaints:
        print("\n".join(complaints), file=sys.stderr)
        return 1
    (ROOT / "docs/check-training/real-trainers.md").write_text(page.render(rows))
    return 0


def _confirm_failures(row: page.Row, environment: Environment, python: Path, keep: bool) -> list[str]:
    """Run the script of each finding that claims a failure, and put what it printed in the row. Return complaints."""
    found = {(run.case, r.check): explain(environment, run, r) for run in row.report.runs for r in run.failures}
    complaints = [*row.report.problems, *([] if row.report.complete else [f"{row.name}: the check did not finish"])]
    complaints += [f"{row.name}: nothing explains {check} in {case}" for (case, check), f in found.items() if not f]
    for finding in dict.fromkeys(filter(None, found.values())):
        record = python.parent.parent / f"{row.name}.{finding.script}.txt"
        if not (keep and record.exists()):
            record.unlink(missing_ok=True)
            done = _run(python, str(ROOT / "libraries" / "confirm_trainers" / f"{finding.script}.py"), row.name)
            result = done.stdout.partition("RESULT ")[2].partition("\n")[0]
            if done.returncode or not result:
                output = f"{done.stdout[-500:]}{done.stderr[-1500:]}"
                complaints.append(f"{row.name}: {finding.script}.py does not confirm it\n{output}")
                continue
            record.write_text(result)
        got, _, right = record.read_text().partition(" || ")
        row.printed[finding] = got, right
    return complaints


def _run(python: Path, *words: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([python, *words], env=activated(python), capture_output=True, text=True, check=False)


sys.exit(main())
