"""Losses that work on gloo and break on a GPU, each beside a correct one that looks like it."""

import functools

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F

import conformance
from tests.corpus.losses.gathered import gathered

BREAKS, RUNS, UNDECIDED = {}, {}, {}
HALVES = torch.full((1,), 0.5)
CHOSEN = "cuda" if torch.cuda.is_available() else "cpu"
STATE = {}


def _registered(table, **declaration):
    """The decorated function gives zeros, and they are added to a correct loss."""

    def register(zeros):
        def loss(logits, target, shard):
            result = gathered(logits, target, shard)
            return result + zeros(result, shard)

        table[zeros.__name__] = conformance.adapter(name=zeros.__name__, **declaration)(loss)
        return table[zeros.__name__]

    return register


breaks, runs = functools.partial(_registered, BREAKS), functools.partial(_registered, RUNS)
undecided = functools.partial(_registered, UNDECIDED)


@breaks()
def arange_with_no_device(x, shard):
    return torch.arange(x.shape[-1]) * 0


@runs()
def arange_on_the_inputs_device(x, shard):
    devices = x.device, shard.device, x.device.type, str(x.device), torch.device(x.device.type)
    return sum(torch.arange(x.shape[-1], device=device) * 0 for device in devices)


@runs()
def made_in_a_device_context(x, shard):
    with torch.device(x.device):
        return torch.zeros(x.shape)


@breaks()
def cpu_by_name(x, shard):
    return torch.zeros(x.shape, device="cpu")


@breaks()
def cpu_as_a_default(x, shard, device="cpu"):
    return torch.zeros(x.shape, device=torch.device(device))


@runs()
def device_chosen_by_what_there_is(x, shard):
    return torch.zeros(x.shape, device=CHOSEN).to(x.device)


@breaks()
def cast_but_not_moved(x, shard):
    return torch.tensor([0.0]).to(x.dtype)


@runs()
def moved(x, shard):
    zero = torch.tensor([0.0])
    module = torch.nn.BatchNorm1d(1).to(x.device)
    total = zero.to(x.device) + zero.to(x) + zero.type_as(x) + x.new_tensor([0.0]) + module.running_mean
    return total + torch.as_tensor(zero, device=x.device) + (zero.to(x.device) if zero.device != x.device else zero)


@breaks()
def moved_but_not_assigned(x, shard):
    zero = torch.zeros(1)
    zero.to(x.device)
    return zero


@breaks()
def like_a_host_tensor(x, shard):
    return torch.zeros(1, device=torch.zeros_like(torch.ones(1)).device)


@runs()
def zero_dimensional_operands(x, shard):
    zero = torch.tensor(0.0)
    return torch.where(x > 0, zero, x * zero).masked_fill(x > 1, zero).detach()


@breaks()
def zero_dimensional_bound_of_clamp(x, shard):
    return torch.zeros_like(x).clamp(min=torch.tensor(0.0))


@breaks()
def zero_dimensional_operand_of_logaddexp(x, shard):
    return torch.logaddexp(torch.zeros_like(x), torch.tensor(-torch.inf))


@breaks()
def zero_dimensional_source_of_scatter(x, shard):
    return x.new_zeros(1).scatter(0, x.new_zeros((), dtype=torch.long), torch.tensor(0.0))


@breaks()
def zero_dimensional_tensor_inside_a_composite(x, shard):
    return x.new_zeros(1).masked_scatter(x.new_ones(1, dtype=torch.bool), torch.tensor(0.0))


@breaks()
def zero_dimensional_tensor_stacked(x, shard):
    return torch.stack([x.new_zeros(()), torch.tensor(0.0)]).sum()


@runs()
def zero_dimensional_operands_of_unchecked_ops(x, shard):
    zero, zeros = torch.tensor(0.0), torch.zeros_like(x)
    zeros[0] = zero
    return torch.rsub(torch.maximum(zeros, zero), zero).fill_(zero).index_put((x > 0,), zero)


@runs()
def product_with_out_dtype(x, shard):
    large, small = (x.new_full((1, 1), value, dtype=torch.bfloat16) for value in (255, 3))
    product = torch.mm(large, small, out_dtype=torch.float32)  # which bf16 cannot hold
    return torch.addmm(product, large, small, out_dtype=torch.float32, alpha=-1, out=product) + (product != 0)


@runs()
def pinned_memory(x, shard):
    made, copied = torch.zeros(1, pin_memory=True), torch.tensor([0.0]).pin_memory()
    return made.to(x.device, non_blocking=True) + copied.to(x.device, non_blocking=True)


