import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile

import impls


def head(dtype=torch.float32):
    torch.manual_seed(0)
    return torch.randn(2, 5, 4).to(dtype), torch.randn(7, 4).to(dtype), torch.randint(7, (2, 5))


@pytest.mark.parametrize(
    ("reduction", "trained", "products"),
    [("none", (0, 1), 4), ("none", (0,), 3), ("none", (1,), 3), ("mean", (0, 1), 3), ("mean", (1,), 2)],
)
def test_no_product_is_made_that_is_not_needed(reduction, trained, products):
    arguments = head()
    for index in trained:
        arguments[index].requires_grad_()
    with profile() as recorded:
        impls.linear_cross_entropy(*arguments, reduction=reduction).sum().backward()
    assert sum(event.name in ("aten::mm", "aten::addmm_") for event in recorded.events()) == products


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_no_allocation_is_larger_than_a_chunk(reduction):
    hidden, weight = torch.randn(512, 4, requires_grad=True), torch.randn(2048, 4, requires_grad=True)
    with profile(profile_memory=True) as recorded:
        impls.linear_cross_entropy(
            hidden, weight, torch.randint(2048, (512,)), chunk_size=32, reduction=reduction
        ).sum().backward()
    assert max(event.self_cpu_memory_usage for event in recorded.events()) == 32 * 2048 * 4


def test_the_ppo_function_has_defaults_and_keeps_the_dtype():
    hidden, weight, ids = head(torch.bfloat16)
    log_probs, entropy = impls.FusedLinearForPPOFunction.apply(hidden.requires_grad_(), weight, ids)
    right = torch.distributions.Categorical(logits=hidden.float() @ weight.float().T)
    torch.testing.assert_close((log_probs, entropy), (right.log_prob(ids).bfloat16(), right.entropy().bfloat16()))
    torch.testing.assert_close(
        torch.autograd.grad(log_probs.sum(), hidden), torch.autograd.grad(right.log_prob(ids).sum(), hidden)
    )


def test_autocast_takes_mixed_dtypes_and_gives_each_its_own_gradient():
    hidden, weight, target = head()
    hidden, weight = hidden.bfloat16().requires_grad_(), weight.requires_grad_()
    with torch.autocast("cpu"):
        loss = impls.linear_cross_entropy(hidden, weight, target, reduction="mean")
    right = F.cross_entropy((hidden.float() @ weight.T).flatten(0, 1), target.flatten())
    torch.testing.assert_close(
        torch.autograd.grad(loss, (hidden, weight)), torch.autograd.grad(right, (hidden, weight))
    )


def test_a_mean_over_weights_of_zero_has_no_gradient():
    hidden, weight, target = head()
    loss = impls.linear_cross_entropy(
        hidden.requires_grad_(), weight, target, class_weight=torch.zeros(7), reduction="mean"
    )
    assert loss.isnan()
    assert not torch.autograd.grad(loss, hidden)[0].any()


@pytest.mark.parametrize(
    ("changed", "error", "words"),
    [
        ({"weight": torch.zeros(7, 3)}, ValueError, r"weight must have shape \[classes, 4\]"),
        ({"weight": torch.zeros(7, 4).half()}, TypeError, "outside autocast they must match"),
        ({"bias": torch.zeros(6)}, ValueError, r"bias must have shape \[7\]"),
        ({"chunk_size": 0}, ValueError, "chunk_size"),
        ({"target": torch.full((2, 5), 7)}, ValueError, "class id 7"),
    ],
)
def test_a_bad_argument_is_named(changed, error, words):
    with pytest.raises(error, match=words):
        impls.linear_cross_entropy(**dict(zip(("hidden", "weight", "target"), head(), strict=True)) | changed)
