"""That the benchmark runs and refuses wrong results. No test here asserts a time."""

import io
import json
from importlib import util
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
import torch.nn.functional as F

import conformance
from conformance import adapters
from conformance.adapters import ours
from conformance.cli.bench import entrants_of
from conformance.core import torch_internals
from conformance.core.settings import Settings
from conformance.losses import operations
from conformance.losses.bench import clocks, measuring, output, sweep, tensors, tuning, workload
from conformance.losses.bench.model import Row, Work
from conformance.report import terminal
from tests.marks import slow_after

FAULTY = "tests.corpus.losses.faulty"
SMALL = ["--tokens=34", "--vocab=1001", "--width=8", "--repeats=2", "--no-peers", "--device=cpu"]


def test_every_layout_is_measured_in_one_run(command, tmp_path):
    names = [
        "impls",
        "loss_parallel",
        "conformance.losses.bench.peers:eager",
        "tests/corpus/losses/gathered.py:gathered_linear",
    ]
    code, said = command(
        "bench", *names, *SMALL, "--dtypes=fp32", "--json", tmp_path / "b.json", "--plot", tmp_path / "b.svg"
    )
    assert code == 0, said
    rows = {
        (row["implementation"], row["world_size"]): row
        for row in json.loads((tmp_path / "b.json").read_text())["results"]
    }
    assert len(rows) == 2 * (sum(entry.default for entry in adapters.BUILT_IN) + 3)
    assert all(0 < row["total"]["low"] <= row["total"]["median"] <= row["total"]["high"] for row in rows.values())
    assert [rows[name, 2]["collectives"]["count"]["forward"] for name in ("impls-vocab", "loss_parallel")] == [1, 3]
    assert rows["impls-vocab", 2]["input_bytes"] == 34 * 501 * 4
    assert rows["impls-vocab", 2]["launches"] == 4
    assert rows["impls-linear", 1]["flops_per_second"] == pytest.approx(
        6e3 * 34 * 8 * 1001 / rows["impls-linear", 1]["total"]["median"]
    )
    assert "impls-ppo" in "".join(ElementTree.parse(tmp_path / "b.svg").getroot().itertext())


def test_candidates_are_timed_beside_masking_and_gathering(command, tmp_path):
    peers = [
        f"conformance.losses.bench.sampled_peers:{name}"
        for name in ("masked", "gathered", "masked_head", "gathered_head")
    ]
    flags = [*SMALL, "--dtypes=bf16", "--world-sizes=1", "--candidates=8"]
    code, said = command(
        "bench", "impls-log-probs", "impls-linear-log-probs", *peers, *flags, "--json", tmp_path / "b.json"
    )
    assert code == 0, said
    rows = json.loads((tmp_path / "b.json").read_text())["results"]
    assert [(row["candidates"], row["status"]) for row in rows] == [(8, "measured")] * 6
    code, said = command("bench", "impls-vocab", *flags)
    assert (code, "impls-vocab does not" in said) == (2, True)


def test_ignored_tokens_and_distillation_have_peers(command, tmp_path):
    names = [
        "impls-vocab",
        "impls-distillation",
        *(f"conformance.losses.bench.peers:{name}" for name in ("eager", "kl_div")),
    ]
    code, said = command(
        "bench", *names, *SMALL, "--dtypes=bf16", "--world-sizes=2", "--ignored=0,0.75", "--json", tmp_path / "b.json"
    )
    assert code == 0, said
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
    slow_after(
        1,
        [
            ("no_log_sum", "wrong: rank 0, loss"),
            ("small_gradients_dropped", ", gradient of the logits"),
            ("linear_weight_gradient_of_the_last_chunk", ", gradient of the weight"),
            ("ranks_differ_in_the_reduction", "failed: the ranks would hang"),
        ],
    ),
)
def test_a_wrong_loss_gets_no_time_and_stops_no_other(command, tmp_path, name, words):
    code, said = command(
        "bench",
        f"{FAULTY}:{name}",
        "impls-vocab",
        *SMALL,
        "--world-sizes=2",
        "--dtypes=bf16",
        "--json",
        tmp_path / "b.json",
    )
    assert (code, words in said) == (1, True), said
    timed = [row["implementation"] for row in json.loads((tmp_path / "b.json").read_text())["results"] if row["total"]]
    assert timed == ["impls-vocab"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--vocab=32,000"], "positive whole numbers"),
        (["--ignored=75"], "from 0 to below 1"),
        (["--softcap=-1"], "numbers of 0 or more"),
        (["--softcap=30", "impls-distillation"], "is for the cross-entropies"),
        (["--shapes=8x100"], "takes the place of --tokens and --vocab"),
        (["--dtypes=bf61"], "did you mean"),
        (["impls-vocab-triton"], "nothing was measured"),
    ],
)
def test_what_cannot_be_measured_exits_2(command, words, message):
    code, said = command("bench", *SMALL, *words)
    assert (code, message in said) == (2, True), said


