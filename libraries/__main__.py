"""Check every library in its own environment, confirm each fault without the suite, and write the libraries page."""

import argparse
import sys
from collections import defaultdict
from pathlib import Path

from conformance.report.report import Report, load
from libraries import page
from libraries.environments import ENVIRONMENTS, ROOT, build
from libraries.findings import LossFinding, claim_failures, explain
from libraries.prose import FLAGS
from libraries.running import NotConfirmedError, Outcome, confirm, run

# Run in the library's environment, since what an adapter declares may depend on the version that is installed.
DECLARED_SIZES = """
import sys
from conformance import wings
from conformance.core.settings import Settings
print(*sorted(wings.load([sys.argv[1]], Settings())[0].declaration.world_sizes or ()), sep=",")
"""


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m libraries", description=__doc__)
    parser.add_argument("--home", type=Path, default=ROOT / ".libraries", help="for the environments and reports")
    parser.add_argument(
        "--world-sizes",
        default="1,2,4",
        help="for the checks that are run; an adapter that declares none of them runs at those that it declares "
        "(default: %(default)s)",
    )
    parser.add_argument("--keep-reports", action="store_true", help="run only the checks and scripts that have none")
    arguments = parser.parse_args()

    reports: dict[str, Report] = {}
    confirmed: dict[LossFinding, dict[str, Outcome]] = defaultdict(dict)
    complaints = []
    for environment in ENVIRONMENTS:
        python = build(environment, arguments.home)
        for name in environment.adapters:
            file = arguments.home / f"{name}.json"
            if not (arguments.keep_reports and file.exists()):
                check(python, name, arguments.world_sizes, environment.select, file)
            reports[name] = load(file)
            findings, unexplained = claim_failures(name, reports[name], explain)
            complaints += unexplained
            for finding in findings:
                script = ROOT / "libraries" / "confirm" / f"{finding.script}.py"
                try:
                    confirmed[finding][name] = confirm(python, script, name, arguments.home, arguments.keep_reports)
                except NotConfirmedError as error:
                    complaints.append(str(error))
    if complaints:
        print("\n".join(complaints), file=sys.stderr)
        return 1
    (ROOT / "docs/check-a-loss/libraries.md").write_text(page.render(reports, confirmed))
    return 0


def check(python: Path, name: str, sizes: str, select: str, file: Path) -> None:
    """Write the adapter's report, at the sizes that it declares if it declares none of ``sizes``."""
    print(f"checking {name}", file=sys.stderr, flush=True)
    file.unlink(missing_ok=True)
    command = ["-m", "conformance", "check", name, *FLAGS.split(), "--json", str(file)]
    command += ["-k", select] if select else []
    if run(python, *command, "--world-sizes", sizes).returncode == 2:  # something could not run
        declared = run(python, "-c", DECLARED_SIZES, name).stdout.strip()
        if declared and set(declared.split(",")).isdisjoint(sizes.split(",")):
            run(python, *command, "--world-sizes", declared)


if __name__ == "__main__":
    sys.exit(main())
