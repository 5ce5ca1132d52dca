"""Correct losses for four layouts. An instance serves one call, and each of its steps can be overridden."""

import math
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard

import conformance

FUNCTIONS = {}  # The plain function behind each adapter, by name.
CLASSES = SimpleNamespace()  # The class behind each fault, whose own name the adapter takes.


class Custom(torch.autograd.Function):
    """Joins `forward(*inputs) -> (outputs, saved)` and `backward(*saved, *upstream) -> gradients`."""

    @staticmethod
    def forward(ctx, forward, backward, *inputs):
        outputs, saved = forward(*inputs)
        ctx.rule = backward
        ctx.save_for_backward(*saved)
        return outputs

    @staticmethod
    def backward(ctx, *upstream):
        return None, None, *ctx.rule(*ctx.saved_tensors, *upstream)


@torch.compiler.disable
def custom(forward, backward, *inputs):
    return Custom.apply(forward, backward, *inputs)


@torch.compiler.disable
def all_reduce(tensor, groups, op=dist.ReduceOp.SUM):
    tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
    for group in groups:
        dist.all_reduce(tensor, op=op, group=group)
    return tensor


def work_dtype(tensor):
    return torch.promote_types(tensor.dtype, torch.float32)


class Loss:
    """Cross-entropy of the columns from `start` on, of `classes` that are split over `class_groups`."""

    def __init__(
        self,
        shard,
        reduction="none",
        bias=None,
        temperature=None,
        softcap=None,
        vocab_size=None,
        label_smoothing=0.0,
        ignore_index=-100,
        class_weight=None,
        z_loss=0.0,
        dim=-1,
    ):
        self.shard, self.reduction, self.dim = shard, reduction, dim
        self.bias, self.temperature, self.softcap, self.vocab_size = bias, temperature, softcap, vocab_size
        self.smoothing, self.ignore_index = label_smoothing, ignore_index
        self.class_weight, self.z_loss = class_weight, z_loss

    def split_classes(self):
        self.start, self.class_groups = self.shard.start, [self.shard.group]
        self.classes = self.shard.total if self.vocab_size is None else self.vocab_size

    def real_width(self, width):
        return max(0, min(width, self.classes - self.start))

    def is_kept(self, target):
        return target != self.ignore_index

    def is_bad(self, target):
        return self.kept & ((target < 0) | (target >= self.classes))

    def read_target(self, target, dtype):
        self.target = target.long()
        self.kept = self.is_kept(self.target)
        self.bad = self.is_bad(self.target)
        if self.class_weight is None:
            self.token_weight = self.kept.to(dtype)
        else:
            self.class_weight = self.class_weight.to(device=target.device, dtype=dtype)
            picked = self.class_weight.take(self.target.clamp(0, self.classes - 1))
            self.token_weight = torch.where(self.kept, picked, 0)

    def add_bias(self, x):
        return x if self.bias is None else x + self.bias[: x.shape[-1]].to(x.dtype)

    def divisor(self, x):
        if isinstance(self.temperature, torch.Tensor):
            return self.temperature.to(x.dtype).unsqueeze(-1)
        return self.temperature

    def scale(self, x):
        return x if self.temperature is None else x / self.divisor(x)

    def cap_forward(self, x):
        return self.softcap * torch.tanh(x / self.softcap), (x,)

    def cap_backward(self, x, upstream):
        return (upstream / torch.cosh(x / self.softcap).square(),)

    def cap(self, x):
        return custom(self.cap_forward, self.cap_backward, x) if self.softcap else x

    def transform(self, x):
        return self.cap(self.scale(self.add_bias(x)))

    def columns(self, x):
        return torch.arange(self.start, self.start + x.shape[-1], device=x.device)

    def local_max(self, x):
        return x.amax(-1) if x.shape[-1] else x.new_full(x.shape[:-1], -math.inf)

    def uniform(self, x):
        """Each local column's share of the smoothed target, before eps."""
        if self.class_weight is None:
            return x.new_full(x.shape[-1:], 1 / self.classes)
        return self.class_weight[self.start : self.start + x.shape[-1]] / self.classes

    def uniform_total(self):
        return 1.0 if self.class_weight is None else self.class_weight.mean()

    def mask(self, loss):
        return torch.where(self.bad, math.nan, torch.where(self.kept, loss, 0))

    def tokens_forward(self, x):
        hot = self.columns(x) == self.target.unsqueeze(-1)
        top = all_reduce(self.local_max(x), self.class_groups, dist.ReduceOp.MAX)
        shifted = x - top.unsqueeze(-1)
        sums = [shifted.exp().sum(-1), torch.where(hot, shifted, 0).sum(-1)]
        if self.smoothing:
            sums.append((shifted * self.uniform(x)).sum(-1))
        sums = all_reduce(torch.stack(sums), self.class_groups)
        log_sum = sums[0].log()
        lse = top + log_sum
        loss = self.token_weight * (log_sum - sums[1])
        if self.smoothing:
            loss = (1 - self.smoothing) * loss + self.smoothing * (self.uniform_total() * log_sum - sums[2])
        if self.z_loss:
            loss = loss + self.z_loss * lse.square()
        log_p = shifted - log_sum.unsqueeze(-1)
        return self.outputs(self.mask(loss), log_p, lse, hot)

    def outputs(self, loss, log_p, lse, hot):
        return loss, (log_p, lse, hot)

    def read_upstream(self, upstream):
        return torch.where(self.kept, upstream, 0).unsqueeze(-1)

    def target_mass(self):
        return (1 - self.smoothing) * self.token_weight + self.smoothing * self.uniform_total()

    def unit_gradient(self, p, hot):
        wanted = hot * ((1 - self.smoothing) * self.token_weight).unsqueeze(-1)
        if self.smoothing:
            wanted = wanted + self.smoothing * self.uniform(p)
        return p * self.target_mass().unsqueeze(-1) - wanted

    def z_gradient(self, p, lse, upstream):
        return self.read_upstream(upstream) * (2 * self.z_loss * lse).unsqueeze(-1) * p

    def tokens_backward(self, log_p, lse, hot, upstream):
        p = log_p.exp()
        gradient = self.unit_gradient(p, hot) * self.read_upstream(upstream)
        if self.z_loss:
            gradient = gradient + self.z_gradient(p, lse, upstream)
        return (gradient,)

    def per_token(self, x, target):
        self.read_target(target, x.dtype)
        return custom(self.tokens_forward, self.tokens_backward, self.transform(x))


