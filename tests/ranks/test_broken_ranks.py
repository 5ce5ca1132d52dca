import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import conformance
from tests.conftest import ROOT
from tests.corpus.losses import broken
from tests.corpus.losses.gathered import gathered

pytestmark = pytest.mark.slow

TWO_CASES = {"level": "quick", "world_sizes": [2], "k": "fp32-unit_scale or bf16-unit_scale"}


def completions(report):
    return [result for result in report.results if result.check == "completes"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("raises", ["rank 1 raised in forward: KeyError: 'the first cause'", "in raises"]),
        ("exits_quietly", ["rank 1 exited with code 0"]),
        ("calls_sys_exit", ["rank 1 raised in forward: SystemExit"]),
        ("segfaults", ["rank 1 was killed by SIGSEGV", "in segfaults"]),
        ("is_killed", ["rank 1 was killed by SIGKILL"]),
        ("dies_and_leaves_a_child", ["rank 1 exited with code 3"]),
        ("runs_out_of_memory", ["rank 1 raised", "allocate"]),
        ("floods_and_dies", ["rank 1 exited with code 1", "last words"]),
        ("destroys_the_group", ["rank 1 destroyed the process group"]),
        ("changes_the_default_dtype", ["rank 1 left global state changed: the default dtype"]),
        ("turns_grad_mode_off", ["rank 1 left global state changed: grad mode"]),
        ("reseeds", ["rank 1 left global state changed: the RNG"]),
    ],
)
def test_a_broken_rank_fails_its_case_with_the_first_cause_and_no_time_out(name, words):
    # The time-out is longer than the test run, so nothing here is found by waiting.
    first, second = completions(conformance.check(getattr(broken, name), timeout=3600, **TWO_CASES))
    assert (first.status, second.status) == ("failed", "passed")
    assert all(word in first.message for word in words), first.message
    assert len(first.message) < 3000


@pytest.mark.parametrize("name", ["hangs_and_ignores_sigterm", "floods_forever"])
def test_a_hang_shows_each_ranks_stack_and_the_run_goes_on(name):
    k = "bf16-unit_scale or (scale_30 and not candidates)"  # bf16, fp32, bf16
    first, hung, last = completions(conformance.check(getattr(broken, name), timeout=1.5, **TWO_CASES | {"k": k}))
    assert (first.status, hung.status, last.status) == ("passed", "failed", "passed")
    stuck, waiting = hung.message.split("rank 0: waiting for the others in all_reduce")
    assert "rank 1: stuck" in stuck
    assert f"in {name}" in stuck
    assert "gathered.py" in waiting


@pytest.mark.parametrize(("name", "tries"), [("hangs_and_ignores_sigterm", 3), ("exits_quietly", 10)])
def test_a_loss_that_always_breaks_is_given_up_on(name, tries):
    report = conformance.check(getattr(broken, name), level="quick", world_sizes=[2, 3], k="fp32", timeout=0.4)
    results = completions(report)
    assert [sum(r.status == "failed" for r in results if r.world_size == size) for size in (2, 3)] == [tries, 1]
    assert {r.message[:7] for r in results if r.status == "skipped"} == {"not run"}
    assert not [result for result in results if result.status == "passed"]


@pytest.mark.parametrize(("name", "timeout"), [("compiles_slowly", 1.5), ("prints_a_lot", 60)])
def test_a_slow_first_call_or_much_output_is_no_fault(name, timeout):
    assert conformance.check(getattr(broken, name), timeout=timeout, **TWO_CASES).ok


def test_an_interpreted_kernel_gets_more_time():
    @conformance.adapter(cpu_env={"TRITON_INTERPRET": "1"})
    def slow(logits, target, shard):
        time.sleep(1.6)
        return gathered(logits, target, shard)

    assert conformance.check(slow, timeout=1.5, device="cpu", **TWO_CASES).ok


def test_a_failing_setup_is_named_and_is_no_refusal():
    report = conformance.check(broken.setup_fails, timeout=3600, **TWO_CASES | {"k": "int32 or at_the_end"})
    assert [result.status for result in report.results] == ["failed"] * 2
    assert "rank 1 raised in setup: OSError: no licence server" in report.results[0].message


def test_an_import_that_fails_only_on_a_rank_is_named(tmp_path):
    (tmp_path / "picky.py").write_text(
        "import os\nfrom tests.corpus.losses.gathered import gathered\n"
        "if os.environ.get('RANK') == '1':\n    import not_on_this_node\n"
    )
    report = conformance.check(tmp_path / "picky.py", **TWO_CASES)
    assert "rank 1 raised in import: ModuleNotFoundError" in report.failures[0].message


