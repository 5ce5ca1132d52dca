"""The suite under pytest."""

import re
from xml.etree import ElementTree

import pytest

import conformance
from tests.conftest import ROOT

SUITE = ["-m", "pytest", "--pyargs", "conformance.suite", "--xent-level=quick", "--xent-world-sizes=2", "-q"]
FAULTY = f"{ROOT}/tests/corpus/losses/faulty/__init__.py:smoothing_over_the_local_shard"


@pytest.mark.slow
def test_the_same_seed_gives_the_same_results_under_pytest(python, tmp_path):
    k = "smoothing or classic"
    first, second = (conformance.check(FAULTY, level="quick", world_sizes=[2], k=k, seed=4) for _ in range(2))
    assert first.to_dict() == second.to_dict()
    lines = sorted(failure.message.splitlines()[0] for failure in first.failures)
    assert lines
    selected = ["-k", " or ".join(run.case for run in first.runs)]
    done = python(*SUITE, f"--xent-impl={FAULTY}", "--xent-seed=4", *selected, "-n2", "--junitxml=r.xml", cwd=tmp_path)
    failures = "\n".join(node.text for node in ElementTree.parse(tmp_path / "r.xml").iter("failure"))
    assert done.returncode == 1
    assert done.stdout.count("FAILED loss") == 1
    tests = list(ElementTree.parse(tmp_path / "r.xml").iter("testcase"))
    assert {test.get("classname") for test in tests} == {"smoothing_over_the_local_shard"}
    assert "property" not in (tmp_path / "r.xml").read_text()
    assert sorted(re.findall(r"FAILED .*\n  (.*)", failures)) == lines


@pytest.mark.slow
def test_a_baseline_gates_under_pytest(python, tmp_path):
    entry = 'format = 1\n[[known]]\nimplementation = "bad_ids_pass"\ncheck = "{}"\ncases = "*{}*"\nreason = "Known"\n'
    (tmp_path / "known.toml").write_text(
        entry.format("bad_target", "at_the_end") + entry[11:].format("loss", "classic")
    )
    impl = f"--xent-impl={ROOT}/tests/corpus/losses/faulty/__init__.py:bad_ids_pass"
    done = python(
        *SUITE, impl, "--xent-baseline=known.toml", "-k", "at_the_end or w2-fp32-classic or ties", cwd=tmp_path
    )
    assert "1 failed, 1 passed" in done.stdout
    assert ("1 xfailed" in done.stdout, "XPASSED loss" in done.stdout) == (True, True)