@breaks()
def pinned_memory_left_on_the_host(x, shard):
    return torch.zeros(1, pin_memory=True)


@runs()
def fp8_gathered(x, shard):
    mine = x.new_full((2,), shard.rank + 1).to(torch.float8_e4m3fn)
    stacked, listed = mine.new_empty(shard.world_size, 2), [torch.empty_like(mine) for _ in range(shard.world_size)]
    dist.all_gather_into_tensor(stacked, mine, group=shard.group)
    dist.all_gather(listed, mine, group=shard.group)
    return stacked.float().sum() + listed[-1].float().sum() - shard.world_size * (shard.world_size + 3)


def _make_a_gloo_group(shard):
    STATE["bitwise"] = dist.new_group(backend="gloo")


@runs(setup=_make_a_gloo_group)
def bitwise_reduction_in_a_gloo_group(x, shard):
    flags = torch.tensor([1 << shard.rank])
    dist.all_reduce(flags, dist.ReduceOp.BAND, group=STATE["bitwise"])
    return flags.to(x.device) * (shard.world_size > 1)


@breaks()
def zero_dimensional_accumulator(x, shard):
    total = torch.zeros(())
    total += x.detach().sum() * 0
    return total


@runs()
def host_tensors_as_indices(x, shard):
    zeros = torch.zeros_like(x)
    zeros[torch.arange(len(x)), [0] * len(x)] = 0
    return zeros[torch.arange(len(x))]


@breaks()
def host_tensor_as_gathers_index(x, shard):
    return torch.zeros_like(x).gather(1, torch.zeros(x.shape, dtype=torch.long))


@breaks()
def host_tensor_indexed_from_the_gpu(x, shard):
    return torch.zeros(2)[torch.zeros_like(x, dtype=torch.long)].to(x.device)


@runs()
def copied_across(x, shard):
    there = torch.empty(x.shape).copy_(x.detach())
    back = torch.empty_like(x)
    back[:] = there * 0
    return back


@breaks()
def read_through_numpy(x, shard):
    return float(np.asarray(x.detach()).sum() * 0)


@breaks()
def numpy_of_an_intermediate(x, shard):
    return float((x.detach() * 0).numpy().sum())


@runs()
def numpy_after_a_copy(x, shard):
    return torch.from_numpy(x.detach().cpu().numpy() * 0 + x.numpy(force=True) * 0).to(x.device)


@breaks()
def from_numpy(x, shard):
    return torch.from_numpy(np.zeros(x.shape, np.float32))


@breaks()
def never_moved_back(x, shard):
    return x.detach().cpu() * 0


@breaks()
def legacy_constructor(x, shard):
    return torch.FloatTensor(*x.shape).zero_()


@breaks()
def legacy_type(x, shard):
    return torch.zeros_like(x).type(torch.FloatTensor)


@breaks()
def constant_of_the_module(x, shard):
    return HALVES - 0.5


@runs()
def constant_of_the_module_moved(x, shard):
    return HALVES.to(x.device) - 0.5


@breaks(setup=lambda shard: STATE.update(zero=torch.zeros(1)))
def made_in_setup(x, shard):
    return STATE["zero"]


@runs(setup=lambda shard: STATE.update(zero=torch.zeros(1).to(shard.device)))
def made_in_setup_and_moved(x, shard):
    return STATE["zero"]


@functools.cache
def _zeros(shape, device=None):
    return torch.zeros(shape, device=device)


@breaks()
def cached_on_the_host(x, shard):
    return _zeros(x.shape)


@runs()
def cached_for_each_device(x, shard):
    return _zeros(x.shape, x.device)


@breaks()
def host_tensor_in_a_collective(x, shard):
    count = torch.tensor(0.0)
    dist.all_reduce(count, group=shard.group)
    return count.item()


@breaks()
def host_tensor_in_a_functional_collective(x, shard):
    return funcol.all_reduce(torch.zeros(1), "sum", shard.group).item()


@runs(setup=lambda shard: STATE.update(group=dist.new_group(backend="gloo")))
def host_tensor_in_a_gloo_group_of_its_own(x, shard):
    count = torch.zeros(1)
    dist.all_reduce(count, group=STATE["group"])
    dist.monitored_barrier(STATE["group"])
    return count.item()


@runs()
def objects_gathered(x, shard):
    zeros = [None] * shard.world_size
    dist.all_gather_object(zeros, 0.0, group=shard.group)
    return sum(zeros)


