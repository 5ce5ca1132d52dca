"""Check every library in its own environment, confirm each fault without the suite, and write the libraries page.

It also prints a shorter table, for the README.
"""

import argparse
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from conformance.report.report import Report, load
from libraries import page
from libraries.environments import ENVIRONMENTS, ROOT, activated, build
from libraries.findings import explain

# Run in the library's environment, since what an adapter declares may depend on the version that is installed.
DECLARED_SIZES = """
import sys
from conformance.engine.loading.resolving import resolve
print(*sorted(resolve([sys.argv[1]])[0].adapter.world_sizes or ()), sep=",")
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
    confirmed: dict[str, dict[str, tuple[str, str]]] = defaultdict(dict)
    complaints = []
    for environment in ENVIRONMENTS:
        python = build(environment, arguments.home)
        for name in environment.adapters:
            file = arguments.home / f"{name}.json"
            if not (arguments.keep_reports and file.exists()):
                check(python, name, arguments.world_sizes, environment.select, file)
            report = reports[name] = load(file)
            complaints += report.problems
            found = {(run.case, r.check): explain(run, r) for run in report.runs for r in run.failures}
            complaints += [f"{name}: nothing explains {what} in {case}" for (case, what), f in found.items() if not f]
            for script in sorted({finding.script for finding in found.values() if finding}):
                record = arguments.home / f"{name}.{script}.txt"
                if not (arguments.keep_reports and record.exists()):
                    complaints += confirm(python, script, name, record)
                if record.exists():
                    got, _, right = record.read_text().partition(" || ")
                    confirmed[script][name] = got, right
    if complaints:
        print("\n".join(complaints), file=sys.stderr)
        return 1
    (ROOT / "docs/check-a-loss/libraries.md").write_text(page.render(reports, confirmed))
    print(page.summary(reports))
    return 0


def check(python: Path, name: str, sizes: str, select: str, file: Path) -> None:
    """Write the adapter's report, at the sizes that it declares if it declares none of ``sizes``."""
    print(f"checking {name}", file=sys.stderr, flush=True)
    file.unlink(missing_ok=True)
    command = ["-m", "conformance", "check", name, *page.FLAGS.split(), "--json", str(file)]
    command += ["-k", select] if select else []
    if _run(python, *command, "--world-sizes", sizes).returncode == 2:  # something could not run
        declared = _run(python, "-c", DECLARED_SIZES, name).stdout.strip()
        if declared and set(declared.split(",")).isdisjoint(sizes.split(",")):
            _run(python, *command, "--world-sizes", declared)


def confirm(python: Path, script: str, name: str, record: Path) -> list[str]:
    """Record what the script printed if it confirms the fault, and otherwise give a complaint."""
    record.unlink(missing_ok=True)
    done = _run(python, str(ROOT / "libraries" / "confirm" / f"{script}.py"), name)
    result = done.stdout.partition("RESULT ")[2].partition("\n")[0]
    if done.returncode or not result:
        return [f"{name}: {script}.py does not confirm it\n{done.stdout}{done.stderr[-1500:]}"]
    record.write_text(result)
    return []


def _run(python: Path, *words: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([python, *words], env=activated(python), capture_output=True, text=True, check=False)


if __name__ == "__main__":
    sys.exit(main())
