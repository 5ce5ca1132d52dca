"""The table of the Triton kernels' tiles, and the sweep that writes it."""

import itertools
import json
import re

import pytest
import torch

import impls
from conformance.core.errors import UsageError
from conformance.losses.bench import tile_trials, tuning
from impls.kernels import tiles
from impls.kernels.tiles import Tile
from tests.impls import rehearsal, sass

CPU = torch.device("cpu")
DEFAULTS = tiles.read(tiles.FOLDER / "default.json")


@pytest.fixture
def table_file(tmp_path, monkeypatch):
    monkeypatch.setenv(tiles.VARIABLE, str(tmp_path / "tiles.json"))
    tiles.table.cache_clear()
    yield tmp_path / "tiles.json"
    tiles.table.cache_clear()


def launched(kernel, tile):
    with rehearsal.as_if_on_a_gpu(), rehearsal.recording_launches(computes=False) as launches:
        launch, _ = tile_trials.launcher(kernel, tile_trials.SMALL, CPU)
        launches.clear()
        launch(tile)
    return launches[0]


@pytest.mark.parametrize("kernel", DEFAULTS)
def test_the_sweep_times_the_kernel_that_takes_this_entry_of_the_table(kernel, table_file):
    tile = Tile(8192, 16, 3)
    tiles.write(table_file, {kernel: tile}, "a test")
    assert launched(kernel, None) == launched(kernel, tile)
    assert launched(kernel, None) != launched(kernel, DEFAULTS[kernel])


