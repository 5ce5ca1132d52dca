"""No output replaces a file that the suite did not write."""

import os
import shutil
from pathlib import Path

import pytest

import conformance
from conformance.report.report import FORMS, Report, load

FIXTURES = Path(__file__).parents[1] / "released" / "fixtures"
MINE = '"""Run it with torchrun --standalone. It starts its own ranks."""\n'
FAILING = ["replay", "tests.corpus.losses.faulty:local_maximum", "vocab-w2-fp32-unit_scale"]
COMMANDS = {
    **{f"--{form}": (["check", "nosuch", f"--{form}"], "config.json") for form in FORMS},
    "a refused command line": (["check", "--level=quik", "--json"], "config.json"),
    "--script": ([*FAILING, "--script"], "train.py"),
    "--test": ([*FAILING, "--test"], "test_mine.py"),
    "bench --json": (["bench", "--tokens=1", "--vocab=2", "--world-sizes=1", "--no-peers", "--json"], "config.json"),
    "bench --plot": (["bench", "--tokens=1", "--vocab=2", "--world-sizes=1", "--no-peers", "--plot"], "logo.svg"),
    "bench --tune": (["bench", "--device=cpu", "--tune-seconds=0.01", "--tune"], "config.json"),
    "init": (["init", "impls:vocab_parallel_cross_entropy", "-o"], "mine.py"),
}


@pytest.mark.parametrize("through_a_link", [False, True])
@pytest.mark.parametrize("name", COMMANDS)
def test_a_users_file_is_refused_before_the_run(name, through_a_link, command, tmp_path):
    words, file = COMMANDS[name]
    mine = named = tmp_path / file
    mine.write_text(MINE)
    if through_a_link:
        named = tmp_path / f"link_{file}"
        named.symlink_to(mine)
    code, output = command(*words, named)
    assert (code, mine.read_text(), "rank(s)" in output) == (2, MINE, False)
    assert "was left alone" in output or "invalid choice" in output


@pytest.mark.parametrize("form", FORMS)
def test_a_report_replaces_an_empty_file_or_a_report_and_nothing_else(form, tmp_path):
    path, report = tmp_path / "out", load(FIXTURES / "report-3.json")
    path.touch()
    Report().write(path, form)
    report.write(path, form)
    assert "never_syncs" in path.read_text().replace("\\", "")
    path.write_text('{"schema": 1, "ok": true}')
    with pytest.raises(conformance.UsageError, match="left alone"):
        report.write(path, form)
    assert path.read_text() == '{"schema": 1, "ok": true}'


def test_a_report_with_the_users_notes_is_theirs(tmp_path):
    path = tmp_path / "summary.md"
    Report().write(path, "markdown")
    path.write_text(edited := path.read_text() + "Ask the kernels team.\n")
    with pytest.raises(conformance.UsageError, match="left alone"):
        Report().write(path, "markdown")
    assert path.read_text() == edited


def test_notes_that_start_with_a_pasted_report_are_the_users(tmp_path):
    path = tmp_path / "notes.md"
    path.write_text(notes := (FIXTURES / "summary-3.md").read_text() + "Ask the kernels team.\n")
    with pytest.raises(conformance.UsageError, match="left alone"):
        Report().write(path, "markdown")
    assert path.read_text() == notes


@pytest.mark.parametrize("name", ["report-1.json", "report-3.json", "summary-3.md"])
def test_a_report_of_an_earlier_release_is_replaced(name, tmp_path):
    path = Path(shutil.copy(FIXTURES / name, tmp_path))
    Report(problems=["the new one"]).write(path)
    assert load(path).problems == ["the new one"]


def test_a_refused_file_leaves_no_stale_report_beside_it(command, tmp_path):
    mine, earlier = tmp_path / "notes.md", shutil.copy(FIXTURES / "report-3.json", tmp_path)
    mine.write_text(MINE)
    assert command("check", "impls-vocab", "-k", "w1-fp32-classic", "--json", earlier, "--markdown", mine)[0] == 2
    assert (load(earlier).problems, mine.read_text()) == (["the run did not finish"], MINE)


@pytest.mark.slow
def test_a_script_is_replaced_until_it_is_edited(command, tmp_path):
    path = tmp_path / "bug.py"
    assert [command(*FAILING, "--script", path)[0] for _ in range(2)] == [1, 1]
    for edited in (path.read_text().replace("'--seed', '0'", "'--seed', '1'"), path.read_text() + "print('mine')\n"):
        path.write_text(edited)
        assert (command(*FAILING, "--script", path)[0], path.read_text()) == (2, edited)


@pytest.mark.slow
def test_a_file_that_appears_during_the_run_is_kept(command, tmp_path):
    path, adapter = tmp_path / "out.json", tmp_path / "mine.py"
    adapter.write_text(f"from tests.corpus.losses.gathered import gathered\nopen({str(path)!r}, 'w').write('mine')")
    code, output = command("check", f"{adapter}:gathered", "-k", "w1-fp32-classic", "--json", path)
    assert (code, "left alone" in output, path.read_text()) == (2, True, "mine")


@pytest.mark.slow
def test_fuzz_passes_over_a_users_script(command, tmp_path):
    (tmp_path / "local_maximum_1.py").write_text(MINE)
    assert command("fuzz", FAILING[1], "--minutes=0.02", "--world-sizes=2", "--scripts", tmp_path)[0] == 1
    assert (tmp_path / "local_maximum_1.py").read_text() == MINE
    assert (tmp_path / "local_maximum_2.py").exists()


def test_a_stream_that_goes_to_a_file_is_added_to(tmp_path):
    (tmp_path / "log").write_text(MINE)
    descriptor = os.open(tmp_path / "log", os.O_WRONLY | os.O_APPEND)
    Report().write(f"/dev/fd/{descriptor}", "markdown")
    os.close(descriptor)
    assert (tmp_path / "log").read_text().startswith(f"{MINE}## NOT FULLY CHECKED")
