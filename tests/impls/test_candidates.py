"""Log-probs over the classes that sampling kept, beside what the suite judges."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.profiler import profile

import impls
from tests.impls.candidate_cases import agree_on_random_candidates, drawn, masked
from tests.impls.rehearsal import as_if_on_a_gpu, ends_in_a_device_assert
from tests.marks import slow


def of_logits(logits, target, **options):
    return impls.vocab_parallel_log_probs(logits, target, **options)


def fused(logits, target, **options):
    return impls.linear_log_probs(torch.eye(len(logits)), logits.T, target, **options)


each_form = pytest.mark.parametrize("loss", [of_logits, fused])


@each_form
def test_the_softmax_is_over_the_candidates_alone(on_ranks, loss):
    def run(rank):
        logits = torch.arange(4.0).view(1, 4).chunk(2, -1)[rank]
        return float(loss(logits, torch.tensor([3]), candidates=torch.tensor([[2, 3, -1]]), group=dist.group.WORLD))

    assert on_ranks(2, run) == pytest.approx([-0.3133] * 2, abs=1e-4)


@pytest.mark.parametrize("backend", ["auto", slow("torch")])
def test_it_is_masking_whole_logits(backend):
    agree_on_random_candidates(backend, 80)


@each_form
@pytest.mark.parametrize(
    ("target", "candidates", "words"),
    [
        (1, [0, 3, -1], r"class id 1 for the token at \[1\], which is not among its candidates"),
        (-1, [0, 3, -1], "class id -1 for the token"),
        (0, [-1, -1, -1], "not among its candidates"),
        (3, [3, 0, 3], "class id 3 twice for the token"),
        (0, [0, 4, 1], "candidates holds class id 4 on rank 0, which is out of range for 4 classes"),
        (0, [0, -100, -100], "candidates holds class id -100 on rank 0, .* is not the padding, -1"),
        (0, [0, 2**32 + 1, -1], "out of range"),
    ],
)
def test_bad_candidates_are_an_error_on_every_rank_or_on_a_gpu_an_assert(on_ranks, loss, target, candidates, words):
    def run(rank):
        inputs = torch.zeros(2, 2), torch.tensor([1, target])
        options = {"candidates": torch.tensor([[1, 2, -1], candidates]), "group": dist.group.WORLD}
        with pytest.raises(ValueError, match=words):
            loss(*inputs, **options)
        with ends_in_a_device_assert():
            loss(*inputs, **options)
        with as_if_on_a_gpu(), pytest.raises(ValueError, match=words):
            loss(*inputs, validate=True, **options)

    on_ranks(2, run)


@each_form
@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"candidates": torch.zeros(2).long()}, ValueError, r"the tokens' shape, \[2\], and then an axis of k"),
        ({"candidates": torch.zeros(2, 0).long()}, ValueError, "at least 1"),
        ({"candidates": torch.ones(2, 4).bool()}, TypeError, "candidates must hold class ids"),
        ({"candidates": [[0], [0]]}, TypeError, "candidates must be a tensor"),
        ({"candidates": torch.tensor([[0, 3]] * 2), "vocab_size": 3}, ValueError, "out of range for 3 classes"),
        (
            {"candidates": torch.zeros(2, 1).long(), "temperature": torch.tensor([1.0, 0]), "softcap": 2.0},
            ValueError,
            "temperature must be positive",
        ),
    ],
)
def test_other_bad_input_is_named(loss, options, error, words):
    with pytest.raises(error, match=words):
        loss(torch.zeros(2, 4), torch.zeros(2).long(), **options)


@each_form
def test_each_shards_own_top_k_is_an_error_or_on_a_gpu_an_assert(on_ranks, loss):
    def run(rank):
        inputs = torch.zeros(1, 3), torch.tensor([0])
        options = {"candidates": torch.tensor([[rank, 2]]), "group": dist.group.WORLD}
        with pytest.raises(ValueError, match="the same on every rank"):
            loss(*inputs, **options)
        with ends_in_a_device_assert():
            loss(*inputs, **options | {"candidates": torch.tensor([[0, 1 + rank]])})

    on_ranks(2, run)


def test_validate_compares_the_candidates(on_ranks):
    def run(rank):
        for candidates in (torch.tensor([[0, 1 + rank]]), torch.tensor([[0]]) if rank else None):
            with pytest.raises(ValueError, match="candidates must match across ranks"):
                of_logits(
                    torch.zeros(1, 2), torch.tensor([0]), candidates=candidates, group=dist.group.WORLD, validate=True
                )

    on_ranks(2, run)


def test_the_entropy_needs_a_candidate_at_each_kept_token():
    logits, candidates = torch.zeros(2, 4), torch.tensor([[3, 1], [-1, -1]])
    got = impls.vocab_parallel_entropy(logits, candidates=candidates, mask=torch.tensor([True, False]))
    assert got.tolist() == pytest.approx([math.log(2), 0])
    with pytest.raises(ValueError, match=r"the token at \[1\] has no candidates"):
        impls.vocab_parallel_entropy(logits, candidates=candidates)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_nothing_that_is_left_out_is_read(backend):
    hidden, weight = torch.tensor([[1.0], [math.nan]]), torch.tensor([[math.nan], [1.0], [1.0]])
    inputs = hidden.requires_grad_(), weight.requires_grad_()
    options = {"temperature": torch.tensor([1.0, 0]), "softcap": 5.0, "backend": backend}
    got = impls.linear_log_probs(*inputs, torch.tensor([1, -100]), candidates=torch.tensor([[1, -1, 2]] * 2), **options)
    assert got.tolist() == pytest.approx([-math.log(2), 0])
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(got.sum(), inputs))


@pytest.mark.parametrize("is_fused", [False, True])
def test_only_the_gradient_is_large(is_fused):
    torch.manual_seed(0)
    target, candidates = drawn((64,), 4000, 4)
    shapes = [(64, 16), (4000, 16)] if is_fused else [(64, 4000)]
    inputs = [torch.randn(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    with profile(profile_memory=True) as recorded:
        loss = impls.linear_log_probs if is_fused else impls.vocab_parallel_log_probs
        torch.autograd.grad(loss(*inputs, target, candidates=candidates).sum(), inputs)
    large = [size for event in recorded.events() if (size := event.self_cpu_memory_usage) >= 64 * 1000]
    assert large == pytest.approx([inputs[-1].nbytes], abs=2)


def test_an_uneven_dtensor_head_gets_its_gradient(on_ranks):
    def run(rank):
        torch.manual_seed(0)
        hidden, weight = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((6, 3), (7, 3)))
        (target, candidates), mesh = drawn((6,), 7, 4), init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
        head = distribute_tensor(weight.detach(), mesh, [Shard(0)]).requires_grad_()
        got = torch.autograd.grad(
            impls.linear_log_probs(hidden, head, target, candidates=candidates).sum(), (hidden, head)
        )
        right = torch.autograd.grad(masked(hidden @ weight.T, target, candidates)[0].sum(), (hidden, weight))
        torch.testing.assert_close((got[0], got[1].full_tensor()), right)

    on_ranks(2, run)
