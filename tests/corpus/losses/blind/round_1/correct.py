"""Correct sharded cross-entropy losses, as classes with small steps that a fault overrides."""

import math

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard

import conformance

INF, NAN = float("inf"), float("nan")
ALL = {"none", "mean", "sum"}
VOCAB = dict(
    layout="vocab",
    reductions=ALL,
    supports={
        "bias",
        "temperature",
        "token_temperature",
        "softcap",
        "padded",
        "label_smoothing",
        "ignore_index",
        "z_loss",
        "uneven",
    },
)
VOCAB_WEIGHTED = dict(
    layout="vocab", reductions=ALL, supports={"label_smoothing", "ignore_index", "class_weight", "uneven"}
)
SEQUENCE = dict(
    layout="sequence", reductions=ALL, supports={"label_smoothing", "ignore_index", "class_weight", "uneven"}
)
LINEAR = dict(
    layout="linear", reductions=ALL, supports={"bias", "softcap", "label_smoothing", "ignore_index", "uneven"}
)
LINEAR_RL = dict(
    layout="linear",
    returns=("log_probs", "entropy"),
    supports={"temperature", "token_temperature", "ignore_index", "uneven"},
)
MESH = dict(
    layout="mesh",
    reductions=ALL,
    mesh_dims={"dp", "sp", "tp"},
    supports={"label_smoothing", "ignore_index", "class_weight", "uneven", "dim", "soft_labels", "partial"},
)


def acc_dtype(*tensors):
    return torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32


class Reduce(torch.autograd.Function):
    """Sum over a group. Every rank holds the same upstream gradient, so backward is the identity."""

    @staticmethod
    def forward(ctx, x, group, divisor):
        x = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(x, group=group)
        return x if divisor == 1 else x / divisor

    @staticmethod
    def backward(ctx, g):
        return g, None, None


def total(x, group):
    return x if group is None else Reduce.apply(x, group, 1)


class MapGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fn):
        ctx.fn = fn
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return ctx.fn(g), None


class Core:
    """x is [tokens, local classes] in the accumulation dtype; group None means that x has all the classes."""

    @torch.compiler.disable
    def __call__(self, *args, **options):
        return self.forward(*args, **options)

    def cap(self, x, c):
        return c * torch.tanh(x / c)

    def scale(self, x, temperature, softcap):
        if torch.is_tensor(temperature):
            x = x / temperature.reshape(-1, 1).to(x.dtype)
        elif temperature is not None:
            x = x / temperature
        return x if softcap is None else self.cap(x, softcap)

    def kept(self, target, ignore_index):
        return target != ignore_index

    def exp(self, s):
        return s.exp()

    def sum_exp(self, x, m, e):
        return e.sum(-1)

    def weighted_sum(self, s, w):
        return (s * w).sum(-1)

    def weight_total(self, class_weight, dtype):
        return class_weight.to(dtype).sum()

    def z_term(self, lse, z):
        return (z * lse) * lse

    def stats(self, x, group):
        m = x.detach().amax(-1) if x.shape[1] else x.new_full(x.shape[:1], -INF)
        if group is not None:
            dist.all_reduce(m, dist.ReduceOp.MAX, group=group)
        s = x - m[:, None]
        e = self.exp(s)
        return m, s, e, total(self.sum_exp(x, m, e), group)

    def pick(self, s, target, start, group):
        columns = torch.arange(start, start + s.shape[1], device=s.device)
        return total(torch.where(columns == target[:, None], s, 0).sum(-1), group)

    def token_weights(self, target, classes, dtype, ignore_index=-100, class_weight=None, **_):
        keep = self.kept(target, ignore_index)
        if class_weight is None:
            return keep.to(dtype)
        return torch.where(keep, class_weight.to(dtype)[target.clamp(0, classes - 1)], 0)

    def losses(
        self,
        x,
        target,
        start,
        classes,
        group,
        real=None,
        ignore_index=-100,
        label_smoothing=0.0,
        class_weight=None,
        z_loss=0.0,
    ):
        m, s, _, se = self.stats(x, group)
        logz = se.log()
        loss = logz - self.pick(s, target, start, group)
        if class_weight is not None:
            loss = loss * class_weight.to(x.dtype)[target.clamp(0, classes - 1)]
        if label_smoothing:
            share = label_smoothing / classes
            s = s if real is None else torch.where(real, s, 0)
            if class_weight is None:
                mass, part = label_smoothing, (s * share).sum(-1)
            else:
                mass = self.weight_total(class_weight, x.dtype) * share
                part = self.weighted_sum(s, class_weight.to(x.dtype)[start : start + x.shape[1]] * share)
            loss = (1 - label_smoothing) * loss + (mass * logz - total(part, group))
        if z_loss:
            loss = loss + self.z_term(m + logz, z_loss)
        loss = torch.where((target < 0) | (target >= classes), NAN, loss)
        return torch.where(self.kept(target, ignore_index), loss, 0)

    def mean(self, summed, count):
        return summed / count

    def reduce(self, loss, target, classes, reduction, options):
        if reduction == "none":
            return loss.reshape(target.shape)
        if reduction == "sum":
            return loss.sum()
        return self.mean(
            loss.sum(), self.token_weights(target.reshape(-1).long(), classes, loss.dtype, **options).sum()
        )


