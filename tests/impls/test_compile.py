"""Under ``torch.compile``, every loss gives the results and the errors that it gives eagerly."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import impls
from tests.impls import calls
from tests.impls.rehearsal import as_if_on_a_gpu, ends_in_a_device_assert


def compiled(function, backend="inductor", **keywords):
    torch._dynamo.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **keywords)


def refuses(function, inputs, words, on_gpu):
    with ends_in_a_device_assert() if on_gpu else pytest.raises(ValueError, match=words):
        function(*inputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vocab", "linear_mean"])
def test_one_graph_gives_the_eager_results_on_two_ranks(on_ranks, name):
    def run(rank):
        function, inputs = calls.make(name, dist.group.WORLD, init_device_mesh("cpu", (2,)))
        got = calls.with_gradients(compiled(function, "aot_eager"), inputs)
        torch.testing.assert_close(got, calls.with_gradients(function, inputs))

    on_ranks(2, run)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vocab", "linear_mean", "ppo"])
def test_dynamic_shapes_with_no_group(name):
    function, inputs = calls.make(name, None)
    got = calls.with_gradients(compiled(function, "aot_eager", dynamic=True), inputs)
    torch.testing.assert_close(got, calls.with_gradients(function, inputs))


@pytest.mark.slow
@pytest.mark.parametrize("on_gpu", [False, True], ids=["raising", "asserting"])
@pytest.mark.parametrize("name", calls.NAMES)
def test_inductor_keeps_the_results_and_the_check_of_class_ids(on_ranks, name, on_gpu):
    def run(rank):
        target = calls.TARGET.clone()
        function, inputs = calls.make(name, dist.group.WORLD, init_device_mesh("cpu", (2,)), target=target)
        right = calls.with_gradients(function, inputs)
        with as_if_on_a_gpu() if on_gpu else contextlib.nullcontext():
            function = compiled(function)
            torch.testing.assert_close(calls.with_gradients(function, inputs), right)
        target.copy_(calls.BAD_TARGET)
        refuses(function, inputs, "class id 99", on_gpu)

    on_ranks(2, run)


@pytest.mark.slow
@pytest.mark.parametrize("on_gpu", [False, True], ids=["raising", "asserting"])
@pytest.mark.parametrize(
    ("name", "step", "words"),
    [
        ("vocab", 6, "gap at 5:6"),
        ("vocab", 4, "overlap at 4"),
        ("sequence", 4, "gap at 3:4"),
        ("sequence", 2, "overlap at 2"),
        ("linear", 6, "gap at 5:6"),
        ("linear_mean", 4, "overlap at 4"),
        ("ppo", 6, "gap at 5:6"),
    ],
)
def test_inductor_keeps_the_check_of_the_shards(on_ranks, name, step, words, on_gpu):
    def run(rank):
        placed = {"seq_start": rank * step, "seq_len": 6} if name == "sequence" else {"vocab_start": rank * step}
        function, inputs = calls.make(name, dist.group.WORLD, **placed)
        refuses(compiled(function), inputs, words, on_gpu)

    on_ranks(2, run)


@pytest.mark.slow
def test_inductor_refuses_a_bad_id_with_no_group_and_no_option(on_ranks):
    def run(rank):
        with pytest.raises(ValueError, match="class id 99"):
            compiled(impls.vocab_parallel_cross_entropy)(torch.zeros(2, 3), torch.tensor([1, 99]), group=None)

    on_ranks(2, run)  # where Inductor has already started up


@pytest.mark.slow
def test_inductor_refuses_uneven_shards_with_no_start(on_ranks):
    def run(rank):
        group = dist.group.WORLD
        function = compiled(lambda logits, target: impls.vocab_parallel_cross_entropy(logits, target, group=group))
        with pytest.raises(ValueError, match="pass each rank's own vocab_start"):
            function(torch.zeros(2, 3 - rank), torch.tensor([0, 1]))

    on_ranks(2, run)


@pytest.mark.parametrize(
    ("name", "backend", "dynamic"),
    [
        pytest.param("vocab", "aot_eager", False, marks=pytest.mark.slow),
        pytest.param("vocab", "inductor", True, marks=pytest.mark.slow),
        pytest.param("sequence", "inductor", False, marks=pytest.mark.slow),
        pytest.param("linear_mean", "inductor", False, marks=pytest.mark.slow),
    ],
)
def test_validate_works_in_one_graph(on_ranks, name, backend, dynamic):
    def run(rank):
        class_weight = torch.ones(5 if name == "sequence" else 10)
        function, inputs = calls.make(name, dist.group.WORLD, validate=True, class_weight=class_weight)
        right = calls.with_gradients(function, inputs)
        function = compiled(function, backend, dynamic=dynamic)
        torch.testing.assert_close(calls.with_gradients(function, inputs), right)
        class_weight.add_(rank)
        with pytest.raises(ValueError, match="class_weight must match across ranks"):
            function(*inputs)

    on_ranks(2, run)
