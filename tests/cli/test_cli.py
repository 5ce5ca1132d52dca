import io
import json
import os
import re
import resource
import shlex

import pytest
import torch
from expecttest import assert_expected_inline
from rich.console import Console

import conformance
from conformance.report import terminal
from conformance.report.report import Report
from tests.conftest import ROOT
from tests.corpus.losses.reference.vocab import Vocab

FAULTY = "tests.corpus.losses.faulty"
QUICK = ["--level", "quick", "--world-sizes", "2", "--backend", "gloo"]


@pytest.mark.slow
def test_one_fault_prints_a_few_blocks_whose_command_replays_it(command, tmp_path):
    code, output = command(
        "check", f"{FAULTY}:first_column_missed", *QUICK, "--seed=3", "--json", tmp_path / "a/r.json"
    )
    report = json.loads((tmp_path / "a/r.json").read_text(), parse_constant=pytest.fail)
    assert code == 1
    assert sum(result["status"] == "failed" for result in report["results"]) > 100
    assert 2 <= output.count("FAILED") <= 4
    assert "\x1b" not in output
    assert (report["schema"], report["environment"]["seed"]) == (1, 3)
    assert report["environment"]["worlds"] == [{"world_size": 2, "backend": "gloo", "device": "cpu"}]
    assert {"implementation", "case", "world_size", "check", "status", "message"} <= set(report["results"][0])

    worst, replay = re.search(r"FAILED loss.*\n(.*)\n(?:.*\n)*?  conformance (replay .*)", output).groups()
    code, again = command(*shlex.split(replay))
    assert (code, worst in again) == (1, True)


def test_the_report_of_a_failure(command):
    _, output = command("check", f"{FAULTY}:first_column_missed", *QUICK, "-k", "edge_targets")
    assert_expected_inline(
        output[output.index("FAILED gradient") :],
        """\
FAILED gradient  first_column_missed  vocab-w2-fp32-edge_targets  [wrong]
  rank 1, gradient of the logits at token (3, 4), class 11, the first column of its shard: got 0, expected -0.550355 (3.2e+06 x the tolerance)
  330 of 770 elements are wrong, all at tokens whose target is a shard's first column
  2 cases fail this way, at world size 2
  conformance replay tests.corpus.losses.faulty:first_column_missed vocab-w2-fp32-edge_targets --backend gloo

DOES NOT CONFORM: 8 passed, 4 failed (loss, gradient). By severity: 4 wrong. Left out: what -k 'edge_targets' does not select; the cases beyond level quick
""",  # noqa: E501
    )


def test_exit_first_goes_on_to_the_next_implementation():
    report = conformance.check(
        f"{FAULTY}:no_log_sum", "impls-vocab", k="unit_scale", world_sizes=2, level="quick", exit_first=True
    )
    assert [run.implementation for run in report.runs] == ["no_log_sum"] + ["impls-vocab"] * 4
    assert not report


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("check impls-vocabb", "did you mean 'impls-vocab'"),
        ("check nowhere.py", "there is no file nowhere.py"),
        ("check no.such.module:loss", "there is no module 'no.such.module'"),
        (f"check {FAULTY}:no_maximun", "did you mean 'no_maximum'"),
        (f"check {FAULTY}:FAULTS", "is not an adapter"),
        ("check tests/rank_pool.py", "has no adapters"),
        ("check --world-sizes 0", "between 1 and 64, got 0"),
        ("check --world-sizes 2,65", "between 1 and 64, got 65"),
        ("check --world-sizes two", "such as 1,2,4"),
        ("check --world-sizes 64 --backend nccl", "nccl"),
        ("check --timeout 0", "positive number of seconds"),
        ("check --seed -1", "seed"),
        ("check -k no_such_case", "selects no case"),
        ("check --json tests", "it is a folder"),
        ("check impls-vocab --world-sizes 1 -k no_grad", "no gradient was judged"),
        ("check impls-vocab --world-sizes 1 -k bias", "does not declare bias"),
        ("replay impls-vocab vocab-w2-fp32-clasic", "did you mean 'classic'"),
        ("replay impls-vocab vocab-w3of4-fp32-classic", "must divide"),
        ("replay impls-vocab mesh-w2-fp32-classic", "cases of impls-vocab start with vocab"),
    ],
)
def test_what_cannot_run_exits_2_and_says_why(command, words, message):
    code, output = command(*words.split())
    assert (code, message in output, "Traceback" in output) == (2, True, False), output


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import missing_library", "bad.py:1): ModuleNotFoundError"),
        ("raise SystemExit(0)", "SystemExit"),
        ("import conformance\nconformance.adapter('vocb')", "bad.py:2): layout has an unknown value 'vocb'"),
    ],
)
def test_a_file_that_does_not_import_exits_2(command, tmp_path, source, message):
    (tmp_path / "bad.py").write_text(source)
    code, output = command("check", tmp_path / "bad.py")
    assert (code, message in output) == (2, True), output


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_loss_for_missing_hardware_is_no_pass():
    report = conformance.check(conformance.adapter(devices="cuda")(lambda logits, target, shard: logits), k="classic")
    assert (report.exit_code, {result.status for result in report.results}) == (2, {"skipped"})