class _Zero(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, keywords):
        ctx.keywords = keywords
        return torch.zeros_like(x)

    @staticmethod
    def backward(ctx, upstream):
        return upstream * torch.zeros(upstream.shape, **ctx.keywords), None


@breaks()
def only_in_backward(x, shard):
    return _Zero.apply(x, {})


@runs()
def on_the_device_in_backward(x, shard):
    return _Zero.apply(x, {"device": x.device})


@torch.library.custom_op("xent_tests::zeros", mutates_args=())
def _custom_zeros(x: torch.Tensor, here: bool) -> torch.Tensor:
    return x * torch.zeros(x.shape, device=x.device if here else None)


@breaks()
def inside_a_custom_op(x, shard):
    return _custom_zeros(x.detach(), False)


@runs()
def on_the_device_inside_a_custom_op(x, shard):
    return _custom_zeros(x.detach(), True)


@breaks()
def inside_compiled_code(x, shard):
    return torch.compile(lambda x: x * torch.zeros(x.shape), backend="eager")(x.detach())


@runs()
def one_hot_and_other_composites(x, shard):
    ids = torch.zeros_like(x, dtype=torch.long)
    return F.one_hot(ids, 2)[..., 1] * F.cross_entropy(x.detach(), ids[:, 0], label_smoothing=0.1)


@runs()
def numpy_only_on_a_cpu(x, shard):
    return float(x.detach().numpy().sum() * 0) if x.is_cpu else 0.0


@conformance.adapter()
def result_left_on_the_host(logits, target, shard):
    return gathered(logits, target, shard).cpu()


BREAKS["result_left_on_the_host"] = result_left_on_the_host


@breaks()
def product_of_integers(x, shard):
    zeros = torch.zeros_like(x, dtype=torch.long)
    return (zeros @ zeros.T).sum()


@breaks()
def an_assert_is_no_branch(x, shard):
    assert x.device.type in ("cpu", "cuda")
    return torch.zeros(x.shape)


@runs()
def moved_by_its_type(x, shard):
    return torch.zeros(x.shape).type(x.type())


# A test of the device that has no bearing on the fault.


@breaks()
def mentions_is_cuda(x, shard):
    block = 128 if x.is_cuda else 1
    return x * 0 + torch.zeros(block)[:1]


@breaks()
def after_a_branch_that_moves_another_tensor(x, shard):
    zeros, weights = torch.zeros(1), torch.ones(1)
    if x.is_cuda:
        x, weights, zeros = x.contiguous(), weights.cuda(), zeros.float()
    return x * 0 + zeros


@breaks()
def after_returns_that_a_gpu_does_not_take(x, shard):
    if x.device.type == "mps" or (not x.is_cuda and x.numel() == 0):
        return x * 0
    return x * 0 + torch.zeros(1)


@breaks()
def in_an_arm_that_a_gpu_takes_too(x, shard):
    if x.device.type in ("cpu", "cuda"):
        return x * 0 + torch.zeros(1)


@breaks()
def before_a_branch(x, shard):
    zeros = x * 0 + torch.zeros(1)
    if x.is_cuda:
        return zeros.contiguous()
    return zeros


# A test of the device that keeps a GPU from the fault, so that a CPU cannot tell.


def _host_zeros_times(x):
    return x * torch.zeros(1)


@undecided()
def in_the_arm_for_cpus(x, shard):
    return x * 0 if x.is_cuda else x * torch.zeros(1)


@undecided()
def in_a_function_for_cpus(x, shard):
    use_kernel = x.device.type == "cuda" and x.is_contiguous()
    if not use_kernel:
        return _host_zeros_times(x)


@undecided()
def after_a_gpus_return(x, shard):
    if x.is_cuda:
        return x * 0
    return _host_zeros_times(x)


@undecided()
def moved_for_a_gpu(x, shard):
    zeros = torch.zeros(1)
    if x.is_cuda:
        zeros = zeros.cuda()
    return x * (2 * zeros)


@undecided()
def moved_within_the_expression(x, shard):
    zeros = torch.zeros(1)
    return x * (zeros.cuda() if x.is_cuda else zeros)


@undecided()
def made_on_a_chosen_device(x, shard):
    device = x.device if x.is_cuda else None
    zeros = torch.zeros(1, device=device)
    return x * zeros


@undecided()
def copied_for_numpy_on_a_gpu(x, shard):
    values = x.detach()
    if values.is_cuda:
        values = values.cpu()
    return x * 0 * values.numpy().size