def test_an_architecture_takes_its_own_table_over_the_default(tmp_path, monkeypatch):
    for name, table in (("default", DEFAULTS), ("sm90", {"gradient": Tile(8192, 8, 2)})):
        tiles.write(tmp_path / f"{name}.json", table, "a test")
    monkeypatch.setattr(tiles, "FOLDER", tmp_path)
    monkeypatch.setattr(tiles, "architecture", lambda device: "sm90")
    assert tiles.table.__wrapped__(CPU) == DEFAULTS | {"gradient": Tile(8192, 8, 2)}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_that_an_editor_saved_reads_the_same(table_file, encoding):
    table_file.write_text((tiles.FOLDER / "default.json").read_text(), encoding, newline="\r\n")
    assert tiles.table(CPU) == DEFAULTS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        ([], "cannot read"),
        ({"tiles": {"gradient": {"block": 4096}}}, "warps"),
        ({"tiles": {"gradient": {"block": 3000, "warps": 4, "stages": 1}}}, "power of two"),
        ({"tiles": {"gradient": {"block": 2048, "warps": 16, "stages": 1}}}, "256 for each warp"),
        ({"tiles": {"gradeint": {"block": 4096, "warps": 4, "stages": 1}}}, "'gradeint', which is no kernel"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(table_file, content, cause):
    if content is not None:
        table_file.write_text(json.dumps(content))
    with pytest.raises(ValueError, match=cause):
        tiles.table(CPU)


@pytest.mark.parametrize(("other_time", "wins"), [(0.9, True), (0.99, False), (1.1, False)])
def test_a_tile_replaces_the_default_only_if_it_is_faster_beyond_noise(other_time, wins):
    default, other = Tile(4096, 4, 1), Tile(8192, 8, 1)
    times = {tile_trials.Trial("gradient", tile, default, CPU): t for tile, t in ((default, 1), (other, other_time))}
    assert tuning.choose("gradient", default, times, print) == (other if wins else default)


def row_kernels(launches, tile):
    """The compiled kernels among these launches that have the tile: each one's name, argument types and constants."""
    found = [json.loads(each) for each in launches]
    return {
        json.dumps([each[key] for key in ("name", "signature", "constant_keys", "constant_vals")])
        for each in found
        if each["options"]["num_warps"] == tile.warps
    }


def call_every_loss(dtype, teachers_dtype):
    student, teacher = torch.zeros(1, 4099, dtype=dtype, requires_grad=True), torch.zeros(1, 4099, dtype=teachers_dtype)
    hidden, target, weight = student[:, :8], torch.zeros(1, dtype=torch.long), torch.zeros(4099, 8, dtype=dtype)
    top_k = torch.full((1, 1), -1.0), target[:, None]
    losses = [impls.vocab_parallel_top_k_distillation(student, *top_k, top_k="tail", backend="triton")]
    for softcap in (None, 30.0):
        options = {"softcap": softcap, "group": None, "backend": "triton"}
        losses += impls.vocab_parallel_log_probs(student, target, return_entropy=True, **options)
        losses += impls.linear_log_probs(hidden, weight, target, return_entropy=True, **options)
        weighted = {"class_weight": teacher[0] + 1, "label_smoothing": 0.1}
        losses.append(impls.vocab_parallel_cross_entropy(student, target, **weighted, **options))
        for smoothing in (0.0, 0.1):
            losses.append(impls.vocab_parallel_cross_entropy(student, target, label_smoothing=smoothing, **options))
            losses.append(impls.linear_cross_entropy(hidden, weight, target, label_smoothing=smoothing, **options))
        for divergence in ("forward_kl", "reverse_kl", "jsd"):
            losses.append(impls.vocab_parallel_distillation(student, teacher, divergence=divergence, **options))
            losses.append(impls.linear_distillation(hidden, weight, hidden, weight, divergence=divergence, **options))
    sum(loss.sum() for loss in losses).backward()


@pytest.mark.slow
def test_a_tile_is_launched_with_every_kernel_that_the_losses_would_use_it_in(table_file):
    tile = Tile(8192, 16, 3)
    tiles.write(table_file, dict.fromkeys(DEFAULTS, tile), "a test")
    with rehearsal.as_if_on_a_gpu(), rehearsal.recording_launches(computes=False) as launches:
        for dtypes in itertools.product((torch.float32, torch.bfloat16, torch.float16), repeat=2):
            call_every_loss(*dtypes)
        used = row_kernels(launches, tile)
        table_file.write_text((tiles.FOLDER / "default.json").read_text())
        tiles.table.cache_clear()
        launches.clear()
        assert not any(tile_trials.build(tile_trials.Trial(name, tile, DEFAULTS[name], CPU)) for name in DEFAULTS)
    assert len(used) > 5 * len(DEFAULTS)
    assert not used - row_kernels(launches, tile)


@pytest.mark.parametrize("has_time", [True, False])
def test_the_fastest_tile_that_launches_in_every_dtype_is_kept(has_time, monkeypatch):
    from triton.runtime.errors import OutOfResources

    from impls.kernels import triton_pairs

    def launch(kernel, grid, on, shared, **own):  # with an H100's shared memory
        needed = 2 * shared.get("BLOCK", 0) * (shared.get("STAGES", 1) - 1) * shared.get("logits", on).element_size()
        if needed > 232_448:
            raise OutOfResources(needed, 232_448, "shared memory")

    def build(trials):
        return [(trial, tile_trials.build(trial)) for trial in trials if has_time]

    monkeypatch.setattr(triton_pairs, "launch", launch)
    default, said = DEFAULTS["pair_statistics"], []
    times = {Tile(16384, 16, 3): 0.5, Tile(8192, 8, 3): 0.7, Tile(4096, 8, 1): 0.8, default: 1}
    times = {tile_trials.Trial("pair_statistics", tile, default, CPU): taken for tile, taken in times.items()}
    with rehearsal.as_if_on_a_gpu():
        times = tuning.launchable(times, build, said.append)
    assert tuning.choose("pair_statistics", default, times, print) == (Tile(8192, 8, 3) if has_time else default)
    assert re.search("16384.*shared memory.*float32" if has_time else "16384.*time ran out", said[0])


def test_a_sweep_that_compared_nothing_writes_nothing(tmp_path):
    with pytest.raises(UsageError, match="too few"):
        tuning.tune(CPU, tmp_path / "tiles.json", 0.01, print)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("kernel", DEFAULTS)
def test_a_pipelined_tile_compiles_for_sm90(kernel):
    compiled = sass.compile_for(90, launched(kernel, Tile(4096, 8, 3)))
    assert "cp.async" in compiled.asm["ptx"]
