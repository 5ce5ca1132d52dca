"""What ``F.cross_entropy`` lets through is not swallowed, and what an ignored token holds reaches nothing."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import impls
from tests.impls.kernel_cases import judges_as_the_host_does, propagates_as_torch_does
from tests.impls.rehearsal import as_if_on_a_gpu

each_backend = pytest.mark.parametrize("backend", ["auto", "torch"])


@each_backend
def test_non_finite_logits_and_upstream_gradients_give_what_torch_gives(backend):
    propagates_as_torch_does(backend)


def test_torch_ops_give_nan_exactly_where_the_host_raises():
    judges_as_the_host_does("torch", 600)


@each_backend
def test_an_fp16_gradient_overflows(backend):
    logits = torch.tensor([[1.0, 2, 3, 4]], dtype=torch.float16, requires_grad=True)
    impls.vocab_parallel_cross_entropy(logits, torch.tensor([0]), backend=backend).backward(torch.tensor([2.0**17]))
    assert logits.grad.isinf().tolist() == [[True, False, False, True]]


@each_backend
def test_an_ignored_tokens_temperature_may_be_anything(backend):
    loss = impls.vocab_parallel_cross_entropy(
        torch.zeros(3, 2), torch.tensor([0, -100, -100]), temperature=torch.tensor([1, math.nan, 0]), backend=backend
    )
    assert loss.tolist() == pytest.approx([math.log(2), 0, 0])


@pytest.mark.parametrize(
    ("reduction", "recompute", "skip_ignored"),
    list(itertools.product(["none", "mean"], [False, True], [False, True])),
)
def test_an_ignored_hidden_state_may_be_nan(reduction, recompute, skip_ignored):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((5, 4), (7, 4), (7,))]
    (hidden, weight, bias), target = inputs, torch.tensor([0, -100, 6, -100, 2])
    right = F.cross_entropy(F.linear(*inputs), target, reduction=reduction)
    spoiled = hidden + torch.tensor([0, math.nan, 0, math.inf, 0])[:, None]
    options = {"reduction": reduction, "recompute": recompute, "skip_ignored": skip_ignored, "chunk_size": 2}
    loss = impls.linear_cross_entropy(spoiled, weight, target, bias=bias, **options)
    torch.testing.assert_close(loss, right)
    torch.testing.assert_close(torch.autograd.grad(loss.sum(), inputs), torch.autograd.grad(right.sum(), inputs))


@pytest.mark.parametrize("skip_ignored", [False, True])
@pytest.mark.parametrize("upstream", [math.nan, math.inf])
def test_a_non_finite_upstream_gradient_reaches_the_kept_tokens_of_a_linear_mean(upstream, skip_ignored):
    hidden, weight = torch.randn(3, 4, requires_grad=True), torch.randn(7, 4, requires_grad=True)
    target = torch.tensor([0, -100, 6])
    loss = impls.linear_cross_entropy(hidden, weight, target, reduction="mean", skip_ignored=skip_ignored)
    loss.backward(torch.tensor(upstream))
    assert not weight.grad.isfinite().any()
    assert not hidden.grad[::2].isfinite().any()
    assert not hidden.grad[1].any()


@pytest.mark.parametrize("options", [{}, {"temperature": 4.0}, {"z_loss": 1e-9}], ids=str)
def test_a_loss_scale_rescues_small_fp16_gradients_from_the_products(options):
    """Each wrong class has a probability of 2e-9, which is 0 in fp16 until it is scaled."""
    hidden, target = torch.ones(1, 1, dtype=torch.float16), torch.tensor([0])
    temperature = options.get("temperature", 1)
    weight = (torch.tensor([[20.0], [0], [0]]) * temperature).half().requires_grad_()
    with as_if_on_a_gpu():
        impls.linear_cross_entropy(hidden, weight, target, reduction="mean", **options).backward(torch.tensor(2.0**15))
    assert weight.grad[1:, 0].tolist() == pytest.approx([2**15 * math.exp(-20) / temperature] * 2, rel=2**-7)


@each_backend
def test_a_mean_over_millions_of_tokens_is_exact(backend):
    logits, target = torch.zeros(2**21 + 5, 2, dtype=torch.float16), torch.zeros(2**21 + 5, dtype=torch.long)
    loss = impls.vocab_parallel_cross_entropy(logits, target, reduction="mean", backend=backend)
    assert loss == torch.tensor(math.log(2))
