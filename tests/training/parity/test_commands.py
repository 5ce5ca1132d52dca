"""Real commands, from the shell to the reports: how the recorder gets in, and what a command leaves behind."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

import conformance
from tests.conftest import ROOT
from tests.training.parity.conftest import cold, failures

CONFORMANCE = [sys.executable, "-m", "conformance"]
STUBBORN = "trap '' INT TERM; setsid sleep 1000 & echo $$ $! > {pids}; sleep 1000"  # and one leaves its session


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def alive(pids):
    return [pid for pid in pids.read_text().split() if Path("/proc", pid).exists()]


@pytest.mark.slow
def test_the_readmes_example_gives_the_verdict_that_it_shows(command):
    readme = (ROOT / "README.md").read_text()
    line, shown = re.search(r"```sh\nconformance (parity .*?)```.*?```\n(FAILED.*?)```", readme, re.DOTALL).groups()
    code, output = command(*shlex.split(line.replace("\\\n", " ")))
    assert code == 1, output
    for expected in shown.splitlines():  # the weights are not seeded, so the sizes of errors vary
        assert expected in output or "x the tolerance" in expected, output
    assert "reference, measuring the tolerance: step 5\ncandidate: starting\n" in output
    assert output.index("$XENT_RUN_DIR") < output.index("reference: starting")


@pytest.mark.slow
def test_a_script_needs_only_torch_and_keeps_its_own_sitecustomize(scripts, tmp_path, monkeypatch):
    hidden = "conformance", "impls", "numpy", "safetensors", "rich", "pytest"
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({hidden}))\n")
    is_hidden = f"! {sys.executable} -c 'import rich'"
    candidate = f"export PYTHONPATH=$PYTHONPATH:{tmp_path} && {is_hidden} && {cold('FSDP')}"
    report = conformance.parity(scripts.recording("Script "), candidate, steps=2)
    assert report.ok, str(report)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Compiled", "CompiledLayers", "CompiledFunction"])
def test_a_compiled_script_passes(name, scripts):
    start = cold if name == "Compiled" else scripts.command  # only a cold start has the recorder on before the compiler
    report = conformance.parity(scripts.recording("Script layers=1"), start(f"{name} layers=1"), steps=2)
    assert report.ok, str(report)


@pytest.mark.slow
def test_a_hang_fails_and_leaves_no_process(scripts, tmp_path):
    pids = tmp_path / "pids"
    hangs = f"{scripts.command('Script steps=1')}; {STUBBORN.format(pids=pids)}"
    (hang,) = failures(conformance.parity(scripts.recording("Script "), hangs, timeout=8), "completes")
    assert "after 1 step(s), the command took no step for 8 s" in hang.message
    assert hang.kinds == ("hang",)
    assert len(pids.read_text().split()) == 2
    assert not alive(pids)


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_an_ended_recording_leaves_no_process_and_no_file(how, tmp_path):
    pids, home = tmp_path / "pids", tmp_path / "home"
    home.mkdir()
    with subprocess.Popen([*CONFORMANCE, "record", home / "golden", STUBBORN.format(pids=pids)], cwd=ROOT) as runner:
        wait_until(lambda: pids.exists() and pids.read_text())
        runner.send_signal(how)
    assert runner.returncode != 0
    wait_until(lambda: not alive(pids) and not list(home.iterdir()))


def test_a_pipe_does_not_hide_a_crash_after_the_last_step(scripts):
    crashes = f"({scripts.command('Script steps=2')}; exit 1) | cat"
    assert failures(conformance.parity(scripts.recording("Script steps=2"), crashes), "completes")


def test_each_run_gets_a_new_empty_folder(scripts, tmp_path):
    seen = tmp_path / "seen"
    script = f'test -z "$(ls -A $XENT_RUN_DIR)" && echo $XENT_RUN_DIR >> {seen} && touch $XENT_RUN_DIR/log && '
    assert conformance.parity(*[script + scripts.command("Script")] * 2, steps=2).ok
    folders = seen.read_text().split()
    assert len(set(folders)) == 3
    assert not any(map(os.path.exists, folders))


def test_a_commands_text_and_output_stay_text_in_every_report(scripts, command, tmp_path):
    text = "<script>[bold]`x`</script> é"
    candidate = f"printf '%s\\033[2J\\377' '{text}'; exit 3"
    paths = {kind: tmp_path / kind for kind in ("json", "junit", "markdown", "html")}
    flags = [f"--{kind}={path}" for kind, path in paths.items()]
    code, output = command("parity", scripts.recording("Script "), candidate, *flags)
    assert code == 1
    assert "the command exited with code 3" in output
    assert f"| {text}" in output
    assert "\033" not in output
    report = json.loads(paths["json"].read_text())
    assert shlex.split(report["cases"][0]["replay"])[3] == report["environment"]["candidate"] == candidate
    assert text in "".join(ElementTree.parse(paths["junit"]).getroot().itertext())
    assert "<script>" not in paths["html"].read_text()
    assert "<script>" not in re.sub(r"(?s)```text.*?\n```", "", paths["markdown"].read_text())


def test_the_reports_have_the_module_and_a_map_of_steps_by_layers(scripts, command, tmp_path):
    candidate = scripts.command("Planted where=layers.1.mlp.0 how=weight")
    flags = f"--json={tmp_path / 'json'}", f"--html={tmp_path / 'html'}"
    assert command("parity", scripts.recording("Script "), candidate, *flags)[0] == 1
    report = json.loads((tmp_path / "json").read_text())
    assert {result.get("module") for result in report["results"]} == {None, "layers.1.mlp.0"}
    unclipped = report["cases"][2]["layers"]["gradient"]
    assert [name for name, share in unclipped.items() if share > 1] == ["layers.1.mlp.0.weight"]
    table = (tmp_path / "html").read_text().partition('<table class="layers"')[2]
    steps = [f"step {number}" for number in range(1, 6)]
    rows = ["gradient", *steps, "embedding", "layers.0", "layers.1 ◀ layers.1.mlp.0", "norm", "head", "update"]
    assert re.findall("<th>(.*?)</th>", table)[: len(rows)] == rows
    assert table.count("<i ") == 2 * 5 * len(unclipped)


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (["a", "b", "--steps=0"], "steps must be a whole number of 1 or more"),
        (["a", "b", "--logged=loss"], "has 0 groups"),
        (["a", "b", "--logged=("], "is not a regular expression"),
        (["a", " "], "the candidate must be a line for the shell"),
        (["a", "tests"], "Only the reference, which comes first, can be a recording"),
        (["tests", "b"], "tests is not a recording"),
        (["golden/", "b"], "golden is not a recording"),
        (["no-such-program", "b"], "not found"),
    ],
)
def test_bad_input_names_its_cause(words, error, command):
    code, output = command("parity", *words)
    assert code == 2
    assert error in output
