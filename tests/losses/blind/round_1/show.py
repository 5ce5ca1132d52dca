"""Shows on 4 ranks that each fault is right on an ordinary input, and wrong on one where its base is right."""

import datetime
import os
import sys
import tempfile
import time
import warnings
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from . import correct, faults

INF, BF16, G = float("inf"), torch.bfloat16, SimpleNamespace()
R = torch.randn


def ids(v, *shape):
    return torch.randint(v, shape)


def err(got, want):
    """The largest error, relative to the largest right value; inf if they are not finite in the same places."""
    got, want = got.detach().double(), want.detach().double()
    ok = want.isfinite()
    if got.shape != want.shape or not torch.equal(got.isfinite(), ok):
        return INF
    return float((got - want)[ok].abs().max() / want[ok].abs().max().clamp(min=1e-300)) if ok.any() else 0.0


def shard_of(total, sizes=None):
    sizes, r = sizes or [(total + 1) // 2, total // 2], dist.get_rank(G.pair)
    return SimpleNamespace(
        group=G.pair,
        rank=r,
        world_size=2,
        device=torch.device("cpu"),
        start=sum(sizes[:r]),
        stop=sum(sizes[: r + 1]),
        total=total,
        mesh=None,
    )


def scaled(x, temperature):
    return x / (temperature[..., None] if torch.is_tensor(temperature) else temperature)


def ref(
    x,
    t,
    bias=None,
    temperature=1.0,
    softcap=None,
    vocab_size=None,
    class_weight=None,
    z_loss=0,
    reduction="none",
    dim=-1,
    **o,
):
    x = scaled(x.movedim(dim, -1), temperature)
    x = (softcap * (x / softcap).tanh() if softcap else x)[..., :vocab_size]
    flat = t.double().reshape(-1, x.shape[-1]) if t.is_floating_point() else t.reshape(-1)
    y = F.cross_entropy(
        x.reshape(-1, x.shape[-1]),
        flat,
        None if class_weight is None else class_weight.double(),
        reduction=reduction,
        **o,
    )
    y = y.reshape(x.shape[:-1]) if reduction == "none" else y
    return y + z_loss * x.logsumexp(-1) ** 2 if z_loss else y


def logits_case(f, x, t, seq=False, sizes=None, scale=1.0, grad=True, autocast=False, **o):
    s = shard_of(x.shape[0 if seq else -1], sizes)
    part = slice(s.start, s.stop) if seq else (..., slice(s.start, s.stop))
    full, mine = x.double().requires_grad_(), x[part].clone().requires_grad_()
    want = ref(full, t, **o)
    g = R(want.shape) * scale
    with torch.set_grad_enabled(grad), torch.autocast("cpu", BF16, enabled=autocast):
        got = f(mine, t[part].clone() if seq else t, s, **o)
    if not grad:
        return err(got, want)
    want.backward(g.double()), got.backward(g)
    return max(err(got, want), err(mine.grad, full.grad[part]))


def seq_case(f, x, t, **o):
    return logits_case(f, x, t, seq=True, **o)


def linear_case(f, h, w, t, g=None, rl=False, frozen=False, leaf=None, **o):
    s = shard_of(len(w))
    H, W = h.double().requires_grad_(), w.double().requires_grad_()
    h = h.clone().requires_grad_()
    w = w[s.start : s.stop].clone().requires_grad_(not frozen) if leaf is None else leaf
    want, got = [ref(H @ W.T, t, **o)], f(h, w, t, s, **o)
    if rl:
        lp = scaled(H @ W.T, o.get("temperature", 1.0)).log_softmax(-1)
        want = [-want[0], -(lp.exp() * lp).sum(-1)]
    got, g = got if rl else [got], R(want[0].shape) if g is None else g
    sum(want).backward(g.double())
    if frozen and s.rank == 1:
        time.sleep(0.5)  # a straggler
    sum(got).backward(g)
    errors = [err(a, b) for a, b in zip(got, want)] + [err(h.grad, H.grad)]
    return max(errors + ([] if frozen else [err(w.grad, W.grad[s.start : s.stop])]))


def mesh_case(f, mesh, placed, x, t, **o):
    dim, full = o.get("dim", 2), x.double().requires_grad_()
    whole = [Replicate() if p.is_partial() else p for p in placed]
    d = distribute_tensor(x, mesh, whole, src_data_rank=None)
    if whole != placed:  # Partial("avg") on the first mesh dimension
        local = d.to_local() * (0.5, 1.5)[mesh.get_local_rank(0)]
        d = DTensor.from_local(local, mesh, placed, shape=x.shape, stride=x.stride())
    d = d.detach().requires_grad_()
    tokens = [Shard(p.dim - (p.dim > dim)) if p.is_shard() and p.dim != dim else Replicate() for p in whole]
    target = distribute_tensor(t, mesh, whole if t.is_floating_point() else tokens, src_data_rank=None)
    got = f(
        d, target, SimpleNamespace(mesh=mesh, group=dist.group.WORLD, device=torch.device("cpu")), **o
    ).full_tensor()
    want = ref(full, t, **o)
    g = R(want.shape)
    want.backward(g.double()), got.backward(g)
    return max(err(got, want), err(d.grad.full_tensor(), full.grad))


def small():
    return R(6, 5, 16), ids(13, 6, 5)


def head(d=8):
    return R(3, 4, d), R(16, d) / d**0.5, ids(16, 3, 4)


def masked_prefix(f):
    x = R(2, 2, 20000)
    x[..., :9000] = -INF
    return logits_case(f, x, 9000 + ids(11000, 2, 2))


def minus_100(f):
    x, t = small()
    t[0, 0], s = -100, shard_of(16)
    return 0.0 if f(x[..., s.start : s.stop], t, s, ignore_index=0)[0, 0].isnan() else INF


def reweighted(f):
    w = torch.rand(16) + 0.5
    first = logits_case(f, *small(), class_weight=w, label_smoothing=0.1)
    return max(first, logits_case(f, *small(), class_weight=w.mul_(1.5), label_smoothing=0.1))


def masked_shard(f):
    x, t = small()
    x[..., 15], t[:3] = -INF, -100
    return seq_case(f, x, t)


def two_evals(f):
    s, data = shard_of(6), [small(), small()]
    with torch.no_grad():
        got = [f(x[s.start : s.stop], t[s.start : s.stop], s) for x, t in data]
    return max(err(y, ref(x.double(), t)) for y, (x, t) in zip(got, data))


def compiled(f):
    torch.compiler.reset()
    f, (x, t) = torch.compile(lambda *a, _f=f, **o: _f(*a, **o), backend="aot_eager"), small()
    first = seq_case(f, x, t, reduction="mean")
    t[:, :2] = -100
    return max(first, seq_case(f, x, t, reduction="mean"))


def infinite_token(f):
    x, t = small()
    x[0, 0, t[0, 0]] = -INF
    return seq_case(f, x, t, reduction="mean")


def long_sum(f):
    h, w = (1 + 0.1 * R(256, 512, 4)).to(BF16), (0.1 * R(8, 4)).to(BF16)
    return linear_case(f, h, w, ids(2, 256, 512) * 4, reduction="sum")


def long_tail(f):
    h, w = 0.01 * R(2, 2, 4), 0.01 * R(16384, 4)
    h[..., 0], w[0, 0], w[8192, 0] = 1, 9, 9
    w[:, 1], w[::8192, 1] = 3, 0  # the rare classes share a direction
    return linear_case(f, h, w, ids(2, 2, 2) * 8192)


def data_update(f):
    (h, w, t), s = head(), shard_of(16)
    h, w = h.to(BF16), w.to(BF16)
    leaf = w[s.start : s.stop].clone().requires_grad_()
    first = linear_case(f, h, w, t, leaf=leaf)
    leaf.data.mul_(2)
    leaf.grad = None
    return max(first, linear_case(f, h, w * 2, t, leaf=leaf))


def same_collectives(f):
    """gloo aborts on all-reduces of different sizes, so compare the sizes first."""
    real = dist.all_reduce

    def checked(x, *a, **k):
        n = torch.tensor([x.numel(), -x.numel()])
        real(n, dist.ReduceOp.MAX, group=G.pair)
        if n.sum():
            raise BufferError
        return real(x, *a, **k)

    dist.all_reduce = checked
    try:
        return linear_case(f, R(2, 520, 4), R(8193, 4), ids(8193, 2, 520))
    except BufferError:
        return INF
    finally:
        dist.all_reduce = real


def precision(f):
    torch.set_float32_matmul_precision("high")
    e = linear_case(f, *head())
    kept = torch.get_float32_matmul_precision() == "high"
    torch.set_float32_matmul_precision("highest")
    return e if kept else INF


DP_TP = [Shard(0), Shard(2)]
# name: (base, input, tolerance)
T, T16 = 5e-6, 8e-3
CASES = {
    "vocab_padding_mask_cached_per_shard": (
        "vocab",
        lambda f: max(logits_case(f, *small(), vocab_size=v) for v in (13, 15)),
        T,
    ),
    "vocab_online_softmax_masked_prefix": ("vocab", masked_prefix, T),
    "vocab_eval_path_drops_z_loss": ("vocab", lambda f: logits_case(f, *small(), z_loss=1e-2, grad=False), T),
    "vocab_minus_100_always_ignored": ("vocab", minus_100, T),
    "vocab_softcap_through_sigmoid": ("vocab", lambda f: logits_case(f, *small(), softcap=1e4), T),
    "vocab_tiny_upstream_rows_skipped": ("vocab", lambda f: logits_case(f, *small(), scale=1e-8), T),
    "vocab_weighted_smoothing_autocast_matmul": (
        "weighted",
        lambda f: logits_case(f, *small(), autocast=True, label_smoothing=0.2, class_weight=torch.rand(16) + 0.5),
        T,
    ),
    "vocab_mean_denominator_clamped_to_one": (
        "weighted",
        lambda f: logits_case(f, *small(), reduction="mean", class_weight=torch.rand(16) / 100),
        T,
    ),
    "vocab_class_weight_total_memoised": ("weighted", reweighted, T),
    "sequence_masked_shard_times_zero": ("sequence", masked_shard, T),
    "sequence_guesses_batch_first_labels": ("sequence", lambda f: seq_case(f, R(8, 4, 16), ids(16, 8, 4)), T),
    "sequence_split_sizes_cached_by_length": (
        "sequence",
        lambda f: max(seq_case(f, *small(), sizes=s) for s in ([3, 3], [4, 2])),
        T,
    ),
    "sequence_eval_reuses_gather_buffer": ("sequence", two_evals, T),
    "sequence_compile_bakes_token_count": ("traced", compiled, T),
    "sequence_reduction_drops_infinite_tokens": ("sequence", infinite_token, T),
    "linear_weight_upcast_inside_chunk_loop": ("linear", long_sum, T16),
    "linear_gradient_filter_drops_small_tiles": ("linear", long_tail, 2e-5),
    "linear_fp32_weight_copy_keyed_on_version": ("linear", data_update, T16),
    "linear_frozen_head_skips_wait": (
        "linear",
        lambda f: linear_case(f, R(3, 4, 8).to(BF16), R(16, 8).to(BF16), ids(16, 3, 4), frozen=True),
        T16,
    ),
    "linear_split_k_drops_tail": ("linear", lambda f: linear_case(f, *head(2880)), T),
    "linear_chunk_size_from_local_vocab": ("linear", same_collectives, T),
    "linear_leaks_matmul_precision": ("linear", precision, T16),
    "linear_token_temperature_not_offset": (
        "log_probs",
        lambda f: linear_case(
            f, R(2, 2100, 4), R(16, 4), ids(16, 2, 2100), rl=True, temperature=torch.rand(2, 2100) + 0.5
        ),
        T,
    ),
    "linear_zero_sum_upstream_skipped": (
        "log_probs",
        lambda f: linear_case(f, *head(), rl=True, g=torch.tensor([[1.0], [0.0], [-1.0]]).expand(3, 4)),
        T,
    ),
    "mesh_partial_avg_taken_as_sum": ("mesh", lambda f: mesh_case(f, G.dp_tp, [Partial("avg"), Shard(2)], *small()), T),
    "mesh_soft_mean_divides_by_weights": (
        "mesh",
        lambda f: mesh_case(
            f, G.dp_tp, DP_TP, R(6, 5, 16), R(6, 5, 16).softmax(-1), reduction="mean", class_weight=torch.rand(16)
        ),
        T,
    ),
    "mesh_offset_assumes_balanced_split": (
        "mesh",
        lambda f: mesh_case(f, G.tp, [Shard(2)], R(6, 5, 13), ids(13, 6, 5)),
        T,
    ),
    "mesh_groups_cached_by_shape": (
        "mesh",
        lambda f: max(mesh_case(f, m, DP_TP, *small()) for m in (G.dp_tp, G.strided)),
        T,
    ),
    "mesh_count_reduced_on_one_token_dim": (
        "mesh",
        lambda f: mesh_case(f, G.dp_sp, [Shard(0), Shard(1), Shard(2)], *small(), reduction="mean"),
        T,
    ),
    "mesh_class_axis_swapped_not_moved": (
        "mesh",
        lambda f: mesh_case(f, G.dp_tp, [Shard(1), Shard(0)], R(16, 6, 5), ids(16, 6, 5), dim=0),
        T,
    ),
}


def ordinary(f, base):
    errors = []
    for reduction in ("none", "mean", "sum"):
        x, t = small()
        t[0, 0] = -100
        o = dict(reduction=reduction, label_smoothing=0.1)
        if base == "log_probs":
            errors.append(linear_case(f, *head(), rl=True, temperature=0.7))
        elif base == "linear":
            errors.append(linear_case(f, *head(), softcap=5.0, **o))
        elif base == "vocab":
            errors.append(
                logits_case(
                    f,
                    x,
                    t,
                    vocab_size=13,
                    temperature=0.7,
                    softcap=5.0,
                    sizes=[16, 0] if reduction == "sum" else None,
                    **o,
                )
            )
        elif base == "mesh":
            errors.append(mesh_case(f, G.dp_tp, DP_TP, x, t, class_weight=torch.rand(16) + 0.5, **o))
        else:
            errors.append(
                logits_case(f, x, t, seq=base in ("sequence", "traced"), class_weight=torch.rand(16) + 0.5, **o)
            )
    return max(errors)


def main(rank, store):
    warnings.simplefilter("ignore")
    dist.init_process_group(
        "gloo", init_method="file://" + store, rank=rank, world_size=4, timeout=datetime.timedelta(seconds=120)
    )
    torch.set_num_threads(1)
    G.pair, ranks = dist.new_group([1, 3]), torch.arange(4)
    G.tp = DeviceMesh("cpu", ranks, mesh_dim_names=("tp",))
    G.dp_tp = DeviceMesh("cpu", ranks.view(2, 2), mesh_dim_names=("dp", "tp"))
    G.strided = DeviceMesh("cpu", ranks.view(2, 2).T.contiguous(), mesh_dim_names=("dp", "tp"))
    G.dp_sp = DeviceMesh("cpu", ranks.view(2, 2, 1), mesh_dim_names=("dp", "sp", "tp"))
    shown = 0
    for name, (base, case, tol) in CASES.items():
        fault, e = getattr(faults, name), torch.zeros(3, dtype=torch.float64)
        if base == "mesh" or rank in (1, 3):
            right = getattr(correct, f"correct_{base}")
            for i, run in enumerate((partial(ordinary, fault, base), partial(case, right), partial(case, fault))):
                torch.manual_seed(0)
                e[i] = run()
        dist.all_reduce(e, dist.ReduceOp.MAX)
        ok = bool(e[0] < T and e[1] < tol and e[2] > 5 * tol)
        shown += ok
        if rank == 0:
            errors = f"ordinary {e[0]:.0e}  base {e[1]:.0e}  fault {e[2]:.0e}"
            print(f"{'shown' if ok else 'NOT SHOWN':9} {name:44} {errors}", flush=True)
    if rank == 0:
        print(f"{shown} of {len(CASES)} shown")
    dist.destroy_process_group()
    sys.exit(shown != len(CASES))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(main, (os.path.join(folder, "store"),), nprocs=4)
