"""Check every real trainer, confirm each fault without the suite, and write the page on real trainers."""

import argparse
import sys
from functools import partial
from pathlib import Path

from conformance.report.report import load
from libraries.environments import ROOT, build
from libraries.findings import claim_failures
from libraries.prose import FLAGS
from libraries.running import NotConfirmedError, confirm, run
from libraries.trainers import page
from libraries.trainers.environments import ENVIRONMENTS
from libraries.trainers.findings import explain


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m libraries.trainers", description=__doc__)
    parser.add_argument("--home", type=Path, default=ROOT / ".libraries", help="for the environments and reports")
    parser.add_argument("--world-sizes", default="1,2,4", help="for the checks that are run (default: %(default)s)")
    parser.add_argument("--keep-reports", action="store_true", help="run only the checks and scripts that have none")
    arguments = parser.parse_args()

    rows: list[page.Row] = []
    complaints = []
    for environment in ENVIRONMENTS:
        python = build(environment, arguments.home.resolve())
        folder = python.parent.parent  # the environment's, so that new pins remove the reports of the old ones
        for name in environment.adapters:
            file = folder / f"{name}.json"
            if not (arguments.keep_reports and file.exists()):
                print(f"checking {name} in {environment.name}", file=sys.stderr, flush=True)
                file.unlink(missing_ok=True)
                flags = [*FLAGS.split(), "--world-sizes", arguments.world_sizes, "--json", str(file)]
                done = run(python, "-m", "conformance", "check", name, *flags)
                if not file.exists():
                    complaints.append(f"{name}: the check wrote no report\n{done.stderr[-1500:]}")
                    continue
            row = page.Row(name, load(file))
            rows.append(row)
            findings, unexplained = claim_failures(name, row.report, partial(explain, environment))
            complaints += unexplained
            for finding in findings:
                script = ROOT / "libraries" / "confirm_trainers" / f"{finding.script}.py"
                try:
                    row.confirmed[finding] = confirm(python, script, name, folder, arguments.keep_reports)
                except NotConfirmedError as error:
                    complaints.append(str(error))
    if complaints:
        print("\n".join(complaints), file=sys.stderr)
        return 1
    (ROOT / "docs/check-training/real-trainers.md").write_text(page.render(rows))
    return 0


if __name__ == "__main__":
    sys.exit(main())
