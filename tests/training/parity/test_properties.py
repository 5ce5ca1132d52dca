"""Seeded properties of the parts that reassemble shards, match names and tell tensors apart."""

import itertools
import random
import re

import pytest
import torch

from conformance.training.judge import gaps, noise
from conformance.training.parity import logged
from conformance.training.recorder import names, store
from conformance.training.recorder.records import Piece
from conformance.training.recorder.steps import Copy, Sharded


def random_split(size, parts, rng):
    """Deal a dimension's indices out in ranges, several to a part as in a strided shard, and none to some."""
    edges = sorted({0, size, *(rng.randrange(size) for _ in range(4))})
    dealt = [[] for _ in range(parts)]
    for edge in itertools.pairwise(edges):
        rng.choice(dealt).append(list(edge))
    return dealt


def part_of(whole, region):
    for dim, ranges in enumerate(region):
        indices = [index for start, stop in ranges for index in range(start, stop)]
        whole = whole.index_select(dim, torch.tensor(indices, dtype=torch.int64))
    return whole


@pytest.mark.parametrize("seed", range(10))
def test_any_split_is_read_from_any_other(seed, tmp_path):
    rng, tensors = random.Random(seed), store.Store(tmp_path)
    (tmp_path / store.FOLDER).mkdir()
    whole = torch.randn([rng.randint(1, 9) for _ in range(seed % 4)], generator=torch.Generator().manual_seed(seed))
    written, asked = (
        [list(region) for region in itertools.product(*(random_split(size, 3, rng) for size in whole.shape))]
        for _ in range(2)
    )
    copies = [[Copy([Piece(tensors.save(part_of(whole, region)), region, [0])])] for region in written]
    sharded = Sharded(tensors, list(whole.shape), copies)
    assert sharded.is_whole
    for region in asked:
        assert sharded.read(region).equal(part_of(whole, region))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_digest_tells_a_large_tensor_from_its_near_copies(dtype):
    """Tensors with one digest are never compared, so a collision would be a false pass."""
    rng = random.Random(0)
    whole = torch.randn(256, 512, generator=torch.Generator().manual_seed(0)).to(dtype)
    copies = [whole, -whole, 2 * whole, whole.flip(0), whole.flip(1), whole.roll(1, 0), whole.roll(4, 1)]
    for _ in range(50):
        row, column = rng.randrange(255), rng.randrange(508)
        changed, swapped, negated = (whole.clone() for _ in range(3))
        changed[row, column] += 1
        swapped[[row, row + 1]] = whole[[row + 1, row]]
        negated[row, column : column + 8] *= -1
        copies += [changed, swapped, negated]
    contents = {bytes(copy.view(torch.uint8).numpy()) for copy in copies}
    assert len(set(map(store.digest, copies))) == len(contents)


@pytest.mark.parametrize("seed", range(5))
def test_a_gap_gives_the_error_from_any_multiple(seed):
    generator = torch.Generator().manual_seed(seed)
    right, error = torch.randn(2, 70_000 + seed, dtype=torch.float64, generator=generator)
    got = 0.5 * right + 10.0**-seed * error
    gap = gaps.between(got, right)
    assert gap.factor == pytest.approx(0.5, abs=0.02 * 10.0**-seed)
    for factor in (0, 0.5, 1):
        assert gap.error(factor) == pytest.approx(float((got - factor * right).norm()), rel=1e-5)


@pytest.mark.parametrize(("ours", "theirs"), [*itertools.product(["", "model.", "base_model.model."], repeat=2)])
def test_a_stage_is_matched_under_any_prefix(ours, theirs):
    whole = {f"{theirs}layers.{index}.weight": [4, 4] for index in range(12)} | {f"{theirs}head.weight": [9, 4]}
    stage = {names.plain(f"module.{ours}layers.{index}._orig_mod.weight"): [4, 4] for index in (1, 2)}
    renaming = names.best_renaming(stage, whole)
    assert list(map(renaming, stage)) == [f"{theirs}layers.{index}.weight" for index in (1, 2)]


def agree(ours, theirs):
    exact = noise.Noise("fp32", noise.Changes(), None, [theirs, theirs])
    return logged.logged(re.compile(r"(\S+)"), ours, theirs, exact, is_shorter=False).status == "passed"


@pytest.mark.parametrize("seed", range(5))
def test_numbers_agree_in_any_two_formats(seed):
    rng = random.Random(seed)
    numbers = [rng.uniform(-1, 1) * 10 ** rng.randint(-4, 4) for _ in range(6)] + [0.0, 0.5]
    formats = ["{:.2f}".format, "{:.4g}".format, "{:.3e}".format, str, lambda number: str(round(number, 4))]
    for first, second in itertools.product(formats, repeat=2):
        assert agree(" ".join(first(number * (1 + 2e-7)) for number in numbers), " ".join(map(second, numbers)))


@pytest.mark.parametrize(
    ("ours", "theirs"), [("0", "0.87"), ("0.5 0.25", "0.54 0.25"), ("2.302", "2.304"), ("nan", "1"), ("inf 1", "1 1")]
)
def test_a_short_number_hides_no_difference(ours, theirs):
    assert not agree(ours, theirs)