@pytest.mark.parametrize("shapes", ["", "8", "8x", "0x100", "8x100x4"])
def test_a_shape_is_tokens_by_classes(command, shapes):
    code, said = command("bench", f"--shapes={shapes}")
    assert (code, "takes tokens x vocabulary" in said) == (2, True), said


def timed_in(file):
    return [row for row in json.loads(file.read_text())["results"] if row["total"]]


def test_shapes_and_soft_caps_are_saved_as_they_are_measured(command, tmp_path, monkeypatch):
    saved = []
    monkeypatch.setattr(output, "show", lambda rows, out: saved.append(len(timed_in(tmp_path / "b.json"))))
    names = ["impls-vocab", "conformance.losses.bench.peers:eager", "impls-log-probs"]
    sizes = ["--shapes=34x1001,8x500", "--softcap=0,1.5", "--dtypes=fp32", "--world-sizes=1", *SMALL[3:]]
    code, said = command("bench", *names, *sizes, "--json", tmp_path / "b.json")
    assert code == 0, said
    assert saved == [2, 4, 6, 8, 9, 10]
    works = dict.fromkeys((row["tokens"], row["vocab"], row["softcap"]) for row in timed_in(tmp_path / "b.json"))
    assert list(works) == [(34, 1001, None), (8, 500, None), (34, 1001, 1.5), (8, 500, 1.5)]


@pytest.mark.slow
def test_every_kind_of_loss_has_a_compiled_peer(command, tmp_path):
    names = ["impls-log-probs", "impls-linear", "impls-linear-distillation"]
    sizes = ["--shapes=8x100", "--width=8", "--dtypes=fp32", "--world-sizes=1", "--repeats=1", "--device=cpu"]
    code, said = command("bench", *names, *sizes, "--json", tmp_path / "b.json")
    assert code == 0, said
    expected = {f"{name}-compiled" for name in ("F.log_softmax", "F.linear+F.cross_entropy", "F.linear+F.kl_div")}
    expected |= {"liger-chunked-kl", "liger-chunked-entropy"} if util.find_spec("liger_kernel") else set()
    assert expected <= {row["implementation"] for row in timed_in(tmp_path / "b.json")}, said


# Large weights, whose features are copies


@pytest.fixture
def every_weight_is_large(monkeypatch):
    monkeypatch.setattr(workload, "LARGEST_DRAWN_WEIGHT", 0)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_the_ranks_wide_factors_make_the_references_logits(every_weight_is_large, dtype):
    case = workload.case_for(Work(34, 50, dtype, 1, width=200), ours.linear_distillation)
    wide = tensors.for_the_ranks(case, operations.of(case).make(case, 0), torch.device("cpu")).tensors
    narrow = tensors.for_the_reference(case, 0, 0).tensors
    assert [list(each.shape) for each in wide.values()] == [[17, 1, 200], [50, 200], [17, 1, 208], [50, 208]]
    assert [each.shape[-1] for each in narrow.values()] == [61, 61, 69, 69]
    for side in ("", "teacher_"):
        logits = [F.linear(each[f"{side}hidden"].double(), each[f"{side}weight"].double()) for each in (wide, narrow)]
        torch.testing.assert_close(*logits, rtol=0, atol=1e-12)
        assert 1.5 < logits[0].std() < 2.5


def spoiling(index, place, factor):
    """Our fused loss, but for one element of the gradient of one input."""

    def spoil(gradient):
        gradient = gradient.clone()
        gradient[place] *= factor
        return gradient

    def loss(hidden, weight, target, shard, reduction):
        factors = [hidden.clone(), weight.clone()]
        factors[index].register_hook(spoil)
        return ours.linear.function(*factors, target, shard, reduction=reduction)

    return conformance.adapter("linear", reductions={"mean"}, supports={"uneven"})(loss)


last_hidden_feature = spoiling(0, (-1, 0, -1), 1.5)
middle_hidden_feature = spoiling(0, (0, 0, 70), 0.5)
last_weight_feature = spoiling(1, (-1, -1), 0.5)
nan_weight_feature = spoiling(1, (3, 70), torch.nan)