class Vocab(Loss):
    declaration = dict(
        layout="vocab",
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
        reductions={"none", "mean", "sum"},
    )

    def __call__(self, logits, target):
        self.split_classes()
        self.input_dtype = logits.dtype
        x = logits[..., : self.real_width(logits.shape[-1])].to(work_dtype(logits))
        loss = self.per_token(x, target)
        if self.reduction == "none":
            return loss
        return loss.sum() if self.reduction == "sum" else loss.sum() / self.token_weight.sum()


class Sequence(Loss):
    declaration = dict(
        layout="sequence",
        supports={"temperature", "softcap", "label_smoothing", "ignore_index", "class_weight", "uneven"},
        reductions={"none", "mean", "sum"},
        conventions={"all_ignored": "zero"},
    )

    def gather(self, local):
        whole = local.new_zeros(self.shard.total, *local.shape[1:])
        whole[self.shard.start : self.shard.stop] = local
        return all_reduce(whole, [self.shard.group])

    def gather_forward(self, loss):
        return self.gather(loss), ()

    def gather_backward(self, upstream):
        return (upstream[self.shard.start : self.shard.stop],)

    def denominator(self):
        local = torch.stack([self.token_weight.sum(), self.kept.sum().to(self.token_weight.dtype)])
        weight, count = all_reduce(local, [self.shard.group])
        return torch.where(count > 0, weight, 1)

    def __call__(self, logits, target):
        self.start, self.classes, self.class_groups = 0, logits.shape[-1], []
        loss = self.per_token(logits.to(work_dtype(logits)), target)
        loss = custom(self.gather_forward, self.gather_backward, loss)
        if self.reduction == "none":
            return loss
        return loss.sum() if self.reduction == "sum" else loss.sum() / self.denominator()


