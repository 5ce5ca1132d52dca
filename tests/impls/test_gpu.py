"""On a real GPU. These need no native kernels, and no package but torch, Triton, numpy and pytest."""

import pytest
import torch

from tests.impls import calls

pytestmark = pytest.mark.gpu
each_loss = pytest.mark.parametrize("name", [name for name in calls.NAMES if name != "mesh"])


def on_the_cpu(name, dtype):
    return calls.with_gradients(*calls.make(name, None, dtype=dtype, backend="torch"))


@each_loss
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.bfloat16, 2**-5)])
def test_a_gpu_matches_the_cpu_without_a_host_sync(name, dtype, tolerance):
    """In bf16 a GPU rounds the logits' gradient on its way into a product, and a CPU does not."""
    function, inputs = calls.make(name, None, device="cuda", dtype=dtype)
    calls.with_gradients(function, inputs)  # compiling may sync
    torch.cuda.set_sync_debug_mode("error")
    try:
        result, gradients = calls.with_gradients(function, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    right_result, right_gradients = on_the_cpu(name, dtype)
    for got, right in zip((result, *gradients), (right_result, *right_gradients), strict=True):
        torch.testing.assert_close(got.cpu(), right, rtol=0, atol=tolerance * right.abs().max().item())


@each_loss
def test_a_bad_class_id_gives_nan_and_no_device_assert(name):
    function, inputs = calls.make(name, None, device="cuda", target=calls.BAD_TARGET)
    result, gradients = calls.with_gradients(function, inputs)
    assert result.flatten()[-1].isnan()
    assert all(gradient.isnan().any() for gradient in gradients)


@each_loss
def test_a_cuda_graph_replays_on_new_inputs(name):
    function, inputs = calls.make(name, None, device="cuda")
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        calls.with_gradients(function, inputs)
    with torch.cuda.graph(graph, stream=side):
        captured = calls.with_gradients(function, inputs)
    inputs[0].detach().mul_(2)
    graph.replay()
    fresh = tuple(each.detach().requires_grad_() for each in inputs)
    torch.testing.assert_close(captured, calls.with_gradients(function, fresh))


@pytest.mark.parametrize("name", ["vocab", "linear_mean"])
def test_inductor_matches_the_cpu(name):
    function, inputs = calls.make(name, None, device="cuda")
    got = calls.with_gradients(torch.compile(function, fullgraph=True), inputs)
    torch.testing.assert_close(got, on_the_cpu(name, torch.float64), check_device=False)
