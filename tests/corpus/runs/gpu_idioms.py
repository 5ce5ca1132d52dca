"""What GPU scripts call, each with what it must give under the stand-ins. It runs on two ranks."""

import io
import threading

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

dist.init_process_group("cpu:gloo,cuda:nccl")
rank = dist.get_rank()
torch.cuda.set_device(f"cuda:{rank}")
assert (torch.cuda.current_device(), torch.accelerator.device_count()) == (rank, 2)
assert dist.init_device_mesh("cuda", (2,)).device_type == "cpu"


class MakesOneInBackward(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: torch.full_like(gradient, 7, device="cuda"))


x = torch.ones(2, device=torch.cuda.current_device(), requires_grad=True)
MakesOneInBackward.apply(x).sum().backward()
assert x.grad.tolist() == [7, 7]
made = []
thread = threading.Thread(target=lambda: made.append(x.new_zeros(1, device="cuda", pin_memory=True)))
thread.start()
thread.join()
with torch.device("cuda"):
    made += [torch.nn.Linear(1, 1).weight, torch.cuda.FloatTensor([1]), x.to(0), x.type("torch.cuda.HalfTensor")]
with torch.device("meta"):
    assert torch.empty(1).is_meta
saved = io.BytesIO()
torch.save(x, saved)
made.append(torch.load(io.BytesIO(saved.getvalue()), map_location="cuda:0"))
assert [each.device.type for each in made] == ["cpu"] * 6
assert x.type() == "torch.cuda.FloatTensor"
assert torch.jit.CompilationUnit("def f(x):\n return torch.zeros_like(x)\n").f(x).sum() == 0

for context, dtype in (
    (torch.autocast("cuda"), torch.float16),
    (torch.autocast("cuda", torch.bfloat16), torch.bfloat16),
):
    with context:
        assert (x[None] @ x[:, None]).dtype == dtype
        assert torch.is_autocast_enabled()
assert torch.amp.GradScaler().is_enabled()

state = torch.cuda.get_rng_state()
first = torch.rand(3, device="cuda")
torch.cuda.set_rng_state(state)
assert torch.equal(first, torch.rand(3, device="cuda"))
with torch.random.fork_rng(devices=[rank]):
    first = torch.rand(3)
assert torch.equal(first, torch.rand(3))
assert (torch.cuda.memory_summary(), torch.cuda.utilization()) == ("", 0)
torch.cuda.manual_seed(rank)
assert torch.initial_seed() != rank
assert isinstance(torch.Generator("cuda").manual_seed(1), torch.Generator)

own, stacked = torch.full((3,), rank + 1.0, device="cuda"), torch.empty(2, 3, device="cuda")
dist.all_gather_into_tensor(stacked, own)
assert stacked[:, 0].tolist() == [1, 2]
dist.all_gather_into_tensor(stacked.view(-1), own.clone().requires_grad_())  # as trl gathers its metrics
dist.reduce_scatter_tensor(own, stacked, dist._make_nccl_premul_sum(0.25))
assert (own[0], stacked[:, 0].tolist()) == ((rank + 1) / 2, [1, 2])
dist.all_reduce(own, dist._make_nccl_premul_sum(4.0))
assert own[0] == 6
received = [torch.empty(rank + 1) for _ in range(2)]
dist.all_to_all(received, [torch.full((size,), float(rank)) for size in (1, 2)])
assert [each.tolist() for each in received] == [[0] * (rank + 1), [1] * (rank + 1)]
gathered = [torch.empty(size) for size in (1, 2)]
dist.all_gather(gathered, torch.full((rank + 1,), float(rank)))
assert [each.tolist() for each in gathered] == [[0], [1, 1]]
dist.barrier(device_ids=[rank])

inputs = [torch.randn(1, 2, 16, 16, device="cuda", requires_grad=True) for _ in range(3)]
causal = create_block_mask(lambda row, head, query, key: query >= key, None, None, 16, 16, device="cuda")
outputs = (
    torch.compile(flex_attention)(*inputs, block_mask=causal),
    F.scaled_dot_product_attention(*inputs, is_causal=True),
)
torch.testing.assert_close(*((each, torch.autograd.grad(each.square().sum(), inputs)) for each in outputs))

with pytest.raises(NotImplementedError, match="no stand-in for CUDA graphs"):
    torch.cuda.CUDAGraph()
dist.destroy_process_group()
