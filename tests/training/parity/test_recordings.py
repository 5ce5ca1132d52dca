"""A recording is whole or absent, replaces nothing, and opens in every later release."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch

import conformance
from conformance.training.parity import recordings
from conformance.training.recorder import lockstep, models, plan, store
from tests.conftest import ROOT
from tests.training.parity.conftest import EVALUATION, failures


def test_a_recording_of_format_1_still_gates(scripts, tmp_path):
    """It is of ``DDP layers=1 dtype=bf16``, with two steps."""
    zipfile.ZipFile(ROOT / "tests/released/fixtures/recording-1.zip").extractall(tmp_path)
    right, wrong = (
        conformance.parity(tmp_path, scripts.command(f"{name} layers=1 dtype=bf16"), logged=EVALUATION)
        for name in ("Script", "Planted where=layers.0.mlp how=forward")
    )
    assert right.ok, str(right)
    assert failures(wrong, "gradient")[0].module == "layers.0.mlp"


def test_a_recording_is_json_and_safetensors_and_a_comparison_leaves_it_alone(scripts):
    folder = scripts.recording("Script ")
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert {path.suffix for path in before} == {".json", ".safetensors"}
    for path in folder.glob("tensors/*"):
        assert store.digest(safetensors.torch.load_file(path)["values"]) == path.stem
    assert scripts.judge("Script", steps=2).ok
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-3] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("pattern", ["recording.json", "steps/*", "tensors/*"])
@pytest.mark.parametrize(
    "damage",
    [flip_a_bit, lambda path: path.write_bytes(path.read_bytes()[:-9]), lambda path: path.write_text(""), Path.unlink],
    ids=["changed", "cut", "empty", "missing"],
)
def test_a_damaged_recording_names_the_file(pattern, damage, scripts, tmp_path):
    folder = shutil.copytree(scripts.recording("Script "), tmp_path / "golden")
    path = max(folder.glob(pattern))
    damage(path)
    with pytest.raises(conformance.UsageError, match=rf"(is damaged|is not a recording).*{path.name}"):
        conformance.parity(folder, "true")


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / recordings.INDEX).write_text(json.dumps({"format": recordings.FORMAT + 1}))
    with pytest.raises(conformance.UsageError, match="of format 2, and this release reads 1"):
        conformance.parity(tmp_path, "true")


def test_a_recording_has_only_its_own_steps(scripts):
    with pytest.raises(conformance.UsageError, match="has only 5 steps"):
        scripts.judge("Script", steps=6)


def test_record_replaces_nothing_even_a_file_that_comes_during_the_run(scripts, command, tmp_path):
    notes = tmp_path / "golden/notes.txt"
    writes = f"mkdir -p {notes.parent} && echo mine > {notes} && {scripts.command('Script steps=2')}"
    for folder in (notes.parent, notes.parent, notes):
        code, output = command("record", folder, writes)
        assert code == 2
        assert "was left alone" in output
        assert sorted(tmp_path.rglob("*")) == [notes.parent, notes]
        assert notes.read_text() == "mine\n"


def test_a_command_that_fails_leaves_no_recording(scripts, command, tmp_path):
    code, output = command("record", tmp_path / "runs/golden", scripts.command("Raises"))
    assert code == 2
    assert "after 2 step(s), the reference exited with code 1" in output
    assert not list(tmp_path.iterdir())


def test_a_run_that_would_not_fit_the_disk_is_refused(tmp_path):
    weight = torch.empty(2**25, 2**25, device="meta", requires_grad=True)
    model = models.Model(None, True, 0, [models.Parameter(weight, weight, ["weight"])])
    with pytest.raises(plan.Refusal, match="5 steps of this model need"):
        lockstep.Lockstep(plan.Plan(5, str(tmp_path))).check_room([model])
