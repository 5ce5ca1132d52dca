"""What a run would silently leave out is named: a word of ``-k``, an adapter that is gone, a newer edition."""

import tomllib

import pytest

from conformance.core.settings import EDITION
from conformance.engine.baseline import document
from conformance.losses.checks import CHECKS
from tests.conftest import ROOT

FEW = ["--level=quick", "--world-sizes=1"]
ADAPTERS = "import conformance\nfrom tests.corpus.losses.gathered import gathered\n"
SECOND = "second = conformance.adapter(name='second')(gathered.function)\n"


def test_a_misspelt_word_of_k_exits_2(command):
    code, output = command("check", "impls-vocab", "-k", "classic or smothing")
    assert (code, "did you mean 'smoothing'?" in output) == (2, True)


@pytest.mark.parametrize("k", ["classic or dp2_sp1", "classic and not smothing"])
def test_another_word_that_matches_nothing_is_in_the_verdict(k, command):
    code, output = command("check", "impls-vocab", *FEW, "-k", k)
    assert (code, f"-k's {k.split()[-1]!r}, which matches no case" in output.splitlines()[-1]) == (0, True)


@pytest.mark.slow
def test_an_adapter_that_is_gone_from_its_file_is_named(command, tmp_path):
    file, baseline = tmp_path / "mine.py", tmp_path / "baseline.toml"
    words = [*FEW, "-k", "classic", "--baseline", baseline]
    file.write_text(f"import sys; sys.path.append({str(ROOT)!r})\n{ADAPTERS}{SECOND}")
    assert command("check", file, *words, "--update-baseline")[0] == 0
    assert command("check", f"{file}:gathered", *words)[0] == 0

    file.write_text(file.read_text().replace(SECOND, ""))
    code, output = command("check", file, *words)
    assert (code, "records 'second', which is gone from mine" in output) == (2, True)

    baseline.write_text(baseline.read_text().replace('source = "mine"\n', ""))  # as an earlier release wrote it
    code, output = command("check", file, *words)
    assert (code, "Left out: second, which" in output) == (0, True)


def test_the_example_baseline_is_of_the_current_edition():
    assert tomllib.loads((ROOT / "examples/gated_project/xent-baseline.toml").read_text())["edition"] == EDITION


def test_reading_many_ran_tables_does_not_search_the_text_for_each(tmp_path, monkeypatch):
    (tmp_path / "b.toml").write_text(
        "format = 1\n" + "".join(f'[ran.loss_{n}]\nlevel = "quick"\n' for n in range(3000))
    )
    searches = []
    monkeypatch.setattr(document, "find_line", lambda *given: searches.append(given) or 1)
    assert len(document.read(str(tmp_path / "b.toml"), CHECKS).ran) == 3000
    assert len(searches) < 10
