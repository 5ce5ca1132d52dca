import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.profiler import profile

import impls
from tests.impls.rehearsal import as_if_on_a_gpu


def head(dtype=torch.float32):
    torch.manual_seed(0)
    return torch.randn(2, 5, 4).to(dtype), torch.randn(7, 4).to(dtype), torch.randint(7, (2, 5))


@pytest.mark.parametrize(
    ("reduction", "trained", "products"),
    [("none", (0, 1), 3), ("none", (0,), 2), ("none", (1,), 2), ("mean", (0, 1), 3), ("mean", (1,), 2)],
)
def test_no_product_is_made_that_is_not_needed(reduction, trained, products):
    arguments = head()
    for index in trained:
        arguments[index].requires_grad_()
    with profile() as recorded:
        impls.linear_cross_entropy(*arguments, reduction=reduction).sum().backward()
    assert sum(event.name in ("aten::mm", "aten::addmm") for event in recorded.events()) == products


@pytest.mark.parametrize(
    ("options", "products", "collectives"),
    [
        ({"reduction": "mean"}, 3 * 3, 3 + 1),
        ({"reduction": "sum"}, 3 * 3, 3 + 1),
        ({"reduction": "mean", "recompute": True, "chunk_size": None}, 4, 1 + 1),
        ({"reduction": "mean", "chunk_size": None}, 3, 1 + 1),
        ({"reduction": "none", "chunk_size": None}, 3, 1 + 1),
    ],
    ids=str,
)
def test_each_way_has_its_products_and_collectives_on_two_ranks(on_ranks, options, products, collectives):
    def run(rank):
        hidden, weight, target = head()
        group, part = dist.group.WORLD, slice(4 * rank, 4 * rank + 4)
        inputs = hidden.requires_grad_(), weight.requires_grad_()
        before = group._get_sequence_number_for_group()
        with profile() as recorded:
            own = {"group": group, "vocab_start": part.start, "chunk_size": 4}
            loss = impls.linear_cross_entropy(hidden, weight[part], target, **own | options)
            to_hidden, to_weight = torch.autograd.grad(loss.sum(), inputs)
        right = F.cross_entropy((hidden @ weight.T).mT, target, reduction=options["reduction"])
        right_to_hidden, right_to_weight = torch.autograd.grad(right.sum(), inputs)
        torch.testing.assert_close((loss, to_hidden, to_weight[part]), (right, right_to_hidden, right_to_weight[part]))
        made = sum(event.name in ("aten::mm", "aten::addmm") for event in recorded.events())
        return made, group._get_sequence_number_for_group() - before

    assert on_ranks(2, run) == [(products, collectives)] * 2


def test_a_weight_that_is_frozen_on_one_rank_leaves_the_ranks_in_step(on_ranks):
    def run(rank):
        hidden, weight, target = head()
        weight.requires_grad_(rank == 0)
        return impls.linear_cross_entropy(hidden, weight, target, group=dist.group.WORLD, chunk_size=4, reduction="sum")

    first, second = on_ranks(2, run)
    assert first == second


def test_validate_names_chunks_that_would_not_match(on_ranks):
    def run(rank):
        options = {"group": dist.group.WORLD, "chunk_size": 4 + rank, "reduction": "mean", "validate": True}
        with pytest.raises(ValueError, match="chunk_size must match across ranks"):
            impls.linear_cross_entropy(*head(), **options)
        return impls.linear_cross_entropy(*head(), **options, recompute=True)

    first, second = on_ranks(2, run)
    assert first == second


@pytest.mark.parametrize(
    ("on_gpu", "skip_ignored", "rows"), [(False, None, 3), (False, False, 10), (True, None, 10), (True, True, 3)]
)
def test_ignored_tokens_are_multiplied_only_where_a_host_sync_is_not_allowed(on_gpu, skip_ignored, rows):
    hidden, weight, target = head()
    target.view(-1)[2:9], temperature = -100, torch.rand(2, 5) + 0.5
    with as_if_on_a_gpu() if on_gpu else contextlib.nullcontext(), profile(record_shapes=True) as recorded:
        loss = impls.linear_cross_entropy(hidden, weight, target, temperature=temperature, skip_ignored=skip_ignored)
    assert [event.input_shapes[0] for event in recorded.events() if event.name == "aten::mm"] == [[rows, 4]]
    logits = hidden @ weight.T / temperature[..., None]
    torch.testing.assert_close(loss, F.cross_entropy(logits.mT, target, reduction="none"))


def test_a_recorded_graph_does_not_keep_which_tokens_were_ignored():
    hidden, weight, target = head()
    graph = make_fx(lambda *inputs: impls.linear_cross_entropy(*inputs, skip_ignored=True))(
        hidden, weight, target.fill_(-100)
    )
    target.fill_(3)
    torch.testing.assert_close(
        graph(hidden, weight, target), F.cross_entropy((hidden @ weight.T).mT, target, reduction="none")
    )


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_no_allocation_is_larger_than_a_chunk(reduction):
    hidden, weight = torch.randn(512, 4, requires_grad=True), torch.randn(2048, 4, requires_grad=True)
    with profile(profile_memory=True) as recorded:
        impls.linear_cross_entropy(
            hidden, weight, torch.randint(2048, (512,)), chunk_size=32, reduction=reduction
        ).sum().backward()
    assert max(event.self_cpu_memory_usage for event in recorded.events()) == 32 * 2048 * 4


def test_a_single_pass_scales_its_gradient_in_place_only_in_the_last_backward(on_ranks):
    def run(rank):
        hidden, weight, target = head()
        inputs = hidden.requires_grad_(), weight.requires_grad_()
        loss = impls.linear_cross_entropy(*inputs, target, group=dist.group.WORLD, reduction="mean", chunk_size=8)
        first = torch.autograd.grad(loss, inputs, retain_graph=True)
        with profile(profile_memory=True) as recorded:
            last = torch.autograd.grad(loss, inputs)
        torch.testing.assert_close(last, first, rtol=0, atol=0)
        assert 0 < max(event.self_cpu_memory_usage for event in recorded.events()) < weight.nbytes

    on_ranks(2, run)


def test_the_ppo_function_has_defaults_and_gives_fp32():
    hidden, weight, ids = head(torch.bfloat16)
    log_probs, entropy = impls.FusedLinearForPPOFunction.apply(hidden.requires_grad_(), weight, ids)
    right = torch.distributions.Categorical(logits=hidden.float() @ weight.float().T)
    torch.testing.assert_close((log_probs, entropy), (right.log_prob(ids), right.entropy()))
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


@pytest.mark.parametrize("name", ["recompute", "skip_ignored"])
def test_a_switch_takes_no_text(name):
    with pytest.raises(TypeError, match=f"{name} must be True"):
        impls.linear_cross_entropy(torch.ones(2, 3), torch.ones(4, 3), torch.tensor([0, 1]), **{name: "false"})
