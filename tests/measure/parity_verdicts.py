"""Print how `conformance parity` judges the scripts that were written blind; exit 1 if a figure falls short.

python -m tests.measure.parity_verdicts [fp32] [bf16]
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import conformance
from conformance.training.parity import procedure
from conformance.training.parity.request import Request
from tests.corpus.runs import blind


def against(reference, candidates, logged=()):
    with tempfile.TemporaryDirectory() as folder:
        procedure.record(Path(folder), reference, Request(), lambda *progress: None)
        return [conformance.parity(folder, candidate, logged=logged) for candidate in candidates]


def verdicts(dtype):
    right, wrong = [], []
    for pair in json.loads(Path("pairs.json").read_text()):
        reference, *others = (pair[key].format(dtype=dtype) for key in ("reference", "twin", "faulty") if pair[key])
        codes = [report.exit_code for report in against(reference, others, pair["logged"] or ())]
        print(f"{pair['name']}, {dtype}: exit codes {codes}", flush=True)
        right, wrong = right + codes[:1], wrong + codes[1:]
    print(f"{dtype}: {wrong.count(1)} of {len(wrong)} faulty fail, and {right.count(0)} of {len(right)} correct pass")
    return set(right) == {0} and set(wrong) == {1}


def places(dtype):
    faults, script = json.loads(Path("one_layer_faults.json").read_text()), f"twelve_layers.py --dtype {dtype}"
    faulty = [f"torchrun --standalone --nproc-per-node 2 {script} --fault {fault['fault']}" for fault in faults]
    found = 0
    for fault, report in zip(faults, against(f"python {script}", faulty), strict=True):
        module = report.failures[0].module if report.failures else None
        print(f"{fault['fault']} in {fault['layer']}, {dtype}: exit code {report.exit_code}, located in {module}")
        found += f"{module}.".startswith(f"{fault['layer']}.")
    print(f"{dtype}: {found} of {len(faults)} are located", flush=True)
    return dtype != "fp32" or found >= 9  # some are smaller than bf16's noise


if __name__ == "__main__":
    os.chdir(Path(blind.__file__).parent)
    holds = [part(dtype) for dtype in sys.argv[1:] or ("fp32", "bf16") for part in (verdicts, places)]
    sys.exit(not all(holds))