class Linear(Loss):
    declaration = dict(
        layout="linear",
        supports={
            "bias",
            "temperature",
            "token_temperature",
            "softcap",
            "padded",
            "label_smoothing",
            "ignore_index",
            "uneven",
        },
        returns=("loss", "entropy"),
    )

    def rows(self, hidden):
        return hidden.reshape(math.prod(hidden.shape[:-1]), hidden.shape[-1]).to(self.dtype)

    def upcast_weight(self, weight):
        return weight.to(self.dtype)

    def matmul(self, a, b):
        with torch.autocast(a.device.type, enabled=False):
            return a @ b

    def project_forward(self, hidden, weight):
        real = self.upcast_weight(weight)[: self.width]
        logits = self.matmul(self.rows(hidden), real.T)
        return logits.reshape(*hidden.shape[:-1], self.width).clone(), (hidden, weight)

    def hidden_gradient(self, upstream, weight):
        return self.matmul(upstream, self.upcast_weight(weight)[: self.width])

    def sum_hidden_gradient(self, gradient):
        return all_reduce(gradient, self.class_groups)

    def weight_gradient(self, upstream, rows):
        return self.matmul(upstream.T, rows)

    def project_backward(self, hidden, weight, upstream):
        rows = self.rows(hidden)
        upstream = upstream.reshape(len(rows), self.width)
        d_hidden = d_weight = None
        if self.trains_hidden:
            d_hidden = self.sum_hidden_gradient(self.hidden_gradient(upstream, weight))
            d_hidden = d_hidden.reshape(hidden.shape).to(hidden.dtype)
        if self.trains_weight:
            d_weight = weight.new_zeros(weight.shape)
            d_weight[: self.width] = self.weight_gradient(upstream, rows)
        return d_hidden, d_weight

    def finite_log(self, log_p):
        return torch.where(log_p == -math.inf, 0, log_p)

    def outputs(self, loss, log_p, lse, hot):
        entropy = all_reduce(-(log_p.exp() * self.finite_log(log_p)).sum(-1), self.class_groups)
        return (loss, torch.where(self.bad, math.nan, entropy)), (log_p, lse, hot, entropy)

    def entropy_gradient(self, log_p, entropy):
        return -log_p.exp() * (self.finite_log(log_p) + entropy.unsqueeze(-1))

    def tokens_backward(self, log_p, lse, hot, entropy, d_loss, d_entropy):
        (gradient,) = super().tokens_backward(log_p, lse, hot, d_loss)
        return (gradient + self.entropy_gradient(log_p, entropy) * d_entropy.unsqueeze(-1),)

    def __call__(self, hidden, weight, target):
        self.split_classes()
        self.dtype = torch.promote_types(work_dtype(hidden), weight.dtype)
        self.weight_dtype, self.width = weight.dtype, self.real_width(len(weight))
        self.trains_hidden, self.trains_weight = hidden.requires_grad, weight.requires_grad
        return self.per_token(custom(self.project_forward, self.project_backward, hidden, weight), target)