def test_files_and_functions_of_one_name_stay_apart(tmp_path):
    for folder, factor in (("good", 1), ("bad", 2)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "json.py").write_text(
            "import conformance\nfrom tests.corpus.losses import gathered\n@conformance.adapter()\n"
            f"def loss(*arguments):\n    return {factor} * gathered.gathered(*arguments)\n"
        )
    report = conformance.check(tmp_path / "good/json.py", tmp_path / "bad/json.py", k="w1-fp32-classic")
    assert {failure.implementation for failure in report.failures} == {f"{tmp_path}/bad/json.py:loss"}
    assert len(report.implementations) == 2


@pytest.mark.slow
def test_a_script_with_no_main_guard_can_check_its_own_adapter(python, tmp_path):
    (tmp_path / "script.py").write_text(
        "import conformance, impls\nprint('once')\n@conformance.adapter()\ndef mine(logits, target, shard):\n"
        "    return impls.sharded_cross_entropy(logits, target, shard.group)\n"
        "print(conformance.check(mine, k='classic', world_sizes=[2]).ok)\n"
    )
    assert python(tmp_path / "script.py").stdout == "once\nTrue\n"


def test_a_terminal_gets_a_bar_and_colour_but_no_escapes_from_the_loss():
    @conformance.adapter()
    def shouts(logits, target, shard):
        raise ValueError("[bold]\x1b[2J")

    report, stream = conformance.check(shouts, k="w1-fp32-classic"), io.StringIO()
    console = Console(file=stream, force_terminal=True, force_interactive=True, color_system="standard", _environ={})
    with terminal.progress(console, 1) as advance:
        advance(report.runs[0])
    terminal.show(report, console)
    assert all(piece in stream.getvalue() for piece in ("1/1", "\x1b[1;31mFAILED", "[bold]?[2J"))


def test_listing_and_the_plugin_import_no_torch(python):
    script = "import sys, conformance.plugin, conformance.cli as c; c.main(['list']); assert 'torch' not in sys.modules"
    done = python("-c", script)
    assert (done.returncode, "impls-vocab" in done.stdout) == (0, True), done.stderr


def test_the_example_adapters_conform(command):
    code, output = command("check", "examples/adapters.py", *QUICK, "-k", "classic or every_option")
    assert (code, output.count("at world size 1, 2")) == (0, 4), output


def test_an_interruption_before_the_first_case_still_writes_its_report(command, tmp_path):
    (tmp_path / "slow.py").write_text("raise KeyboardInterrupt")
    assert command("check", tmp_path / "slow.py", "--json", tmp_path / "r.json")[0] == 2
    assert json.loads((tmp_path / "r.json").read_text())["complete"] is False


def test_a_run_that_cannot_start_replaces_the_reports_of_the_last(command, tmp_path):
    flags = ["-k", "w1-fp32-classic", "--json", tmp_path / "r.json", "--junit", tmp_path / "r.xml"]
    assert command("check", "impls-vocab", *flags)[0] == 0
    assert command("check", "nowhere.py", *flags)[0] == 2
    assert json.loads((tmp_path / "r.json").read_text())["problems"] == ["there is no file nowhere.py"]
    assert 'errors="1"' in (tmp_path / "r.xml").read_text()


@pytest.mark.slow
def test_too_few_file_descriptors_get_a_message(python):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (20, 20))

    done = python("-m", "conformance", "check", "impls-vocab", "--world-sizes=8", "-k=classic", preexec_fn=limit)
    assert done.returncode == 2
    assert "ulimit -n" in done.stdout + done.stderr
    assert "Traceback" not in done.stdout + done.stderr


def test_compare_works_in_an_ascii_locale(python, tmp_path):
    stored = (ROOT / "tests/released/fixtures/report-1.json").read_text()
    (tmp_path / "old").write_text(stored)
    (tmp_path / "new").write_text(stored.replace("AMD EPYC", "\\u00c5"))
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    done = python("-m", "conformance", "compare", tmp_path / "old", tmp_path / "new", env=os.environ | ascii_only)
    assert done.stdout.startswith("cpu: AMD EPYC -> ?"), done.stderr


def test_when_all_pass_each_implementation_has_one_line(command):
    _, output = command("check", "impls-vocab", "impls-ppo", *QUICK, "-k", "fp32-unit_scale")
    assert [line.partition(":")[0] for line in output.splitlines() if line.startswith("impls")] == [
        "impls-vocab",
        "impls-ppo",
    ]
    assert "|" not in output
    assert "| non_mutation" in command("check", "impls-vocab", *QUICK, "-k", "fp32-unit_scale", "-v")[1]


def test_an_undeclared_ignore_index_is_pointed_out():
    report = conformance.check(Vocab.adapter(supports=()), k="undeclared_ignore", world_sizes=[2])
    assert report.ok
    assert 'it seems to ignore the target -100: declare supports={"ignore_index"}' in str(report)


def test_a_refused_command_line_leaves_no_green_report(command, tmp_path):
    Report(complete=True).write(tmp_path / "report.json")
    assert command("check", "--level=quik", "--json", tmp_path / "report.json")[0] == 2
    assert json.loads((tmp_path / "report.json").read_text())["problems"] == ["the command line was refused"]
