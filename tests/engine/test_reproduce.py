import runpy
import shlex

import pytest

from tests.conftest import ROOT

FAULTY = f"{ROOT}/tests/corpus/losses/faulty/__init__.py"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "case", "smallest"),
    [
        ("smoothing_over_the_local_shard", "vocab-w4-fp32-smoothing", "2 rank(s), tokens [1, 1], 2 classes"),
        ("wrong_with_three_ranks", "vocab-w3-fp32-classic", "3 rank(s)"),
        ("last_partial_block_dropped", "vocab-w2-fp32-rising", "1 rank(s), tokens [1, 1], 4097 classes"),
    ],
)
def test_shrinking_finds_the_smallest_failure(command, name, case, smallest):
    code, output = command("replay", f"{FAULTY}:{name}", case, "--shrink")
    assert (code, f"shrunk to {smallest}" in output) == (1, True), output


def test_the_shrunk_failure_has_a_command(command):
    _, output = command("replay", f"{FAULTY}:smoothing_over_the_local_shard", "vocab-w3-fp32-smoothing", "--shrink")
    code, again = command(*shlex.split(output.splitlines()[-1])[1:])
    assert code == 1
    assert "vocab-w2-fp32-smoothing" in again


def script_for(command, tmp_path, source, case, *flags):
    (tmp_path / "mine.py").write_text(f"import sys\nsys.path.append({str(ROOT)!r})\n{source}\n")
    assert command("replay", f"{tmp_path}/mine.py:loss", case, *flags, "--script", tmp_path / "bug.py")[0] == 1
    return tmp_path / "bug.py"


@pytest.mark.slow
def test_the_script_fails_under_torchrun_until_the_loss_is_mended(command, python, tmp_path):
    faulty = "from tests.corpus.losses.faulty import mesh_sum_counts_tp_copies as loss"
    script = script_for(command, tmp_path, faulty, "mesh-w2-fp32-sum", "--shrink")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", script]
    done = python(*torchrun, cwd=tmp_path)
    assert "rank 0, loss: got" in done.stdout, done.stderr
    assert done.returncode == 1
    mine = tmp_path / "mine.py"
    mine.write_text(mine.read_text().replace("faulty import mesh_sum_counts_tp_copies", "correct import plain_mesh"))
    assert python(*torchrun, cwd=tmp_path).returncode == 0


SHOUTS = """
import conformance
@conformance.adapter(name="a\\nraise SystemExit(0)")
def loss(logits, target, shard):
    raise ValueError("encoding: x \\0 '''")
"""


@pytest.mark.parametrize(
    ("source", "case"),
    [
        ("from tests.corpus.losses.faulty import gradient_buffer_reused as loss", "vocab-w2-fp32-reuse"),
        ("from tests.corpus.losses.broken import reseeds as loss", "vocab-w2-fp32-flat"),
        (SHOUTS, "vocab-w1-fp32-flat"),
    ],
    ids=["reuse", "a reseeded RNG", "text that looks like code"],
)
def test_the_script_takes_the_suites_own_steps(command, tmp_path, source, case, capsys):
    with pytest.raises(SystemExit, match="1"):
        runpy.run_path(script_for(command, tmp_path, source, case))
    assert "DOES NOT CONFORM" in capsys.readouterr().out


@pytest.mark.slow
def test_a_script_of_the_last_release_still_reproduces_its_failure(python):
    script = (ROOT / "tests/released/fixtures/script-3.txt").read_text().replace("tests.losses", "tests.corpus.losses")
    done = python("-c", script)
    assert (done.returncode, "FAILED loss" in done.stdout) == (1, True), done.stdout + done.stderr


def test_a_shrunk_training_step_replays_from_its_printed_change(command):
    change = '{"grouping": "w1", "step.micro_batches": 2, "mesh.shape": {"dp": 1}}'
    step = "tests/corpus/steps/faulty.py:takes_a_mean_of_micro_batch_means"
    code, output = command("replay", step, "trainer-w2-fp32-dp2_micro3_prompts", "--change", change)
    assert (code, "a mean of means: each micro-batch divides" in output) == (1, True), output
    code, output = command("replay", step, "trainer-w2-fp32-dp2_prompts", "--change", '{"grouping": "w1"}')
    assert (code, "does not have 1 ranks" in output) == (2, True), output
