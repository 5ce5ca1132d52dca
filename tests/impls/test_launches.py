"""What a GPU would be asked to do, counted on a CPU: Triton's launches, and torch's, inside our ops too."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.profiler import profile

import impls
from conformance.losses.bench.launches import of_torch
from impls._core import linear_schedule
from tests.impls import rehearsal

TOKENS, WIDTH = 1024, 300


def launches(call):
    """The names of all that forward and backward launch, beside the collectives."""
    with rehearsal.as_if_on_a_gpu(), rehearsal.recording_launches() as ours, profile() as recorded:
        call().backward()
    theirs = of_torch((event for event in recorded.events() if event.cpu_parent is None), ("uncounted", "c10d::"))
    return [rehearsal.kernel_name(launch).removesuffix("_kernel") for launch in ours], sorted(theirs)


def inputs(tokens=TOKENS, width=WIDTH):
    return torch.zeros(tokens, width, dtype=torch.bfloat16, requires_grad=True), torch.zeros(tokens, dtype=torch.long)


def vocab_mean(logits, target, group, **options):
    return lambda: impls.vocab_parallel_cross_entropy(
        logits, target, group=group, reduction="mean", backend="triton", **options
    )


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "temperature": 0.7, "softcap": 30.0, "z_loss": 0.1}])
def test_a_vocab_mean_takes_six(fake_group, options):
    ours, theirs = launches(vocab_mean(*inputs(), fake_group(8)[0], **options))
    assert ours == ["statistics", "finish", "total", "gradient"]
    assert theirs == ["_assert_async", "fill_"]  # autograd's upstream gradient of 1


def test_rows_that_are_split_take_one_more(fake_group):
    ours, theirs = launches(vocab_mean(*inputs(tokens=2, width=9000), fake_group(8)[0]))
    assert ours == ["statistics", "join", "finish", "total", "gradient"]
    assert theirs == ["_assert_async", "fill_"]


def test_each_tensor_that_is_converted_takes_one_more(fake_group):
    logits, target = inputs()
    options = {"class_weight": torch.ones(8 * WIDTH), "temperature": torch.ones(TOKENS)}
    _, theirs = launches(vocab_mean(logits, target.int(), fake_group(8)[0], **options))
    assert theirs == ["_assert_async", "copy_", "copy_", "copy_", "fill_"]


def test_a_sequence_mean_takes_nine(fake_group):
    arguments = *inputs(), fake_group(8)[0]
    ours, theirs = launches(
        lambda: impls.vocab_sequence_parallel_cross_entropy(*arguments, reduction="mean", backend="triton")
    )
    assert ours == ["statistics", "finish", "header", "total", "gradient"]
    assert theirs == ["_assert_async", "fill_", "sum", "zero_"]


def test_a_mesh_mean_takes_nine(fake_group):
    fake_group(8)
    mesh, (logits, target) = init_device_mesh("cpu", (2, 2, 2)), inputs()
    placed = [Shard(0), Shard(1), Shard(2)]
    plan = impls.infer_cross_entropy_placements(3, logits=placed)
    logits = DTensor.from_local(logits.view(2, -1, WIDTH), mesh, plan.logits)
    target = DTensor.from_local(target.view(2, -1), mesh, plan.target)
    ours, theirs = launches(
        lambda: impls.mesh_cross_entropy(logits, target, reduction="mean", backend="triton").to_local()
    )
    assert ours == ["statistics", "finish", "header", "total", "gradient"]
    assert theirs == ["_assert_async", "fill_", "sum", "zero_"]


@pytest.mark.parametrize(("divergence", "more"), [("forward_kl", []), ("jsd", ["pair_mixture"])])
def test_a_distillations_mean(fake_group, divergence, more):
    (student, _), (teacher, _) = inputs(tokens=2, width=9000), inputs(tokens=2, width=9000)
    options = {"group": fake_group(8)[0], "divergence": divergence, "reduction": "mean", "backend": "triton"}
    ours, theirs = launches(lambda: impls.vocab_parallel_distillation(student, teacher, **options))
    assert ours == ["header", "pair_statistics", "pair_join", "pair_finish", *more, "total", "pair_gradient"]
    assert theirs == sorted(["_assert_async", "fill_", "zero_", *(["add_", "copy_", "sum", "sum"] if more else [])])


def test_log_probs_over_candidates_are_checked_in_a_few(fake_group):
    options = {"candidates": torch.arange(64).repeat(TOKENS, 1), "group": fake_group(8)[0], "backend": "triton"}
    logits, target = inputs()
    ours, theirs = launches(lambda: impls.vocab_parallel_log_probs(logits, target, **options).sum())
    assert ours == ["locate", "header", "gather", "statistics", "finish", "gradient", "scatter"]
    assert {"sort", "_assert_async"} < set(theirs)
    assert len(theirs) <= 14, theirs


def linear_mean(group, chunks, classes=WIDTH, with_bias=False, **options):
    (hidden, target), (weight, _) = inputs(chunks * 8, 64), inputs(classes, 64)
    bias = torch.zeros(classes, requires_grad=True) if with_bias else None
    options = {"group": group, "bias": bias, "chunk_size": 8, "reduction": "mean", "backend": "triton"} | options
    return lambda: impls.linear_cross_entropy(hidden, weight, target, **options)


@pytest.mark.parametrize(
    ("options", "each", "products"),
    [({}, 7, 3), ({"classes": 9000}, 8, 3), ({"with_bias": True}, 9, 4)],
    ids=["plain", "split rows", "bias, whose gradient is a product with ones"],
)
def test_each_chunk_of_a_linear_mean(fake_group, options, each, products):
    group, _ = fake_group(8)
    two, three = ([*ours, *theirs] for ours, theirs in (launches(linear_mean(group, n, **options)) for n in (2, 3)))
    assert len(three) - len(two) == each
    assert three.count("mm") + three.count("addmm") == 3 * products


@pytest.mark.parametrize(("recompute", "each"), [(False, 3), (True, 6)])
def test_each_tile_of_a_linear_mean(fake_group, recompute, each, monkeypatch):
    """Kept logits take a product and a kernel forward, and a kernel backward, before two products for all classes."""
    group, _ = fake_group(8)
    monkeypatch.setattr(linear_schedule, "tile_width", lambda *arguments: 512)
    calls = (linear_mean(group, 2, 512 * tiles, chunk_size=None, recompute=recompute) for tiles in (2, 3))
    two, three = ([*ours, *theirs] for ours, theirs in map(launches, calls))
    assert len(three) - len(two) == each


def test_no_chunk_allocates_anything_of_the_weights_size(fake_group):
    call = linear_mean(fake_group(8)[0], 5)
    with rehearsal.as_if_on_a_gpu(), rehearsal.recording_launches(), profile(profile_memory=True) as recorded:
        call()
    fp32_sum, bf16_gradient = WIDTH * 64 * 4, WIDTH * 64 * 2
    assert [size for size in rehearsal.allocations(recorded) if size >= bf16_gradient] == [fp32_sum]
