"""The table of the Triton kernels' tiles, and the sweep that writes it."""

import json

import pytest
import torch

from conformance.bench import tile_trials, tuning
from conformance.core.errors import UsageError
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


def test_a_sweep_that_compared_nothing_writes_nothing(tmp_path):
    with pytest.raises(UsageError, match="too few"):
        tuning.tune(CPU, tmp_path / "tiles.json", 0.01, print)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("kernel", DEFAULTS)
def test_a_pipelined_tile_compiles_for_sm90(kernel):
    compiled = sass.compile_for(90, launched(kernel, Tile(4096, 8, 3)))
    assert "cp.async" in compiled.asm["ptx"]
