"""The losses under torch's own machinery."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import impls
from impls import kernels
from impls._core import linear_chunks, linear_tiles, token_shards
from impls._core.arguments import Keywords, LinearInputs, checked
from impls._core.linear_schedule import Schedule
from tests.impls import calls


@pytest.mark.parametrize("name", calls.NAMES)
def test_gradcheck(name, fake_group):
    assert torch.autograd.gradcheck(*calls.make(name, *fake_group(1)))


@pytest.mark.parametrize("name", calls.NAMES)
def test_a_gradient_penalty_raises(name, fake_group):
    function, inputs = calls.make(name, *fake_group(1))
    first, *others = inputs
    plain = torch.autograd.grad(function(first * first, *others).sum(), first)
    gradient = torch.autograd.grad(function(first * first, *others).sum(), first, create_graph=True)
    torch.testing.assert_close(gradient, plain)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(gradient[0].square().sum(), first)


@pytest.mark.parametrize("name", calls.NAMES)
def test_a_hessian_vector_product_raises(name, fake_group):
    function, inputs = calls.make(name, *fake_group(1))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.functional.hvp(lambda *x: function(*x).sum(), inputs, inputs)


@pytest.mark.parametrize("name", calls.NAMES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing_on_two_ranks(on_ranks, name, reentrant):
    def run(rank):
        function, inputs = calls.make(name, dist.group.WORLD, init_device_mesh("cpu", (2,)))
        result = checkpoint(function, *inputs, use_reentrant=reentrant)
        (result * result).sum().backward()
        got = result, tuple(each.grad for each in inputs)
        torch.testing.assert_close(got, calls.with_gradients(function, inputs))

    on_ranks(2, run)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="torch 2.8 has no collectives for meta tensors")
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("name", [name for name in calls.NAMES if name != "mesh"])
def test_the_gpu_path_has_no_host_sync_and_no_stray_tensor(name, backend, fake_group):
    function, inputs = calls.make(name, *fake_group(4), device="meta", dtype=torch.bfloat16, backend=backend)
    result, gradients = calls.with_gradients(function, inputs)
    assert result.is_meta
    assert [(g.shape, g.dtype, g.device) for g in gradients] == [(x.shape, x.dtype, x.device) for x in inputs]


@pytest.mark.slow
def test_opcheck():
    torch.manual_seed(0)
    hidden, weight, target = torch.randn(6, 4), torch.randn(5, 4), torch.randint(4, (6,))
    logits, dtype, needs = hidden @ weight.T, torch.float32, [True, True, False]
    given = {"label_smoothing": 0.1, "class_weight": torch.rand(5), "temperature": torch.rand(6) + 1, "softcap": 3.0}
    options = checked(logits, 5, Keywords(reduction="mean", with_entropy=True, **given), vocab_size=4)
    message = kernels.summarize(logits, None, target, options)
    results = kernels.finish(message, target, options)
    upstream = torch.rand(6), torch.rand(6), torch.rand(()).double()
    linear, schedule = LinearInputs(hidden, weight, None), Schedule(chunk_size=4, tile_width=2, dtype=dtype)
    kept = linear_tiles.tile_message(linear, target, schedule, options)[1:]
    for op, arguments in [
        (kernels.summarize, (logits, None, target)),
        (kernels.finish, (message, target)),
        (kernels.total, (results, None, dtype)),
        (kernels.gradient, (logits, None, results, *upstream)),
        (token_shards.rank_payload, (results, target, 0, 2, 0, 6, 12, True)),
        (linear_tiles.tile_message, (*linear, target, *schedule)),
        (linear_tiles.tile_gradients, (*linear, *kept, results, *upstream, needs, None, *schedule)),
        (linear_chunks.linear_single_pass, (*linear, target, needs, *schedule._replace(single_pass=True))),
    ]:
        verdicts = torch.library.opcheck(op.op, (*arguments, *options))
        assert set(verdicts.values()) == {"SUCCESS"}


def test_no_per_token_result_is_a_view():
    """FSDP2 hooks a module's output, and loses the whole update if that is a view that is then changed in place."""
    hidden, weight, target = torch.randn(3, 2, 4, requires_grad=True), torch.randn(5, 4), calls.TARGET
    logits, sampled = hidden @ weight.T, {"candidates": torch.arange(5).expand(3, 2, 5), "return_entropy": True}
    teacher, top = logits.detach().flip(-1), logits.detach().log_softmax(-1).topk(2)
    results = [
        *impls.vocab_parallel_log_probs(logits, target, return_entropy=True),
        *impls.vocab_parallel_log_probs(logits, target, **sampled),
        *impls.linear_log_probs(hidden, weight, target, return_entropy=True),
        *impls.linear_log_probs(hidden, weight, target, **sampled),
        *impls.FusedLinearForPPO(ignore_index=-100)(hidden, weight, target),
        impls.vocab_parallel_cross_entropy(logits, target),
        impls.linear_cross_entropy(hidden, weight, target),
        impls.linear_next_token_cross_entropy(hidden, weight, target, reduction="none"),
        impls.vocab_parallel_distillation(logits, teacher),
        impls.vocab_parallel_top_k_distillation(logits, *top),
        impls.linear_distillation(hidden, weight, hidden.detach(), -weight, mask=target >= 0),
    ]
    assert [index for index, each in enumerate(results) if each._is_view()] == []