class Vocab(Core):
    def real_columns(self, shard, vocab_size):
        return torch.arange(shard.start, shard.stop, device=shard.device) < vocab_size

    def finish(self, loss):
        return loss

    def forward(
        self,
        logits,
        target,
        shard,
        bias=None,
        temperature=None,
        softcap=None,
        vocab_size=None,
        reduction="none",
        **options,
    ):
        x = logits.to(acc_dtype(logits)).reshape(target.numel(), logits.shape[-1])
        if bias is not None:
            x = x + bias.to(x.dtype)
        real, classes = None, shard.total
        if vocab_size is not None:
            real, classes = self.real_columns(shard, vocab_size), vocab_size
            x = torch.where(real, x, 0)
        x = self.scale(x, temperature, softcap)
        if real is not None:
            x = torch.where(real, x, -INF)
        loss = self.losses(x, target.reshape(-1).long(), shard.start, classes, shard.group, real, **options)
        return self.reduce(self.finish(loss), target, classes, reduction, options)


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, shard, sizes, out):
        ctx.span = shard.start, shard.stop
        longest = max(sizes)
        send = x.new_zeros((longest, *x.shape[1:]))
        n = min(longest, x.shape[0])
        send[:n] = x[:n]
        parts = [torch.empty_like(send) for _ in sizes]
        dist.all_gather(parts, send, group=shard.group)
        return torch.cat([p[:k] for p, k in zip(parts, sizes)], out=out)

    @staticmethod
    def backward(ctx, g):
        return g[ctx.span[0] : ctx.span[1]], None, None, None


class Sequence(Core):
    def sizes(self, steps, shard):
        sizes = [torch.empty(1, dtype=torch.long, device=shard.device) for _ in range(shard.world_size)]
        dist.all_gather(sizes, torch.full((1,), steps, dtype=torch.long, device=shard.device), group=shard.group)
        return torch.cat(sizes).tolist()

    def output(self, loss, shard):
        return None

    def local(self, logits, target, **options):
        x = logits.to(acc_dtype(logits)).reshape(target.numel(), logits.shape[-1])
        return self.losses(x, target.reshape(-1).long(), 0, x.shape[1], None, **options).reshape(target.shape)

    def count(self, target, classes, dtype, options):
        return self.token_weights(target.long(), classes, dtype, **options).sum()

    def forward(self, logits, target, shard, reduction="none", **options):
        loss = self.local(logits, target, **options)
        if reduction == "none":
            return Gather.apply(loss, shard, self.sizes(loss.shape[0], shard), self.output(loss, shard))
        summed = total(loss.sum(), shard.group)
        if reduction == "sum":
            return summed
        return self.mean(summed, total(self.count(target, logits.shape[-1], loss.dtype, options), shard.group))


class Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, w, group, impl):
        ctx.save_for_backward(h, w)
        ctx.group, ctx.impl = group, impl
        with torch.autocast(h.device.type, enabled=False):
            return impl.product(h, w)

    @staticmethod
    def backward(ctx, g):
        h, w = ctx.saved_tensors
        with torch.autocast(h.device.type, enabled=False):
            return *ctx.impl.product_grads(g, h, w, ctx.group, *ctx.needs_input_grad[:2]), None, None


class Linear(Core):
    def chunk(self, weight):
        return 4096

    def upcast(self, weight, dtype):
        return weight.to(dtype)

    def product(self, h, w):
        return h @ w.T

    def product_grads(self, g, h, w, group, need_h, need_w):
        gh = None
        if need_h:
            gh = (g @ w).contiguous()
            dist.all_reduce(gh, group=group)
        return gh, (g.T @ h if need_w else None)

    def rows(self, values, first, n):
        return values[first : first + n]

    def chunks(self, hidden, weight, target, shard, bias=None, temperature=None, softcap=None):
        dtype = acc_dtype(hidden, weight)
        hidden = hidden.to(dtype).reshape(target.numel(), hidden.shape[-1])
        size, first = self.chunk(weight), 0
        weight = self.upcast(weight, dtype)
        bias = None if bias is None else bias.to(dtype)
        for h, t in zip(hidden.split(size), target.reshape(-1).long().split(size)):
            x = Project.apply(h, weight.to(dtype), shard.group, self)
            x = x if bias is None else x + bias
            temp = self.rows(temperature.reshape(-1), first, len(t)) if torch.is_tensor(temperature) else temperature
            first += len(t)
            yield self.scale(x, temp, softcap), t

    def forward(self, hidden, weight, target, shard, bias=None, softcap=None, reduction="none", **options):
        loss = torch.cat(
            [
                self.losses(x, t, shard.start, shard.total, shard.group, **options)
                for x, t in self.chunks(hidden, weight, target, shard, bias, None, softcap)
            ]
        )
        return self.reduce(loss, target, shard.total, reduction, options)


