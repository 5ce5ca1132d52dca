"""Shows each fault to be wrong, and its base right, on the same input: `python -m tests.losses.blind.round_2.show`."""

import datetime
import math
import os
import sys
import tempfile
from functools import cache, partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from . import correct, faults

RANKS = 4
TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
CLEARLY = 10  # An error is in units of the tolerance: right is at most 1, and clearly wrong is above this.


def error(got, want, tolerance):
    """The largest difference, relative to the largest right value."""
    got, want = got.detach().double(), want.detach().double()
    finite = want.isfinite()
    if got.shape != want.shape or not torch.equal(got.isfinite(), finite):
        return math.inf
    if not finite.any():
        return 0.0
    return ((got - want)[finite].abs().max() / want[finite].abs().max().clamp(min=1e-30)).item() / tolerance


def shard_of(sizes):
    rank = dist.get_rank()
    start = sum(sizes[:rank])
    shard = SimpleNamespace(group=dist.group.WORLD, rank=rank, world_size=RANKS, device=torch.device("cpu"))
    shard.start, shard.stop, shard.total = start, start + sizes[rank], sum(sizes)
    return shard, slice(shard.start, shard.stop)


def reference(x, target, bias=None, temperature=1.0, softcap=None, vocab_size=None, z_loss=0.0, **options):
    """The loss and the entropy of fp64 logits on one device."""
    x = ((x if bias is None else x + bias[: x.shape[-1]].double()) / temperature)[..., :vocab_size]
    if softcap:
        x = softcap * torch.tanh(x / softcap)
    weight = options.pop("class_weight", None)
    options.setdefault("reduction", "none")
    weight = None if weight is None else weight.double()
    loss = F.cross_entropy(x.flatten(0, -2), target.flatten(), weight=weight, **options)
    if options["reduction"] == "none":
        loss = loss.view(target.shape)
    if z_loss:
        loss = loss + z_loss * x.logsumexp(-1).square() * (target != -100)
    log_p = x.log_softmax(-1)
    return loss, -(log_p.exp() * log_p.masked_fill(log_p.isinf(), 0)).sum(-1)


def draw(tokens, classes, dtype, edit, options):
    torch.manual_seed(0)
    x, target = 2 * torch.randn(*tokens, classes), torch.randint(options.get("vocab_size", classes), tokens)
    if edit:
        edit(x, target)
    return x.to(dtype), target


def plain(loss, layout, sizes=(3, 3, 3, 3), dtype=torch.float32, edit=None, upstream=None, **options):
    """One forward and backward in the vocab or the sequence layout."""
    shard, mine = shard_of(sizes)
    tokens, classes = ((4, 3), shard.total) if layout == "vocab" else ((shard.total, 2), 7)
    x, target = draw(tokens, classes, dtype, edit, options)
    part = (..., mine) if layout == "vocab" else mine
    local, exact = x[part].clone().requires_grad_(), x.double().requires_grad_()
    got = loss(local, target if layout == "vocab" else target[mine], shard, **options)
    want, _ = reference(exact, target, **options)
    g = upstream(want.shape) if upstream else torch.randn(want.shape)
    got.backward(g.to(got.dtype))
    want.backward(g.double())
    return max(error(got, want, TOLERANCE[got.dtype]), error(local.grad, exact.grad[part], TOLERANCE[dtype]))


vocab, sequence = partial(plain, layout="vocab"), partial(plain, layout="sequence")


def linear(loss, tokens=(3, 2), dtype=torch.float32, edit=None, frozen=False, steps=1, alike=False, **options):
    shard, mine = shard_of((3, 3, 3, 3))
    torch.manual_seed(0)
    hidden, weight = torch.randn(*tokens, 5).to(dtype), torch.randn(12, 5).to(dtype)
    classes = options.get("vocab_size", 12)
    target, g = torch.randint(1, classes, tokens), torch.randn(2, *tokens)
    if alike:
        hidden, target, g = hidden[:1, :1].expand_as(hidden).clone(), torch.ones_like(target), torch.ones_like(g)
    if edit:
        edit(weight)
    local_options = {key: value[mine] if key == "bias" else value for key, value in options.items()}
    h, w = hidden.clone().requires_grad_(), weight[mine].clone().requires_grad_(not frozen)
    errors = []
    for _ in range(steps):
        h.grad = w.grad = None
        exact_h, exact_w = hidden.double().requires_grad_(), weight.double().requires_grad_()
        got = torch.stack(loss(h, w, target, shard, **local_options))
        want = torch.stack(reference(exact_h @ exact_w[:classes].T, target, **options))
        got.backward(g.to(got.dtype))
        want.backward(g.double())
        errors += [error(got, want, TOLERANCE[got.dtype]), error(h.grad, exact_h.grad, TOLERANCE[dtype])]
        if not frozen:
            errors.append(error(w.grad, exact_w.grad[mine], TOLERANCE[dtype]))
        weight *= 0.5
        w.data.mul_(0.5)
    return max(errors)


