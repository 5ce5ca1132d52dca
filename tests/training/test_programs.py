"""The frameworks' own programs. A test that needs a framework is skipped without it; ``.ci/run`` installs Megatron."""

import importlib
import importlib.util
import shutil

import pytest

import conformance
from conformance.adapters import BUILT_IN
from conformance.training.programs.declaration import ROWS

PROGRAMS = [entry for entry in BUILT_IN if entry.layout == "program"]
# In a copy of each framework: the file, the right code and the wrong, the splits that then fail, and one that does not.
FAULTS = {
    "megatron-train": (
        [
            ("core/distributed/finalize_model_grads.py", "elif (config.sequence_parallel and", "elif (False and"),
            ("core/optimizer/distrib_optimizer.py", "            if should_sync_params:", "            if False:"),
        ],
        {("tensor_sequence", "gradient"), ("distributed_optimizer", "agreement")},
        "pipeline",
    ),
    "deepspeed-train": (
        [
            (
                "runtime/zero/stage3.py",
                "combine_grad_norm_groups(norm_groups)",
                "combine_grad_norm_groups(norm_groups) / 2",
            )
        ],
        {("zero3", "gradient")},
        "zero2",
    ),
    "torchtitan-train": (
        [("trainer.py", 'pp_mesh=parallel_dims.get_optional_mesh("pp")', "pp_mesh=None")],
        {("pipeline", "gradient")},
        "tensor",
    ),
}


@pytest.mark.parametrize("entry", PROGRAMS, ids=lambda entry: entry.name)
def test_each_split_has_its_own_command_and_the_whole_batch(entry, tmp_path):
    module, _, name = entry.target.partition(":")
    program = getattr(importlib.import_module(module), name)
    assert len({(split.name, split.ranks, split.dtype) for split in program.splits}) == len(program.splits)
    assert any(split.level == "quick" and not split.why_not_on_cpu for split in program.splits)
    if entry.name == "verl-train":
        pytest.importorskip("pyarrow")
    for split in program.splits:
        assert split.rows * split.micro_batches * split.data_ranks == ROWS
        assert program(tmp_path, split) != program(tmp_path, split.reference)


def test_a_missing_framework_comes_with_its_install_command(command):
    entry = next(entry for entry in PROGRAMS if entry.version is None)
    code, output = command("check", entry.name)
    assert code == 2
    assert entry.install in output


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_in_a_copy_of_the_framework_fails_only_the_splits_that_have_it(name, tmp_path, monkeypatch):
    package, (edits, failing, control) = name.removesuffix("-train"), FAULTS[name]
    found = importlib.util.find_spec(package) or pytest.skip(f"{package} is not installed")
    shutil.copytree(found.submodule_search_locations[0], tmp_path / package)
    for file, right, wrong in edits:
        path = tmp_path / package / file
        assert right in path.read_text()
        path.write_text(path.read_text().replace(right, wrong))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    splits = " or ".join(f"w2-fp32-{split}" for split in (control, *(split for split, _ in failing)))
    report = conformance.check(name, level="quick", k=splits)
    assert not report.problems
    assert {(result.case.rpartition("-")[2], result.check) for result in report.failures} == failing, str(report)
    assert {result.status for result in report.results if result.case.endswith(control)} == {"passed"}