def test_setup_runs_once_for_each_group_and_tears_down(tmp_path):
    def setup(shard):
        with open(tmp_path / str(os.getpid()), "a") as log:
            log.write(f"up {shard.world_size}, ")
            yield
            log.write("down")

    two_of_each_group = TWO_CASES | {"k": "classic or fp32-per_token"}
    assert conformance.check(conformance.adapter(setup=setup)(gathered), **two_of_each_group).ok
    assert sorted(log.read_text() for log in tmp_path.iterdir()) == ["up 1, down"] * 2 + ["up 2, down"] * 2


def test_ranks_listen_on_loopback_only():
    @conformance.adapter()
    def inspects_its_sockets(logits, target, shard):
        mine = {os.path.realpath(f"/proc/self/fd/{fd}").rpartition("socket:")[2] for fd in os.listdir("/proc/self/fd")}
        rows = [
            line.split() for table in ("tcp", "tcp6") for line in Path(f"/proc/net/{table}").read_text().splitlines()
        ]
        listening = {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"[{row[9]}]" in mine}
        assert listening in ({"0100007F"}, {"00000000000000000000000001000000"}), listening
        return gathered(logits, target, shard)

    report = conformance.check(inspects_its_sockets, **TWO_CASES)
    assert report.ok, str(report)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_signals_leave_no_rank_running_and_runs_at_once_do_not_collide(tmp_path):
    runs = {}
    for sent in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        pids, report = tmp_path / f"{sent.name}.pids", tmp_path / f"{sent.name}.json"
        words = [
            "check",
            "tests/corpus/losses/broken.py:hangs_and_ignores_sigterm",
            "--world-sizes=2",
            f"--json={report}",
        ]
        words += ["-k", "bf16-unit_scale or scale_30"]
        process = subprocess.Popen(
            [sys.executable, "-m", "conformance", *words],
            cwd=ROOT,
            env=os.environ | {"PID_FILE": str(pids)},
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
        )
        runs[sent] = process, pids, report
    try:
        for sent, (process, pids, report) in runs.items():
            wait_until(lambda pids=pids: pids.exists() and pids.read_text().endswith("\n"))
            process.send_signal(sent)
            assert process.wait(60) == (-sent if sent == signal.SIGKILL else 2)
            wait_until(lambda pids=pids: not any(map(running, pids.read_text().split())))
            if sent != signal.SIGKILL:
                written = json.loads(report.read_text())
                assert (written["complete"], written["ok"]) == (False, False)
                assert {result["status"] for result in written["results"]} == {"passed"}
    finally:
        for process, _, _ in runs.values():
            process.kill()


def asserting_on_bad_ids(logits, target, shard):
    """As a rank dies under NCCL's watchdog: the cause, then two long backtraces."""
    if (target >= shard.total).any():
        print(
            "CUDA error: device-side assert triggered", *[f"frame #{n}: c10d::Watchdog" for n in range(200)], sep="\n"
        )
        sys.stdout.flush()
        os._exit(134)
    return gathered(logits, target, shard)


def test_a_device_assert_on_a_bad_id_counts_as_raising():
    report = conformance.check(conformance.adapter()(asserting_on_bad_ids), **TWO_CASES | {"k": "at_the_end"})
    assert report.ok, str(report)


def test_a_fault_of_the_suite_is_not_blamed_on_the_loss_that_hides_it():
    @conformance.adapter(setup=lambda shard: delattr(sys.modules["conformance.core.torch_internals"], "reduction_of"))
    def loss(logits, target, shard):
        with contextlib.suppress(AttributeError):
            return gathered(logits, target, shard)

    with pytest.raises(conformance.UsageError, match=r"a fault of the suite on torch .* reading a collective"):
        conformance.check(loss, **TWO_CASES)


def test_a_private_api_that_has_moved_exits_2_at_start_up(python, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import torch.distributed as d\ndel d.ProcessGroup.unbox\n")
    words = ["-m", "conformance", "check", "impls-vocab", "-k", "w1-fp32-classic"]
    done = python(*words, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 2
    assert "a fault of the suite" in done.stdout
    assert "FAILED" not in done.stdout


def test_the_ranks_have_no_tf32_and_no_limit_on_recompiles(monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")

    @conformance.adapter()
    def loss(logits, target, shard):
        assert os.environ["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"] == "0"
        assert "NVIDIA_TF32_OVERRIDE" not in os.environ
        assert torch.get_float32_matmul_precision() == "highest"
        compiled = torch.compile(lambda x: x + 1, fullgraph=True, dynamic=False, backend="eager")
        with ThreadPoolExecutor(1) as other_thread:
            list(other_thread.map(compiled, map(torch.ones, range(12))))
        return gathered(logits, target, shard)

    report = conformance.check(loss, level="quick", k="w1-fp32-flat and not tail")
    assert report.ok, str(report)
