"""``.ci/gpu``, with stand-ins for its jobs: what makes one fail, and what it leaves behind."""

import importlib.machinery
import itertools
import json
import pkgutil
import sys
import time
import types
import zipfile
from pathlib import Path

import pytest

import conformance
from conformance import adapters
from conformance.cli.parser import parser
from conformance.core.settings import Settings
from conformance.engine.problems import Unsupported
from impls.kernels.options import DIVERGENCES
from impls.kernels.top_k_interface import KINDS
from tests.subjects import planned

SCRIPT = Path(__file__).parents[2] / ".ci" / "gpu"
gpu = types.ModuleType("gpu")
gpu.__file__ = str(SCRIPT)
importlib.machinery.SourceFileLoader("gpu", str(SCRIPT)).exec_module(gpu)


# What the plan allows on a GPU, in seconds. These are estimates: compiling a loss's kernels and running its cases, and
# starting the ranks again after a device assert.
FOR_A_LOSS, FOR_A_RESTART = 30, 10
TARGETS = {entry.name: entry.target for entry in adapters.BUILT_IN}


def stages_for(gpus):
    return [stage for stages in gpu.plan(gpus).values() for stage in stages]


def jobs_for(gpus):
    return [job for stage in stages_for(gpus) for job in stage.jobs]


def parsed(job):
    return parser().parse_args([*job.words[1:], job.report])


def checked_by(jobs, backend=None):
    """The names of the adapters that these jobs check."""
    checks = [parsed(job) for job in jobs if job.words[:2] == ["conformance", "check"]]
    return [name for check in checks if backend in (None, check.backend) for name in check.implementations]


def adapter_of(name):
    return pkgutil.resolve_name(TARGETS.get(name, name))


@pytest.mark.parametrize("gpus", [0, 1, 8])
def test_each_part_fits_ten_minutes_and_its_commands_parse(gpus):
    assert max(stage.deadline for stage in stages_for(gpus)) + gpu.GRACE + 30 < 600
    assert len({job.name for job in jobs_for(gpus)}) == len(jobs_for(gpus))
    for job in jobs_for(gpus):
        if job.words[0] == "conformance":
            assert parsed(job).device == ("cuda" if gpus else "cpu")


def restarts_of(adapter, arguments):
    """Count the cases that pass a bad class id."""
    select = f"({arguments.k or 'w'}) and (bad_target or compiled)"
    count = 0
    for problem in planned(adapter).problems(Settings("quick", (int(arguments.world_sizes),), select=select)):
        try:
            planned(adapter).fit(problem)
        except Unsupported:
            continue
        count += 1
    return count


@pytest.mark.slow
@pytest.mark.parametrize("gpus", [1, 2])
def test_each_part_has_time_for_a_restart_after_every_bad_class_id(gpus):
    for stage in stages_for(gpus):
        seconds = {}
        for job in stage.jobs:
            restarts = [restarts_of(adapter_of(name), parsed(job)) for name in checked_by([job])]
            queue = job.name if job.shares_gpus else "those that take turns"
            seconds[queue] = seconds.get(queue, 0) + FOR_A_LOSS * len(restarts) + FOR_A_RESTART * sum(restarts)
        assert max(seconds.values()) < stage.deadline, seconds


def test_what_is_timed_has_its_gpu_to_itself_and_so_has_nccl_between_gpus():
    for stage in stages_for(2):
        for job in stage.jobs:
            is_timed = job.words[:2] == ["conformance", "bench"]
            assert not (is_timed and len(stage.jobs) > 1)
            assert not (job.shares_gpus and (is_timed or "--backend=nccl" in job.words))


@pytest.mark.parametrize("gpus", [1, 2])
def test_every_adapter_of_ours_that_a_gpu_can_run_is_checked(gpus):
    shared = checked_by(jobs_for(gpus), "gloo")
    on_nccl = [adapter_of(name).function for name in checked_by(jobs_for(gpus), "nccl")]
    for name in (name for name in TARGETS if name.startswith("impls-") and "cuda" in adapter_of(name).devices):
        assert name in shared or name.endswith("-triton"), name
        if not name.endswith("-torch") and f"{name}-triton" not in TARGETS:
            assert adapter_of(name).function in on_nccl, name


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_every_divergence_is_checked_plain_fused_and_on_a_top_k(backend):
    checked = {
        (
            each.conventions["top_k"] if each.operation == "top_k_distillation" else each.head,
            each.conventions["divergence"],
        )
        for each in map(adapter_of, checked_by(jobs_for(1), backend))
        if isinstance(each, conformance.Adapter) and each.operation.endswith("distillation")
    }
    assert checked == set(itertools.product(["logits", "linear", *KINDS], DIVERGENCES))