@pytest.mark.parametrize("world", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_one_wrong_element_in_any_copy_of_a_feature_is_found(every_weight_is_large, world):
    entrants = entrants_of(["impls-linear", "impls-ppo", "impls-linear-distillation", __name__], with_peers=False)
    works = [Work(34, 101, "fp32", world, 200), Work(34, 101, "bf16", world, 200, "forward_kl")]
    rows = [row for found in sweep.Sweep(entrants, Settings(device="cpu"), 1, 1).run(works) for row in found]
    assert [row.implementation for row in rows if row.total] == [
        "impls-linear",
        "impls-ppo",
        "impls-linear-distillation",
    ]
    wrong = [row for row in rows if row.status == "wrong"]
    assert len(wrong) == 4
    for row in wrong:
        assert f"gradient of the {row.implementation.split('_')[1]}" in row.message


# A GPU's clocks


class SimulatedGpu:
    """One stream on a clock of its own, in seconds: work starts when the host has queued it and the last has ended."""

    def __init__(self):
        self.host = self.busy_until = 0.0

    def queue(self, seconds):
        self.busy_until = max(self.host, self.busy_until) + seconds
        return self.busy_until

    def synchronize(self, device):
        self.host = self.queue(0)

    def event(self, enable_timing):
        event = SimpleNamespace(record=lambda: setattr(event, "at", self.queue(0)))
        event.elapsed_time = lambda later: 1e3 * (later.at - event.at)
        return event


def test_a_head_start_takes_the_host_out_of_a_gpus_time(monkeypatch):
    gpu, device = SimulatedGpu(), torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "Event", gpu.event)
    monkeypatch.setattr(torch.cuda, "synchronize", gpu.synchronize)
    monkeypatch.setattr(torch_internals, "keep_the_gpu_busy", lambda cycles: gpu.queue(cycles / 2e9))
    monkeypatch.setattr(clocks, "time", SimpleNamespace(perf_counter=lambda: gpu.host))

    def step():
        for _ in range(3):
            gpu.host += 0.004
            gpu.queue(0.001)

    from_idle = clocks.lap(step, device)
    assert from_idle == pytest.approx((0.013, 0.012))
    assert clocks.lap(step, device, clocks.head_start_for([from_idle])) == pytest.approx((0.003, 0.012))


@pytest.mark.parametrize(
    ("width", "limit", "rates"),
    [
        (None, [[5e-4, 8e-4]], ("kernel_bytes_per_second", "kernel_copy_bytes_per_second")),
        (64, [[8e-4]], ("kernel_flops_per_second", "kernel_product_flops_per_second")),
    ],
)
def test_on_a_gpu_kernels_stand_against_the_limits_kernels(width, limit, rates):
    own = {"seconds": [[1e-3, 2e-3]], "host": [[1e-4, 2e-4]], "kernels": [[5e-4, 1e-3]], "peak": None, "launches": 5}
    own |= {"inputs": 10**9, "moved": 3 * 10**9, "flops": 3 * 10**9}
    from_idle = [[2 * seconds for seconds in limit[0]]]
    rank = {"ours": own, measuring.LIMIT: {"seconds": from_idle, "kernels": limit, "flops": 2 * 10**9}}
    row = Row("ours", Work(8, 100, "bf16", 1, width), "measured", collectives={"count": {}, "bytes": {}})
    row, table = sweep._measured(row, [rank]), io.StringIO()
    output.show([row], terminal.console(table))
    assert [row.total.median, row.kernels.median, row.host.median] == pytest.approx([3, 1.5, 0.3])
    assert [getattr(row, name) for name in rates] == pytest.approx([2e12, 2.5e12])
    assert "2,000 (80%)" in table.getvalue()


# Tuning


def test_tune_hands_on_its_file_and_its_time(command, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(tuning, "tune", lambda *arguments: asked.append(arguments[:3]))
    assert command("bench", "--device=cpu", "--tune", tmp_path / "t.json", "--tune-seconds=5")[0] == 0
    assert asked == [(torch.device("cpu"), tmp_path / "t.json", 5)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--tune"], "needs a GPU"),
        (["--tune", "impls-vocab"], "the name of a .json file"),
        (["impls-vocab", "--tune"], "times nothing else"),
        (["--tune", "--tune-seconds=0"], "must be positive"),
        (["--tune-seconds=5"], "needs --tune"),
    ],
)
def test_what_cannot_be_tuned_exits_2(command, words, message):
    code, said = command("bench", "--device=cpu", *words)
    assert (code, message in said) == (2, True), said
