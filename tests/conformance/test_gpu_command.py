"""``.ci/gpu``, with stand-ins for its parts: what makes one fail, and what it leaves behind."""

import importlib.machinery
import json
import sys
import time
import types
from pathlib import Path

import pytest

import conformance
from conformance.cli.parser import parser
from tests.impls import group_of_one

SCRIPT = Path(__file__).parents[2] / ".ci" / "gpu"
gpu = types.ModuleType("gpu")
gpu.__file__ = str(SCRIPT)
importlib.machinery.SourceFileLoader("gpu", str(SCRIPT)).exec_module(gpu)


def parts_for(gpus):
    return [part for caller in gpu.plan(gpus) for part in caller.parts]


@pytest.mark.parametrize(("gpus", "minutes"), [(0, 8), (1, 8), (8, 13)])
def test_the_plan_fits_its_time_and_eight_files_and_its_commands_parse(gpus, minutes):
    assert max(caller.deadline for caller in gpu.plan(gpus)) + gpu.GRACE + 1 < minutes * 60
    assert len([gpu.SUMMARY, gpu.LOG, *(part.report for part in parts_for(gpus) if part.keeps_report)]) <= 8
    for part in parts_for(gpus):
        if part.words[0] == "conformance":
            assert parser().parse_args([*part.words[1:], part.report]).device == ("cuda" if gpus else "cpu")


def test_what_is_timed_has_its_gpu_to_itself_and_so_has_nccl_between_gpus():
    for caller in gpu.plan(2):
        for part in caller.parts:
            is_timed = part.words[:2] == ["conformance", "bench"]
            assert not (is_timed and len(caller.parts) > 1)
            assert not (part.shares_gpus and (is_timed or "--backend=nccl" in part.words))


def test_every_loss_is_checked_on_nccl():
    declared = [name for name, value in vars(group_of_one).items() if isinstance(value, conformance.Adapter)]
    assert sorted(f"impls_{loss}" for losses in gpu.ON_NCCL.values() for loss in losses) == sorted(declared)


def outcome_of(tmp_path, monkeypatch, code, read, seconds=60):
    """Run ``code`` as a part, with ``report`` for the file that it should write."""
    (tmp_path / "stand_in.py").write_text(f"import pathlib, sys, time\nreport = pathlib.Path(sys.argv[1])\n{code}\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(gpu, "PYTHON", sys.executable)
    passed, lines = gpu.run(gpu.Part("part", ["stand_in"], "report", read), tmp_path, time.monotonic() + seconds)
    return passed, "\n".join(lines)


def writing(text):
    return f"report.write_text({text!r})"


def check_report(collectives):
    case = {"implementation": "loss", "collectives": {"count": {"forward": collectives}}}
    return json.dumps({"cases": [case], "results": [{"status": "passed", "backend": "nccl", "device": "cuda"}]})


@pytest.mark.parametrize(
    ("code", "read", "passes", "words"),
    [
        (writing(check_report(2)), gpu.read_check, True, "sent 2 collectives through nccl on cuda"),
        (writing(check_report(2)) + "; sys.exit(1)", gpu.read_check, False, "FAILED, exit 1"),
        (writing(check_report(0)), gpu.read_check, False, "no collective was sent by loss"),
        (writing('{"cases": [], "results": []}'), gpu.read_check, False, "no case was run"),
        (writing("{"), gpu.read_check, False, "its report is unreadable"),
        ("", gpu.read_check, False, "it wrote no report"),
        (writing("<a><testcase name='t'/></a>"), gpu.read_tests, True, "passed, exit 0"),
        (writing("<a><testcase name='t'><skipped/></testcase></a>"), gpu.read_tests, False, "skipped, such as t"),
        (writing("<a/>"), gpu.read_tests, False, "no test was run"),
    ],
    ids=lambda value: None if isinstance(value, str) and len(value) < 45 else "",
)
def test_a_part_passes_only_if_its_report_shows_what_it_is_for(tmp_path, monkeypatch, code, read, passes, words):
    passed, said = outcome_of(tmp_path, monkeypatch, code, read)
    assert (passed, words in said) == (passes, True), said


def test_a_part_that_runs_out_of_time_fails_and_leaves_its_output(tmp_path, monkeypatch):
    code = writing(check_report(2)) + "; print('so far'); time.sleep(600)"
    passed, said = outcome_of(tmp_path, monkeypatch, code, gpu.read_check, seconds=1.5)
    assert (passed, "OUT OF TIME" in said) == (False, True), said
    assert "[part] so far\n" in (tmp_path / gpu.LOG).read_text()


def test_the_summary_gives_a_gpus_kernels_against_the_copys_and_compiled_pytorchs(tmp_path):
    row = {"computes": "cross_entropy", "tokens": 8, "vocab": 9, "softcap": None, "width": None, "total": {"median": 9}}
    row |= {"host": {"median": 0.3}, "kernel_bytes_per_second": 9, "kernel_copy_bytes_per_second": 10}
    rows = [
        row | {"implementation": "ours", "peer": False, "kernels": {"median": 2}},
        row | {"implementation": "F.cross_entropy-compiled", "peer": True, "kernels": {"median": 3}},
    ]
    (report := tmp_path / "bench.json").write_text(json.dumps({"results": rows}))
    said = "ours, 8 x 9: 2 ms of kernels and 0.3 ms of host, 90% of a copy's rate; compiled PyTorch 3 ms"
    assert gpu.read_bench(report) == [said]