def test_the_candidates_are_checked_and_timed_at_a_real_size():
    words = [set(job.words) for job in jobs_for(1)]
    assert any({"impls-linear-log-probs", "--candidates=64", "--shapes=8192x128256"} <= each for each in words)
    assert any(str(gpu.ROOT / "tests/impls/test_gpu_sizes.py") in each for each in words)


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Make a job that runs ``code``, with ``report`` for the file that it should write."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(gpu, "PYTHON", sys.executable)

    def make(code, read, report="job.json"):
        (tmp_path / "stand_in.py").write_text(
            f"import pathlib, sys, time\nreport = pathlib.Path(sys.argv[1])\n{code}\n"
        )
        return gpu.Job(["stand_in"], report, read)

    return make


def outcome_of(job, folder, seconds=60):
    passed, lines = gpu.run(job, folder, folder / gpu.LOG, time.monotonic() + seconds)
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
def test_a_job_passes_only_if_its_report_shows_what_it_is_for(tmp_path, stand_in, code, read, passes, words):
    passed, said = outcome_of(stand_in(code, read), tmp_path)
    assert (passed, words in said) == (passes, True), said


def test_a_job_that_runs_out_of_time_fails_and_leaves_its_output(tmp_path, stand_in):
    code = writing(check_report(2)) + "; print('so far'); time.sleep(600)"
    passed, said = outcome_of(stand_in(code, gpu.read_check), tmp_path, seconds=1.5)
    assert (passed, "OUT OF TIME" in said) == (False, True), said
    assert "[job] so far\n" in (tmp_path / gpu.LOG).read_text()


@pytest.mark.parametrize("name", ["summary.txt", "log.txt", "tiles.json", "checks.zip", "bench-fused.json"])
def test_a_file_that_it_did_not_write_stops_it_and_stays(name, tmp_path, monkeypatch):
    (tmp_path / name).write_text("mine")
    monkeypatch.setattr(sys, "argv", ["gpu", str(tmp_path)])
    monkeypatch.setattr(gpu, "PYTHON", "false")  # so that it never gets as far as a part
    monkeypatch.setenv("PYTHONPATH", "")
    assert gpu.main() == 2
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {name: "mine"}


def test_parts_that_run_one_after_another_share_at_most_eight_files(tmp_path, stand_in):
    folder = gpu.Folder(tmp_path / "results")
    reports = [job.report for job in jobs_for(1)]
    for _ in range(2):
        assert not folder.foreign_files()
        folder.start()
        for name in reports:
            (tmp_path / name).write_text(str(time.monotonic()))
            assert folder.keep(tmp_path / name)
    assert len(list(folder.path.iterdir())) <= 8
    assert len(zipfile.ZipFile(folder.path / gpu.ARCHIVE).namelist()) == 2 * (len(reports) - 1 - len(gpu.BENCHMARKS))

    (folder.path / gpu.TILES).write_text("edited")
    job = stand_in(writing('{"tuned_on": "a test"}'), gpu.read_tiles, gpu.TILES)
    assert gpu.run_part([gpu.Stage(60, [job])], folder) == ["tiles"]
    assert (folder.path / gpu.TILES).read_text() == "edited"


def test_the_summary_gives_a_gpus_kernels_against_the_copys_and_compiled_pytorchs(tmp_path):
    row = {"computes": "cross_entropy", "tokens": 8, "vocab": 9, "softcap": None, "width": None, "total": {"median": 9}}
    row |= {"extra_bytes": 2**21}
    row |= {"host": {"median": 0.3}, "kernel_bytes_per_second": 9, "kernel_copy_bytes_per_second": 10}
    rows = [
        row | {"implementation": "ours", "peer": False, "kernels": {"median": 2}},
        row | {"implementation": "F.cross_entropy-compiled", "peer": True, "kernels": {"median": 3}},
    ]
    (report := tmp_path / "bench.json").write_text(json.dumps({"results": rows}))
    said = "ours, 8 x 9: 2 ms of kernels and 0.3 ms of host, 90% of a copy's rate, 2 extra MiB; compiled PyTorch 3 ms"
    assert gpu.read_bench(report) == [said]
