"""The losses under torch's own machinery."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

from impls import headers, kernels, linear_chunks
from tests.impls import calls


@pytest.fixture
def fake_group():
    """Rank 0 of ``world`` ranks, whose collectives do nothing."""

    def start(world):
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world)
        return dist.group.WORLD, init_device_mesh("cpu", (world,))

    yield start
    dist.destroy_process_group()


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


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_nor_do_the_ops_insides(backend, monkeypatch):
    """On meta tensors an op runs only its fake, so call the real bodies, with the Triton launch cut off."""
    from impls.kernels import triton_kernels

    launches = []
    for kernel in (triton_kernels.stats_kernel, triton_kernels.grad_kernel):
        monkeypatch.setattr(kernel, "run", lambda **arguments: launches.append(arguments))
    hidden, weight = (torch.empty(size, 8, device="meta", dtype=torch.bfloat16) for size in (6, 9))
    column, per_token = torch.empty(6, device="meta", dtype=torch.long), torch.empty(4, 6, device="meta").double()
    rows = (column, weight[:, 0], per_token[0], 7, 3.0, True, True, backend)
    assert kernels.row_stats.body(hidden @ weight.T, *rows).shape == (6, 6)
    grads = linear_chunks.head_grads.body(
        hidden, weight, None, *rows, torch.bfloat16, 4, per_token[0], per_token, [True] * 3
    )
    assert [grad.dtype for grad in grads] == [torch.float32] * 3
    assert headers.judge.body(per_token[:, :5], "vocab", None, 7, 7, False).is_meta
    assert len(launches) == (3 if backend == "triton" else 0)
    assert all(value.is_meta for launch in launches for value in launch.values() if torch.is_tensor(value))


def test_opcheck():
    torch.manual_seed(0)
    hidden, weight, column = torch.randn(6, 4), torch.randn(5, 4), torch.randint(5, (6,))
    rows = (column, torch.rand(5), torch.rand(6).double(), 4, 3.0, True, True, "torch")
    backward = torch.rand(6).double(), torch.rand(4, 6).double()
    table = torch.tensor([[0.0, 3, 0, 2, 1]], dtype=torch.float64)
    for op, arguments in [
        (kernels.row_stats, (hidden @ weight.T, *rows)),
        (kernels.row_grad, (hidden @ weight.T, *rows, *backward, True)),
        (linear_chunks.head_stats, (hidden, weight, None, *rows, torch.float32, 4)),
        (linear_chunks.head_grads, (hidden, weight, None, *rows, torch.float32, 4, *backward, [True, True, False])),
        (headers.judge, (table, "vocab", None, None, None, True)),
    ]:
        assert set(torch.library.opcheck(op.op, arguments).values()) == {"SUCCESS"}
