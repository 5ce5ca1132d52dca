"""Listed names, other packages' names, and ``conformance init``."""

import os
import textwrap

import pytest

import conformance
from conformance import adapters
from tests.subjects import loaded

FEW = ["--level=quick", "--world-sizes=2", "-k", "classic or every_option"]


@pytest.mark.parametrize("entry", adapters.BUILT_IN, ids=lambda entry: entry.name)
def test_a_listed_adapter_loads_without_its_library_and_has_its_layout(entry):
    subject = loaded(entry.target)
    assert subject.declaration.case_prefix == entry.layout


@pytest.mark.slow
def test_our_losses_with_other_libraries_signatures_conform(command):
    code, output = command("check", "impls-sharded", "impls-wrapper", "impls-module", "impls-causal-lm", *FEW)
    assert code == 0, output


def test_a_missing_library_exits_2_with_how_to_install_it(command, monkeypatch):
    monkeypatch.setattr(adapters.Listed, "version", None)
    assert command("check", "liger") == (
        2,
        "conformance: error: liger needs liger-kernel, which is not installed: pip install liger-kernel\n",
    )
    assert "not installed: pip install megatron-core" in command("list")[1]


def test_other_packages_add_names_and_a_broken_one_stops_no_other(command, tmp_path, monkeypatch):
    (tmp_path / "theirs-1.0.dist-info").mkdir()
    (tmp_path / "theirs-1.0.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: theirs\nVersion: 1.0\n")
    (tmp_path / "theirs-1.0.dist-info/entry_points.txt").write_text(
        "[conformance.adapters]\nfine = tests.corpus.losses.gathered:gathered [vocab]\nbent = no_such_package:loss\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    rows = [" ".join(row.split()) for row in command("list")[1].splitlines()]
    assert "fine vocab theirs 1.0" in rows
    assert any(row.startswith("bent ? broken") for row in rows)
    code, output = command("check", "bent", "fine", *FEW)
    assert (code, "bent, from the package theirs, is broken" in output, " passed" in output) == (2, True, True)


@pytest.mark.slow
def test_one_librarys_environment_and_state_never_reach_the_next(tmp_path):
    source = """
        import os, torch, conformance
        from tests.corpus.losses.gathered import gathered
        os.environ["SET_BY_{me}"] = "1"

        @conformance.adapter(env={{"DECLARED_BY_{me}": "1"}}, name="{me}")
        def loss(logits, target, shard):
            assert {{name for name in os.environ if "_BY_" in name}} == {{"SET_BY_{me}", "DECLARED_BY_{me}"}}
            assert vars(torch).setdefault("owner", "{me}") == "{me}"
            return gathered(logits, target, shard)
    """
    for name in "AB":
        (tmp_path / f"library_{name}.py").write_text(textwrap.dedent(source.format(me=name)))
    report = conformance.check(tmp_path / "library_A.py", tmp_path / "library_B.py", k="w1-fp32-classic")
    assert report.ok, str(report)
    assert "SET_BY_A" not in os.environ
