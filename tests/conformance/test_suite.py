"""The pytest door."""

import re
from xml.etree import ElementTree

import pytest

import conformance
from tests.conftest import ROOT

SUITE = ["-m", "pytest", "--pyargs", "conformance.suite", "--xent-level=quick", "--xent-world-sizes=2", "-q"]
FAULTY = f"{ROOT}/tests/losses/faulty.py:smoothing_over_the_local_shard"


def test_the_same_seed_gives_the_same_results_through_every_door(python, tmp_path):
    k = "smoothing or classic"
    first, second = (conformance.check(FAULTY, level="quick", world_sizes=[2], k=k, seed=4) for _ in range(2))
    assert first.to_dict() == second.to_dict()
    lines = sorted(failure.message.splitlines()[0] for failure in first.failures)
    assert lines
    for workers in ("-n0", "-n2"):
        selected = ["-k", " or ".join(run.case for run in first.runs)]
        done = python(
            *SUITE, f"--xent-impl={FAULTY}", "--xent-seed=4", *selected, workers, "--junitxml=r.xml", cwd=tmp_path
        )
        failures = "\n".join(node.text for node in ElementTree.parse(tmp_path / "r.xml").iter("failure"))
        assert done.returncode == 1
        assert sorted(re.findall(r"FAILED .*\n  (.*)", failures)) == lines


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--xent-impl=impls-vocab", "-k", "bias", "-n1"], "nothing was judged of impls-vocab"),
        (["--xent-backend=nccl", "--xent-world-sizes=64"], "nccl"),
    ],
)
def test_a_run_that_judged_nothing_is_no_pass(python, tmp_path, words, message):
    done = python(*SUITE, *words, cwd=tmp_path)
    assert (done.returncode, message in done.stdout) == (2, True), done.stdout


def test_a_baseline_gates_under_pytest(python, tmp_path):
    entry = 'format = 1\n[[known]]\nimplementation = "bad_ids_pass"\ncheck = "{}"\ncases = "*{}*"\nreason = "Known"\n'
    (tmp_path / "known.toml").write_text(
        entry.format("bad_target", "at_the_end") + entry[11:].format("loss", "classic")
    )
    impl = f"--xent-impl={ROOT}/tests/losses/faulty.py:bad_ids_pass"
    done = python(
        *SUITE, impl, "--xent-baseline=known.toml", "-k", "at_the_end or w2-fp32-classic or ties", cwd=tmp_path
    )
    assert "1 failed, 1 passed" in done.stdout
    assert ("1 xfailed" in done.stdout, "XPASSED loss" in done.stdout) == (True, True)
