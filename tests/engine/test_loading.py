"""That the code which is judged is the code that was meant, and that loading it harms nothing."""

import functools
import importlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import conformance
from conformance.engine.loading import resolving
from tests.corpus.losses.faulty import FAULTS
from tests.corpus.losses.gathered import gathered
from tests.subjects import loaded

ONE_CASE = {"k": "w2-fp32-flat and not tail", "world_sizes": [2]}
LOSS = """
from tests.corpus.losses.gathered import gathered
FACTOR = {}
def scaled(loss):
    return loss * FACTOR
"""
ADAPTER = """
import conformance, myloss
@conformance.adapter()
def loss(logits, target, shard):
    return myloss.scaled(myloss.gathered(logits, target, shard))
"""


def project(folder, factor):
    folder.mkdir(exist_ok=True)
    (folder / "myloss.py").write_text(LOSS.format(factor))
    (folder / "adapter.py").write_text(ADAPTER)
    return folder / "adapter.py"


def test_each_file_gets_its_own_neighbours_and_not_what_is_installed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(project(tmp_path / "installed", 1).parent)
    report = conformance.check(project(tmp_path / "old", 1), project(tmp_path / "new", 2), **ONE_CASE)
    assert {failure.implementation for failure in report.failures} == {f"{tmp_path}/new/adapter.py:loss"}


def test_an_edit_between_two_checks_is_seen(tmp_path):
    assert conformance.check(project(tmp_path, 1), **ONE_CASE).ok
    assert not conformance.check(project(tmp_path, 2), **ONE_CASE).ok


@pytest.fixture
def imported(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(project(tmp_path, 1).parent)
    yield importlib.import_module("adapter")
    del sys.modules["adapter"], sys.modules["myloss"]


@pytest.mark.parametrize(("name", "value"), [("FACTOR", 2), ("scaled", lambda loss: 2 * loss)])
def test_a_monkeypatch_reaches_the_ranks(imported, monkeypatch, name, value):
    monkeypatch.setattr(imported.myloss, name, value)
    report = conformance.check(imported.loss, **ONE_CASE)
    assert report.exit_code == 1
    assert f"the ranks were given the caller's myloss.{name}" in str(report)


def test_a_patch_that_wraps_what_it_replaces_reaches_them_too(imported, monkeypatch):
    old = imported.myloss.scaled
    monkeypatch.setattr(imported.myloss, "scaled", functools.wraps(old)(lambda loss: 2 * old(loss)))
    assert conformance.check(imported.loss, **ONE_CASE).exit_code == 1


@pytest.mark.parametrize(
    "more",
    [
        "SEVERAL = [conformance.adapter(name='lost')(loss.function)]",
        "@torch.compiler.disable\n@conformance.adapter()\ndef lost(*given): ...",
        "for _ in range(2):\n    lost = conformance.adapter(name='lost')(loss.function)",
    ],
)
def test_a_file_may_not_hide_an_adapter(command, tmp_path, more):
    project(tmp_path, 1).write_text(f"import torch{ADAPTER}{more}")
    code, output = command("check", tmp_path / "adapter.py")
    assert code == 2
    assert "would not be checked: lost." in output


@pytest.mark.slow
def test_pytest_does_not_take_a_second_file_of_adapters_for_tests(python, tmp_path):
    arguments = ["--pyargs", "conformance.suite", "-kw1-fp32-classic", "--xent-impl", "impls-vocab"]
    done = python("-m", "pytest", *arguments, project(tmp_path, 2))
    assert done.returncode == 2
    assert "adapter.py has no tests" in done.stdout


@pytest.mark.parametrize("words", [["check", "--json"], ["replay", "impls-vocab", "vocab-w1-fp32-flat", "--script"]])
def test_an_adapters_file_is_not_overwritten(command, tmp_path, words):
    code, output = command(*words, project(tmp_path, 1))
    assert (code, (tmp_path / "adapter.py").read_text()) == (2, ADAPTER)
    assert "was left alone" in output


def test_code_that_was_edited_since_its_import_is_not_judged_in_its_place(imported, tmp_path):
    (tmp_path / "myloss.py").write_text(LOSS.format(1).replace("loss * FACTOR", "loss / FACTOR"))
    with pytest.raises(conformance.UsageError, match=r"myloss\.scaled of loss differs from a fresh import"):
        conformance.check(imported.loss, **ONE_CASE)


def test_a_split_rule_works_without_its_file_being_imported_here(tmp_path):
    rule = "def last_is_larger(total, ranks):\n    return [1] * (ranks - 1) + [total - ranks + 1]\n"
    adapter = ADAPTER.replace(
        "@conformance.adapter()", f"{rule}@conformance.adapter(supports='uneven', split=last_is_larger)"
    )
    project(tmp_path, 1).write_text(adapter)
    assert conformance.check(tmp_path / "adapter.py", k="w2-fp32-uneven", world_sizes=[2]).ok
    assert "myloss" not in sys.modules


@pytest.mark.parametrize(
    ("source", "words"),
    [("import time\ntime.sleep(600)", "had not finished after 1 s"), ("import os\nos._exit(0)", "ended the process")],
)
def test_an_import_that_never_returns_exits_2(command, tmp_path, monkeypatch, source, words):
    monkeypatch.setattr(resolving, "import_timeout", lambda timeout: timeout)
    (tmp_path / "stuck.py").write_text(source)
    code, output = command("check", tmp_path / "stuck.py", "--timeout=1")
    assert code == 2
    assert words in output


def test_four_threads_get_their_own_verdicts():
    adapters = [gathered, FAULTS["no_log_sum"][0], "impls-vocab", "tests.corpus.losses.faulty:local_maximum"]
    with ThreadPoolExecutor(4) as threads:
        reports = threads.map(lambda each: conformance.check(each, level="quick", world_sizes=[2], k="scale"), adapters)
    assert [report.exit_code for report in reports] == [0, 1, 0, 1]


@pytest.mark.slow
def test_a_forked_child_that_lives_on_does_not_hold_up_the_exit(python):
    script = """
import conformance, os, sys
assert conformance.check("impls-vocab", k="w1-fp32-classic").ok
reading, writing = os.pipe()
if os.fork() == 0:
    os.close(writing)
    os.read(reading, 1)  # until the parent has gone
    os._exit(0)
"""
    assert python("-c", script).returncode == 0


def test_a_child_that_leaves_the_process_group_is_ended(tmp_path):
    @conformance.adapter()
    def loss(logits, target, shard):
        started = subprocess.run(
            ["setsid", "sh", "-c", "sleep 600 > /dev/null & echo $!"], stdout=subprocess.PIPE, check=True
        )
        (tmp_path / started.stdout.decode().strip()).touch()
        return gathered(logits, target, shard)

    assert conformance.check(loss, **ONE_CASE).ok
    assert len(pids := os.listdir(tmp_path)) == 2
    assert not [pid for pid in pids if Path("/proc", pid).exists()]


def test_a_file_whose_name_starts_as_the_suites_is_not_imported_by_the_runner(tmp_path, monkeypatch):
    (tmp_path / "conformance.d").mkdir()
    source = "import conformance\nmine = conformance.adapter()(lambda logits, target, shard: None)"
    (tmp_path / "conformance.d/only_in_a_child.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    assert loaded("conformance.d/only_in_a_child.py").name == "mine"
    assert "only_in_a_child" not in sys.modules
