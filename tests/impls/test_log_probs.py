import math

import pytest
import torch
import torch.nn.functional as F

import impls


def plain(logits, target, temperature):
    logs, kept = (logits / temperature).log_softmax(-1), target != -100
    chosen = logs.gather(-1, target.clamp(min=0)[..., None]).squeeze(-1)
    return torch.stack([chosen, -(logs.exp() * logs).sum(-1)]) * kept


def inputs(dtype=torch.float64):
    torch.manual_seed(0)
    factors = [torch.randn(shape).to(dtype).requires_grad_() for shape in ((2, 3, 4), (7, 4), (7,))]
    return factors, torch.tensor([[0, -100, 6], [3, 2, -100]])


def with_gradients(result, factors):
    return result, torch.autograd.grad(result.square().sum(), factors)


@pytest.mark.parametrize("form", ["logits", "fused", "fused, with ignored tokens multiplied"])
def test_log_probs_and_entropy_are_those_of_plain_torch(form):
    factors, target = inputs()
    options = {"return_entropy": True, "temperature": 0.7}
    if form == "logits":
        got = impls.vocab_parallel_log_probs(F.linear(*factors), target, **options)
    else:
        options |= {"bias": factors[2], "chunk_size": 3, "skip_ignored": form == "fused"}
        got = impls.linear_log_probs(*factors[:2], target, **options)
    right = plain(F.linear(*factors), target, 0.7)
    torch.testing.assert_close(with_gradients(torch.stack(got), factors), with_gradients(right, factors))


def test_without_entropy_there_is_one_result():
    factors, target = inputs()
    right = with_gradients(plain(F.linear(*factors[:2]), target, 1)[0], factors[:2])
    for got in (
        impls.linear_log_probs(*factors[:2], target),
        impls.vocab_parallel_log_probs(F.linear(*factors[:2]), target),
    ):
        torch.testing.assert_close(with_gradients(got, factors[:2]), right)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_masked_column_adds_no_entropy_and_a_masked_token_has_none(backend):
    logits = torch.tensor([[-math.inf, 1, 1, 1], [math.nan, 0, 0, 0]], requires_grad=True)
    entropy = impls.vocab_parallel_entropy(logits, mask=torch.tensor([True, False]), backend=backend)
    assert entropy.tolist() == pytest.approx([math.log(3), 0])
    torch.testing.assert_close(torch.autograd.grad(entropy.sum(), logits)[0], torch.zeros(2, 4))


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_column_at_the_lowest_number_has_no_gradient_under_a_loss_scale(backend):
    logits = torch.tensor([[0, 0, torch.finfo().min]], requires_grad=True)
    scaled = 1024 * impls.vocab_parallel_entropy(logits, backend=backend)
    torch.testing.assert_close(torch.autograd.grad(scaled.sum(), logits)[0], torch.zeros(1, 3))


def test_the_ppo_module_can_ignore_tokens_and_gives_fp32_unless_asked_for_less():
    (hidden, weight, _), target = inputs(torch.bfloat16)
    with pytest.raises(ValueError, match="class id -100"):
        impls.FusedLinearForPPO()(hidden, weight, target)
    assert (
        impls.FusedLinearForPPO(result_dtype=torch.bfloat16)(hidden, weight, target.clamp(min=0))[0].dtype
        == torch.bfloat16
    )
    got = impls.FusedLinearForPPO(ignore_index=-100)(hidden, weight, target)
    torch.testing.assert_close(torch.stack(got), plain(F.linear(hidden.float(), weight.float()), target, 1))
