"""Inputs on which real libraries were wrong, with the values that ``F.cross_entropy`` gives in fp64."""

import math
import os

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.profiler import profile

import impls

INF = math.inf


def halves(rank, row, target, **options):
    """The loss of one row split over two ranks, and this rank's gradient."""
    part = torch.tensor([row], dtype=torch.float32).chunk(2, -1)[rank].clone().requires_grad_()
    loss = impls.vocab_parallel_cross_entropy(part, torch.tensor([target]), group=dist.group.WORLD, **options)
    loss.backward()
    return loss.item(), part.grad[0].tolist()


@pytest.mark.parametrize(
    ("row", "target", "options", "loss", "gradient"),
    [
        ([0, 0, 2, 2], 0, {"label_smoothing": 0.1}, 2.720075, None),
        ([0, -200, -200, -200], 0, {"label_smoothing": 0.1}, 15.0, [0.075, -0.025, -0.025, -0.025]),
        ([1000, -1000, 0, 999], 1, {}, 2000.313262, [0.731059, -1, 0, 0.268941]),
        ([1e8, 1e8], 0, {}, 0.693147, [-0.5, 0.5]),
        ([1e8, 1e8 + 8], 0, {"temperature": 8 / 3}, 3.048587, [-0.357215, 0.357215]),
        ([-INF, -INF, 1, 2], 3, {}, 0.313262, [0, 0, 0.268941, -0.268941]),
        ([0, 1, 2, 3], 0, {"z_loss": 0.0}, 3.440190, [-0.967941, 0.087144, 0.236883, 0.643914]),
        ([-100, -100, -100, 0], 0, {"softcap": 30.0, "vocab_size": 3}, 1.098612, None),
    ],
)
def test_a_row_on_two_ranks(on_ranks, row, target, options, loss, gradient):
    (first, left), (second, right) = on_ranks(2, lambda rank: halves(rank, row, target, **options))
    assert first == second == pytest.approx(loss, rel=1e-7, abs=1e-6)
    assert gradient is None or left + right == pytest.approx(gradient, abs=1e-6)


def test_a_width_past_a_tile_adds_nothing_to_the_sum():
    loss = impls.vocab_parallel_cross_entropy(torch.full((1, 129), -20.0), torch.tensor([0]))
    assert loss.item() == pytest.approx(4.859812)


def test_the_mean_leaves_out_ignored_tokens():
    logits = torch.tensor([[0.0, 1], [2, 0], [0, 3]])
    loss = impls.vocab_parallel_cross_entropy(logits, torch.tensor([0, -100, 1]), reduction="mean")
    assert loss.item() == pytest.approx(0.680925)


@pytest.mark.parametrize(
    ("rows", "targets", "mean"),
    [([[0, 1], [2, 0], [0, 3], [1, 1]], [0, -100, 1, 0], 0.684999), ([[0, 1], [2, 0]], [0, -100], 1.313262)],
)
def test_the_mean_is_over_the_tokens_of_all_ranks(on_ranks, rows, targets, mean):
    def run(rank):
        part = torch.tensor(rows, dtype=torch.float32)[:, None].chunk(2)[rank].clone().requires_grad_()
        target = torch.tensor(targets)[:, None].chunk(2)[rank]
        loss = impls.vocab_sequence_parallel_cross_entropy(part, target, None, reduction="mean")
        loss.backward()
        return loss.item(), part.grad[target == -100].abs().sum().item()

    assert on_ranks(2, run) == [(pytest.approx(mean), 0)] * 2


@pytest.mark.parametrize("target", [4, -1])
def test_a_bad_class_id_raises_on_every_rank(on_ranks, target):
    def run(rank):
        with pytest.raises(ValueError, match=f"class id {target} .* out of range for 4 classes"):
            halves(rank, [0, 1, 2, 3], target)

    on_ranks(2, run)


def test_strided_logits_and_upstream_give_what_their_copies_give():
    torch.manual_seed(0)
    logits, target = torch.randn(5, 3, 7).transpose(0, 1).requires_grad_(), torch.randint(7, (3, 5))
    upstream, before = torch.randn(5, 3).T, logits.detach().clone()
    loss = impls.vocab_parallel_cross_entropy(logits, target)
    right = F.cross_entropy(logits.transpose(1, 2), target, reduction="none")
    first, second = (torch.autograd.grad(loss, logits, upstream, retain_graph=True)[0] for _ in range(2))
    torch.testing.assert_close(first, torch.autograd.grad(right, logits, upstream)[0])
    assert torch.equal(first, second)
    assert torch.equal(logits, before)