class LinearRL(Linear):
    def finish(self, value):
        return value

    def forward(self, hidden, weight, target, shard, temperature=None, ignore_index=-100):
        log_probs, entropy = [], []
        for x, t in self.chunks(hidden, weight, target, shard, None, temperature):
            _, s, e, se = self.stats(x, shard.group)
            logz, keep = se.log(), self.kept(t, ignore_index)
            bad = keep & ((t < 0) | (t >= shard.total))
            lp = torch.where(keep, self.pick(s, t, shard.start, shard.group) - logz, 0)
            ent = logz - total((e * torch.where(e == 0, 0, s)).sum(-1), shard.group) / se
            log_probs.append(self.finish(torch.where(bad, NAN, lp)))
            entropy.append(self.finish(torch.where(bad, NAN, ent)))
        return torch.cat(log_probs).reshape(target.shape), torch.cat(entropy).reshape(target.shape)


class Mesh(Core):
    def group(self, mesh, i):
        return mesh.get_group(i)

    def offset(self, classes, ranks, rank):
        return min(classes, -(-classes // ranks) * rank)

    def partial_divisor(self, placement, ranks):
        return {"sum": 1, "avg": ranks}[placement.reduce_op]

    def classes_last(self, x, dim):
        return x.movedim(dim, -1)

    def count_dims(self, token_dims):
        return token_dims

    def soft_count(self, y, class_weight, group):
        return y.new_full((), y.shape[0])

    def forward(self, logits, target, shard, dim=-1, reduction="none", class_weight=None, **options):
        mesh, dim = logits.device_mesh, dim % logits.ndim
        classes, dtype = logits.shape[dim], acc_dtype(logits)
        whole = [Replicate() if p.is_partial() else p for p in logits.placements]
        x = logits.to_local(grad_placements=whole).to(dtype)
        group, start, token_dims, placed = None, 0, [], []
        for i, p in enumerate(logits.placements):
            placed.append(Replicate())
            if p.is_partial():
                x = Reduce.apply(x, self.group(mesh, i), self.partial_divisor(p, mesh.size(i)))
            elif p.is_shard():
                axis = p.dim % logits.ndim
                placed[i] = Replicate() if axis == dim else Shard(axis - (axis > dim))
                if mesh.size(i) > 1 and axis == dim:
                    group, start = self.group(mesh, i), self.offset(classes, mesh.size(i), mesh.get_local_rank(i))
                elif mesh.size(i) > 1:
                    token_dims.append(i)
        shape = [n for i, n in enumerate(logits.shape) if i != dim]
        local_shape = [n for i, n in enumerate(x.shape) if i != dim]
        flat = (math.prod(local_shape), x.shape[dim])
        x = self.classes_last(x, dim).reshape(flat)
        soft = target.is_floating_point()
        if isinstance(target, DTensor):
            wanted = whole if soft else placed
            target = (target if list(target.placements) == wanted else target.redistribute(mesh, wanted)).to_local()
        if isinstance(class_weight, DTensor):
            class_weight = class_weight.full_tensor()
        if soft:
            eps = options.get("label_smoothing", 0.0)
            y = self.classes_last(target.to(dtype), dim).reshape(flat) * (1 - eps) + eps / classes
            if class_weight is not None:
                y = y * class_weight.to(dtype)[start : start + flat[1]]
            _, s, _, se = self.stats(x, group)
            loss = total(y.sum(-1), group) * se.log() - total((y * s).sum(-1), group)
        else:
            target = target.reshape(-1).long()
            loss = self.losses(x, target, start, classes, group, class_weight=class_weight, **options)
        if reduction == "none":
            return DTensor.from_local(
                loss.reshape(local_shape),
                mesh,
                placed,
                run_check=False,
                shape=torch.Size(shape),
                stride=torch.empty(shape, device="meta").stride(),
            )
        loss = loss.sum()
        for i in token_dims:
            loss = total(loss, self.group(mesh, i))
        if reduction == "mean":
            count = (
                self.soft_count(y, class_weight, group)
                if soft
                else self.token_weights(target, classes, dtype, class_weight=class_weight, **options).sum()
            )
            for i in self.count_dims(token_dims):
                count = total(count, self.group(mesh, i))
            loss = self.mean(loss, count)
        return DTensor.from_local(loss, mesh, [Replicate()] * mesh.ndim, run_check=False)


def fault(declaration, traced=False, **more):
    """Turns a class into an adapter of the same name. Unless ``traced``, it is opaque to ``torch.compile``."""

    def declare(cls):
        def loss(*arguments, **options):
            return (cls().forward if traced else cls())(*arguments, **options)

        loss.__module__ = cls.__module__
        return conformance.adapter(name=cls.__name__, **declaration, **more)(loss)

    return declare


correct_vocab = fault(VOCAB)(Vocab)
correct_weighted = fault(VOCAB_WEIGHTED)(Vocab)
correct_sequence = fault(SEQUENCE)(Sequence)
correct_traced = fault(SEQUENCE, traced=True)(Sequence)
correct_linear = fault(LINEAR)(Linear)
correct_log_probs = fault(LINEAR_RL)(LinearRL)
correct_mesh = fault(MESH)(Mesh)