@cache
def mesh_of(ranks, names):
    return DeviceMesh("cpu", torch.tensor(ranks), mesh_dim_names=names)


def mesh(
    loss,
    ranks=((0, 1), (2, 3)),
    names=("dp", "tp"),
    tokens=(4, 3),
    classes=12,
    dtype=torch.float32,
    replicated=False,
    dim=2,
    **options,
):
    grid = mesh_of(ranks, names)
    x, target = draw(tokens, classes, dtype, None, options)
    by_name = {"dp": Replicate() if replicated else Shard(int(dim == 0)), "tp": Shard(dim)}
    placements = [by_name[name] for name in names]
    token_placements = [Shard(0) if name == "dp" and not replicated else Replicate() for name in names]

    def spread(tensor, placements):
        tensor = tensor.contiguous()
        local = tensor[correct.local_slices(tensor.shape, grid, placements)].contiguous()
        return DTensor.from_local(local, grid, placements, shape=tensor.shape, stride=tensor.stride())

    logits, exact = spread(x.movedim(-1, dim), placements).requires_grad_(), x.double().requires_grad_()
    got = loss(logits, spread(target, token_placements), SimpleNamespace(mesh=grid), dim=dim, **options).full_tensor()
    want, _ = reference(exact, target, **options)
    g = torch.randn(want.shape) * (1 if want.ndim else target.numel())
    got.backward(g.to(got.dtype))
    want.backward(g.double())
    gradient = spread(exact.grad.movedim(-1, dim), placements).to_local()
    return max(error(got, want, TOLERANCE[got.dtype]), error(logits.grad.to_local(), gradient, TOLERANCE[dtype]))


def scaled_fp16_tail(loss):
    shard, mine = shard_of((3, 3, 3, 3))
    x, target = torch.full((1, 1, 12), -18.0, dtype=torch.float16), torch.zeros(1, 1, dtype=torch.long)
    x[..., :2] = 0
    local, exact = x[..., mine].clone().requires_grad_(), x.double().requires_grad_()
    (loss(local, target, shard).sum() * 32768).backward()
    (reference(exact, target)[0].sum() * 32768).backward()
    return error(local.grad, exact.grad[..., mine], TOLERANCE[torch.float16])


def compiled_bad_id(loss):
    shard, mine = shard_of((3, 3, 3, 3))
    x, target = draw((2, 2), 12, torch.float32, None, {})
    target[0, 0] = 12
    torch.compiler.reset()
    got = torch.compile(loss, backend="eager")(x[..., mine].clone(), target, shard)
    return 0.0 if got[0, 0].isnan() else math.inf


def input_after_evaluation(loss):
    shard, mine = shard_of((3, 3, 3, 3))
    x, target = draw((2, 2), 12, torch.float32, None, {})
    local = x[..., mine].clone()
    with torch.no_grad():
        loss(local, target, shard, temperature=0.7)
    return 0.0 if torch.equal(local, x[..., mine]) else math.inf


def first_of_two_results(loss):
    shard, mine = shard_of((2, 2, 2, 2))
    x, target = draw((8, 2), 7, torch.float32, None, {})
    first = loss(x[mine], target[mine], shard)
    loss(-x[mine], target[mine], shard)
    return error(first, reference(x.double(), target)[0], TOLERANCE[torch.float32])


def precision_after_call(loss):
    shard, mine = shard_of((3, 3, 3, 3))
    torch.set_float32_matmul_precision("medium")
    loss(torch.ones(2, 2, 5), torch.ones(3, 5), torch.zeros(2, 2, dtype=torch.long), shard)
    after = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    return 0.0 if after == "medium" else math.inf


def in_turn(*trials):
    return lambda loss: max([trial(loss) for trial in trials])


def ban_first_target(x, target):
    x[0, 0, target[0, 0]] = -math.inf


