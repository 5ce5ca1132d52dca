"""That the benchmark runs and refuses wrong results. No test here asserts a time."""

import json
from xml.etree import ElementTree

import pytest

FAULTY = "tests.losses.faulty"
SMALL = ["--tokens=34", "--vocab=1001", "--width=8", "--repeats=2", "--no-peers", "--device=cpu"]


def test_every_layout_is_measured_in_one_run(command, tmp_path):
    names = ["impls", "loss_parallel", "conformance.bench.peers:eager", "tests/losses/gathered.py:gathered_linear"]
    code, output = command(
        "bench", *names, *SMALL, "--dtypes=fp32", "--json", tmp_path / "b.json", "--plot", tmp_path / "b.svg"
    )
    assert code == 0, output
    rows = {
        (row["implementation"], row["world_size"]): row
        for row in json.loads((tmp_path / "b.json").read_text())["results"]
    }
    assert len(rows) == 26
    assert all(0 < row["total"]["low"] <= row["total"]["median"] <= row["total"]["high"] for row in rows.values())
    assert [rows[name, 2]["collectives"]["count"]["forward"] for name in ("impls-vocab", "loss_parallel")] == [1, 3]
    assert rows["impls-vocab", 2]["input_bytes"] == 34 * 501 * 4
    assert rows["impls-vocab", 2]["launches"] == 4
    assert rows["impls-linear", 1]["flops_per_second"] == pytest.approx(
        6e3 * 34 * 8 * 1001 / rows["impls-linear", 1]["total"]["median"]
    )
    assert "impls-ppo" in "".join(ElementTree.parse(tmp_path / "b.svg").getroot().itertext())


def test_ignored_tokens_and_distillation_have_peers(command, tmp_path):
    names = ["impls-vocab", "impls-distillation", *(f"conformance.bench.peers:{name}" for name in ("eager", "kl_div"))]
    code, output = command(
        "bench", *names, *SMALL, "--dtypes=bf16", "--world-sizes=2", "--ignored=0,0.75", "--json", tmp_path / "b.json"
    )
    assert code == 0, output
    rows = json.loads((tmp_path / "b.json").read_text())["results"]
    timed = [(row["computes"], row["ignored"], row["implementation"]) for row in rows if row["total"]]
    assert timed == [
        *(("cross_entropy", part, name) for part in (0, 0.75) for name in ("impls-vocab", "F.cross_entropy")),
        *(
            ("forward_kl", 0, "impls-distillation"),
            ("forward_kl", 0, "F.kl_div"),
            ("forward_kl", 0.75, "impls-distillation"),
        ),
    ]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("no_log_sum", "wrong: rank 0, loss"),
        ("small_gradients_dropped", ", gradient of the logits"),
        ("linear_weight_gradient_of_the_last_chunk", ", gradient of the weight"),
        ("ranks_differ_in_the_reduction", "failed: the ranks would hang"),
    ],
)
def test_a_wrong_loss_gets_no_time_and_stops_no_other(command, tmp_path, name, words):
    code, output = command(
        "bench",
        f"{FAULTY}:{name}",
        "impls-vocab",
        *SMALL,
        "--world-sizes=2",
        "--dtypes=bf16",
        "--json",
        tmp_path / "b.json",
    )
    assert (code, words in output) == (1, True), output
    timed = [row["implementation"] for row in json.loads((tmp_path / "b.json").read_text())["results"] if row["total"]]
    assert timed == ["impls-vocab"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--vocab=32,000"], "positive whole numbers"),
        (["--ignored=75"], "from 0 to below 1"),
        (["--dtypes=bf61"], "did you mean"),
        (["impls-vocab-triton"], "nothing was measured"),
    ],
)
def test_what_cannot_be_measured_exits_2(command, words, message):
    code, output = command("bench", *SMALL, *words)
    assert (code, message in output) == (2, True), output
