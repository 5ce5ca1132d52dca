import pytest

from tests.conftest import ROOT

FAULTY = f"{ROOT}/tests/losses/faulty.py"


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


def test_the_script_fails_under_torchrun_until_the_loss_is_mended(command, python, tmp_path):
    source = f"import sys\nsys.path.append({str(ROOT)!r})\nfrom tests.losses.{{}} as loss\n"
    (tmp_path / "mine.py").write_text(source.format("faulty import mesh_sum_counts_tp_copies"))
    script = tmp_path / "bug.py"
    command("replay", f"{tmp_path}/mine.py:loss", "mesh-w2-fp32-sum", "--shrink", "--script", script)
    assert "import conformance" not in script.read_text()
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", script]
    done = python(*torchrun, cwd=tmp_path)
    assert (done.returncode, "rank 0: loss: got" in done.stdout) == (1, True), done.stderr
    (tmp_path / "mine.py").write_text(source.format("correct import plain_mesh"))
    done = python(*torchrun, cwd=tmp_path)
    assert (done.returncode, done.stdout.count("all is right")) == (0, 2), done.stderr
