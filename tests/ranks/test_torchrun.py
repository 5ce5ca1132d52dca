import json

import pytest

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


@pytest.fixture
def launch(python, tmp_path):
    def run(*words):
        flags = [
            "--level=quick",
            "-k",
            "bf16-unit_scale or classic or scale_30 or bad_target",
            f"--json={tmp_path}/r.json",
        ]
        done = python(*TORCHRUN, "-m", "conformance", "check", *words, *flags)
        return done, json.loads((tmp_path / "r.json").read_text())

    return run


@pytest.mark.slow
def test_right_losses_pass_on_the_launchers_ranks(launch):
    done, report = launch("impls-vocab", "impls-mesh")
    assert (done.returncode, done.stdout.count("CONFORMS"), report["ok"]) == (0, 1, True), done.stderr
    assert {result["world_size"] for result in report["results"]} == {1, 2}


@pytest.mark.slow
def test_a_failure_fails_the_job_and_a_hang_ends_it_with_a_report(launch):
    broken = "tests/corpus/losses/broken.py"
    done, report = launch(f"{broken}:raises", f"{broken}:hangs_and_ignores_sigterm", "--timeout=2")
    first = {r["implementation"]: r["message"] for r in reversed(report["results"]) if r["status"] == "failed"}
    assert (done.returncode, report["complete"]) == (1, False)
    assert "rank 1 raised in forward: KeyError" in first["raises"]
    assert "in hangs_and_ignores_sigterm" in first["hangs_and_ignores_sigterm"]