def test_a_sharded_head_gives_the_one_device_gradients(on_ranks):
    def run(rank):
        torch.manual_seed(0)
        hidden, weight = torch.randn(9, 4, requires_grad=True), torch.randn(6, 4, requires_grad=True)
        target, mine = torch.randint(6, (9,)), weight.chunk(2)[rank]
        loss = impls.linear_cross_entropy(hidden, mine, target, group=dist.group.WORLD, chunk_size=2 + rank)
        right = F.cross_entropy(hidden @ weight.T, target, reduction="sum")
        to_hidden, to_weight = torch.autograd.grad(right, (hidden, weight))
        got = torch.autograd.grad(loss.sum(), (hidden, mine))
        torch.testing.assert_close(got, (to_hidden, to_weight.chunk(2)[rank]))

    on_ranks(2, run)


def test_ranks_with_three_and_five_tokens_complete(on_ranks):
    def run(rank):
        logits, target = torch.zeros(3 + 2 * rank, 1, 2), torch.zeros(3 + 2 * rank, 1, dtype=torch.long)
        return impls.vocab_sequence_parallel_cross_entropy(logits, target, None, seq_start=3 * rank, seq_len=8)

    for loss in on_ranks(2, run):
        torch.testing.assert_close(loss, torch.full((8, 1), math.log(2)))


def test_the_entropy_alone_has_a_gradient():
    torch.manual_seed(0)
    hidden, weight = torch.randn(5, 3, requires_grad=True), torch.randn(4, 3)
    _, entropy = impls.FusedLinearForPPO(2)(hidden, weight, torch.zeros(5, dtype=torch.long))
    right = torch.distributions.Categorical(logits=hidden @ weight.T).entropy()
    torch.testing.assert_close(torch.autograd.grad(entropy.sum(), hidden), torch.autograd.grad(right.sum(), hidden))


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_the_weight_gradient_of_512_chunks_is_rounded_once(reduction):
    hidden = torch.full((512, 1), 0.3, dtype=torch.bfloat16)
    weight = torch.zeros(3, 1, dtype=torch.bfloat16, requires_grad=True)
    target = torch.zeros(512, dtype=torch.long)
    impls.linear_cross_entropy(hidden, weight, target, chunk_size=1, reduction=reduction).sum().backward()
    assert torch.equal(weight.grad[:, 0], (hidden.double().sum() * torch.tensor([-2, 1, 1]) / 3).bfloat16())


def test_the_bias_is_added_once():
    loss = impls.linear_cross_entropy(
        torch.ones(1, 3), torch.zeros(2, 3), torch.tensor([0]), bias=torch.tensor([0.0, 1])
    )
    assert loss.item() == pytest.approx(1.313262)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_modes_give_the_plain_loss(mode):
    hidden, weight, target = torch.eye(2), torch.tensor([[0.0, 2], [1, 0]], requires_grad=True), torch.tensor([0, 0])
    with mode():
        losses = [
            impls.vocab_parallel_cross_entropy(weight.T, target, reduction="mean"),
            impls.linear_cross_entropy(hidden, weight, target, reduction="mean"),
            -impls.FusedLinearForPPO()(hidden, weight, target)[0].mean(),
        ]
    assert [loss.item() for loss in losses] == pytest.approx([0.720095] * 3)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_nothing_of_the_logits_size_is_made_or_saved(backend):
    """The profiler hears from the allocator, so it sees inside an op, which a dispatch mode does not."""
    logits = torch.randn(32, 8, 50257).transpose(0, 1).requires_grad_()
    target, saved = torch.randint(50257, (8, 32)), []
    with (
        profile(profile_memory=True) as recorded,
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
    ):
        loss = impls.vocab_parallel_cross_entropy(logits, target, 0.1, backend=backend)
    changes = [event.self_cpu_memory_usage for event in recorded.events()]
    assert 0 < max(changes) < logits.nbytes / 100  # the largest allocation
    assert loss.nbytes <= sum(changes) < logits.nbytes / 100  # what is still held
    assert [tensor.data_ptr() for tensor in saved if tensor.numel() > 50257] == [logits.data_ptr()]


@pytest.mark.skipif(not os.environ.get("XENT_HUGE"), reason="takes 9 GiB: set XENT_HUGE=1")
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_the_last_rows_are_right_past_2_31_logits(backend):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    logits = torch.zeros(2**16 + 3, 2**15, dtype=torch.bfloat16, device=device)
    logits[-3:] = torch.randn(3, 2**15)
    target = torch.arange(len(logits), device=device) % 2**15
    loss = impls.vocab_parallel_cross_entropy(logits.requires_grad_(), target, backend=backend)
    loss.sum().backward()
    last = logits[-3:].detach().double().requires_grad_()
    right = F.cross_entropy(last, target[-3:], reduction="none")
    torch.testing.assert_close(loss[-3:], right.float())
    torch.testing.assert_close(
        logits.grad[-3:], torch.autograd.grad(right.sum(), last)[0].bfloat16(), rtol=2**-7, atol=0
    )