def chunk(size, parts, index):
    """The start and length of a part, as torch.chunk cuts it."""
    step = -(-size // parts)
    start = min(size, index * step)
    return start, min(size, start + step) - start


def local_ranges(shape, mesh, placements, cut=chunk):
    """The start and length of this rank's part of each axis."""
    ranges = [(0, size) for size in shape]
    for i, placement in enumerate(placements):
        if placement.is_shard():
            offset, size = ranges[placement.dim]
            start, length = cut(size, mesh.size(i), mesh.get_coordinate()[i])
            ranges[placement.dim] = (offset + start, length)
    return ranges


def local_slices(shape, mesh, placements):
    return tuple(slice(start, start + length) for start, length in local_ranges(shape, mesh, placements))


def whole(tensor):
    """The whole of a tensor that needs no gradient, whatever the order of the mesh's ranks."""
    if not isinstance(tensor, DTensor):
        return tensor
    mesh, local = tensor.device_mesh, tensor.to_local()
    result = local.new_zeros(tensor.shape)
    result[local_slices(tensor.shape, mesh, tensor.placements)] = local
    return all_reduce(result, [mesh.get_group(i) for i, p in enumerate(tensor.placements) if p.is_shard()])


class Mesh(Loss):
    declaration = dict(
        layout="mesh",
        supports={"label_smoothing", "ignore_index", "class_weight", "uneven", "dim"},
        reductions={"none", "mean", "sum"},
        mesh_dims={"dp", "sp", "tp"},
    )

    def group(self, i):
        return self.mesh.get_group(i)

    def class_start(self, logits):
        return local_ranges(logits.shape, self.mesh, logits.placements)[self.axis][0]

    def classes_last(self, local):
        return local.movedim(self.axis, -1)

    def local_target(self, target, placements):
        if isinstance(target, DTensor) and list(target.placements) == placements:
            return target.to_local()
        return whole(target)[local_slices(target.shape, self.mesh, placements)]

    def total(self, loss):
        return custom(lambda x: (all_reduce(x, self.token_groups), ()), lambda upstream: (upstream,), loss.sum())

    def denominator(self):
        return all_reduce(self.token_weight.sum(), self.token_groups)

    def token_losses(self, logits, target, placements):
        x = self.classes_last(logits.to_local()).to(work_dtype(logits))
        return self.per_token(x, self.local_target(target, placements))

    @torch.compiler.disable
    def __call__(self, logits, target):
        self.mesh, self.axis, self.input_dtype = logits.device_mesh, self.dim % logits.ndim, logits.dtype
        self.classes = logits.shape[self.axis]
        self.start = self.class_start(logits)
        self.class_weight = whole(self.class_weight)
        self.class_groups, self.token_groups, placements = [], [], []
        for i, placement in enumerate(logits.placements):
            axis = placement.dim % logits.ndim if placement.is_shard() else None
            if axis is None or axis == self.axis:
                placements.append(Replicate())
            else:
                placements.append(Shard(axis - (axis > self.axis)))
            if axis is not None:
                (self.class_groups if axis == self.axis else self.token_groups).append(self.group(i))
        loss = self.token_losses(logits, target, placements)
        if self.reduction == "none":
            stride = tuple(math.prod(target.shape[i + 1 :]) for i in range(target.ndim))
            return DTensor.from_local(loss.contiguous(), self.mesh, placements, shape=target.shape, stride=stride)
        loss = self.total(loss) if self.reduction == "sum" else self.total(loss) / self.denominator()
        return DTensor.from_local(loss, self.mesh, [Replicate()] * self.mesh.ndim)


def as_adapter(cls, name, **changes):
    if issubclass(cls, Linear):

        def function(hidden, weight, target, shard, **options):
            return cls(shard, **options)(hidden, weight, target)

    else:

        def function(logits, target, shard, **options):
            return cls(shard, **options)(logits, target)

    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = cls.__module__, cls.__doc__
    FUNCTIONS[name] = function
    return conformance.adapter(name=name, **{**cls.declaration, **changes})(function)


def fault(**changes):
    """Turns a subclass of a correct loss into an adapter of the same name and declaration."""

    def decorate(cls):
        # A name under which pickle finds the class itself, so that it goes by reference.
        setattr(CLASSES, cls.__name__, cls)
        cls.__qualname__ = f"correct.CLASSES.{cls.__name__}"
        return as_adapter(cls, cls.__name__, **changes)

    return decorate


correct_vocab = as_adapter(Vocab, "correct_vocab")
correct_sequence = as_adapter(Sequence, "correct_sequence")
correct_linear = as_adapter(Linear, "correct_linear")
correct_mesh = as_adapter(Mesh, "correct_mesh")