TRIALS = {
    "vocab_empty_shard_max_is_zero": partial(vocab, sizes=(4, 4, 4, 0), edit=lambda x, t: x.sub_(200)),
    "vocab_padding_only_on_last_rank": partial(vocab, vocab_size=8),
    "vocab_gradient_rounded_before_loss_scale": scaled_fp16_tail,
    "vocab_softcap_backward_caps_twice": partial(vocab, softcap=3.0),
    "vocab_z_loss_gradient_at_ignored": partial(vocab, z_loss=0.01, edit=lambda x, t: t[0].fill_(-100)),
    "vocab_column_ids_cached_by_width": in_turn(vocab, partial(vocab, sizes=(5, 3, 3, 3))),
    "vocab_upstream_strides_ignored": partial(vocab, upstream=lambda shape: torch.randn(shape[::-1]).T),
    "vocab_range_check_dropped_when_compiled": compiled_bad_id,
    "vocab_evaluation_scales_in_place": input_after_evaluation,
    "vocab_ignore_index_zero_is_unset": partial(vocab, ignore_index=0, edit=lambda x, t: t[0].fill_(0)),
    "sequence_backward_offset_assumes_chunks": partial(sequence, sizes=(3, 2, 2, 2)),
    "sequence_weight_sum_clamped_to_one": partial(
        sequence, class_weight=torch.linspace(0.005, 0.02, 7), reduction="mean"
    ),
    "sequence_smoothing_mass_is_target_weight": partial(
        sequence, class_weight=torch.linspace(0.5, 2, 7), label_smoothing=0.1
    ),
    "sequence_result_aliases_gather_buffer": first_of_two_results,
    "sequence_gather_buffer_has_default_dtype": partial(sequence, dtype=torch.float64),
    "sequence_infinite_loss_saturates": partial(sequence, edit=ban_first_target),
    "linear_weight_gradient_accumulates_in_16_bits": partial(
        linear, tokens=(256, 128), dtype=torch.bfloat16, alike=True
    ),
    "linear_weight_gradient_drops_remainder": partial(linear, tokens=(205, 5)),
    "linear_frozen_weight_skips_all_reduce": partial(linear, frozen=True),
    "linear_upcast_weight_goes_stale": partial(linear, dtype=torch.bfloat16, steps=2),
    "linear_entropy_backward_nan_at_masked_class": partial(linear, bias=torch.tensor([-math.inf] + [0.0] * 11)),
    "linear_bias_escapes_temperature": partial(linear, bias=torch.linspace(-1, 1, 12), temperature=0.7),
    "linear_padding_rows_enter_hidden_gradient": partial(linear, vocab_size=10, edit=lambda w: w[10:].fill_(math.nan)),
    "linear_matmul_precision_restored_lossily": precision_after_call,
    "mesh_class_offset_assumes_balanced_split": partial(mesh, ranks=((0, 1, 2, 3),), classes=10),
    "mesh_count_includes_replicas": partial(mesh, replicated=True, reduction="mean"),
    "mesh_tp_index_from_global_rank": partial(mesh, names=("tp", "dp")),
    "mesh_class_axis_swapped_not_moved": partial(mesh, dim=0),
    "mesh_groups_cached_by_name_and_size": in_turn(mesh, partial(mesh, names=("tp", "dp"))),
    "mesh_count_in_logits_dtype": partial(mesh, tokens=(257, 1), dtype=torch.bfloat16, reduction="mean"),
}


def run(rank, store):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS, timeout=timeout)
    names = [name for name in correct.FUNCTIONS if hasattr(faults, name)]
    shown = 0
    for name in names:
        base = "correct_" + name.split("_")[0]
        errors = torch.tensor([TRIALS[name](correct.FUNCTIONS[which]) for which in (base, name)], dtype=torch.float64)
        dist.all_reduce(errors, op=dist.ReduceOp.MAX)
        right, wrong = errors.tolist()
        ok = right <= 1 and wrong > CLEARLY
        shown += ok
        if rank == 0:
            print(f"{'shown' if ok else 'NOT SHOWN':9} {name:48} base {right:<9.2g} fault {wrong:.2g}", flush=True)
    dist.destroy_process_group()
    if rank == 0:
        print(f"{shown} of {len(names)} shown", flush=True)
        sys.exit(int(shown < len(names)))


def main():
    with tempfile.TemporaryDirectory() as folder:
        try:
            mp.spawn(run, args=(os.path.join(folder, "store"),), nprocs=RANKS)
        except mp.ProcessExitedException as failure:
            print(failure, file=sys.stderr)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
