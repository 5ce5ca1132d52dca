"""Right pieces that the correct and the faulty steps share."""

import contextlib

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

IGNORE = -100
MAX_NORM = 0.02

DP = {"mesh_dims": {"dp"}, "supports": {"accumulation"}, "world_sizes": {1, 2, 4}}
SP = {"mesh_dims": {"dp", "sp"}, "supports": {"accumulation"}, "world_sizes": {1, 2, 4}}
TP = {"mesh_dims": {"tp"}, "supports": {"accumulation"}, "world_sizes": {1, 2}}
PP = {"mesh_dims": {"pp"}, "supports": {"accumulation"}, "world_sizes": {1, 2}}


def targets(batch):
    """Return the label that each position predicts."""
    return F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORE)


def count(batch):
    return (targets(batch) != IGNORE).sum().clamp(min=1)


def rows(tensor, shard):
    mesh = shard.mesh["dp"]
    return tensor.chunk(mesh.size())[mesh.get_local_rank()]


def deal(shard, micro_batches, *tensors):
    """Return this rank's rows of each tensor, as one tuple for each micro-batch."""
    return list(zip(*(rows(tensor, shard).chunk(micro_batches) for tensor in tensors), strict=False))


def split(batch, shard, micro_batches):
    return deal(shard, micro_batches, batch["input_ids"], targets(batch))


def token_losses(logits, labels):
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)


def token_sum(logits, labels):
    return token_losses(logits, labels).sum()


def accumulate(model, batch, shard, micro_batches, factor=1):
    """Add ``factor`` times this rank's share of the mean loss's gradient, and return its share of the loss."""
    total = 0
    for ids, labels in split(batch, shard, micro_batches):
        loss = token_sum(model(ids), labels) / count(batch)
        (loss * factor).backward()
        total = total + loss.detach()
    return total


def sync_if(ddp, sync):
    return contextlib.nullcontext() if sync else ddp.no_sync()


def trainable(model):
    return [p for p in model.parameters() if p.requires_grad]


def summed(tensor, group):
    tensor = tensor.detach().clone()
    dist.all_reduce(tensor, group=group)
    return tensor


def sum_gradients(model, group):
    for p in trainable(model):
        dist.all_reduce(p.grad, group=group)


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def squares(parameters):
    """Return the sum of the squares of the gradients' local elements."""
    return sum(local(p.grad).square().sum() for p in parameters)


@torch.no_grad()
def clip_by(parameters, norm):
    for p in parameters:
        local(p.grad).mul_((MAX_NORM / (norm + 1e-6)).clamp(max=1))


def decay_groups(model):
    return [
        {"params": [p for p in trainable(model) if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in trainable(model) if p.ndim == 1], "weight_decay": 0.0},
    ]


def adamw(model):
    return torch.optim.AdamW(decay_groups(model), lr=3e-3, betas=(0.9, 0.95))


def sgd(model):
    return torch.optim.SGD(trainable(model), lr=0.1, momentum=0.9)


def zero_adamw(groups):
    return ZeroRedundancyOptimizer(groups, torch.optim.AdamW, lr=3e-3)


def warmup(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, (step + 1) / 10))


def advance(*optimizers):
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def fsdp(model, shard):
    for module in (model.up, model.down, model):
        fully_shard(module, mesh=shard.mesh["dp"])


def split_mlp(model, shard):
    """Shard the MLP over ``tp``, and return the sharded and the replicated trainable parameters."""
    parallelize_module(model, shard.mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    sharded = [p for p in trainable(model) if isinstance(p, DTensor)]
    return sharded, [p for p in trainable(model) if not isinstance(p, DTensor)]


def separate_adamw(*groups):
    """Return an AdamW that never mixes tensors and DTensors in one kernel."""
    return torch.optim.AdamW([{"params": group} for group in groups], lr=3e-3, foreach=False)


class Trunk(nn.Module):
    """All of the default model but its head."""

    def __init__(self, model):
        super().__init__()
        self.embed, self.norm, self.up, self.down = model.embed, model.norm, model.up, model.down

    def forward(self, ids):
        states = self.embed(ids)
        return states + self.down(F.gelu(self.up(self.norm(states))))


class Pipeline:
    """The default model in one stage, or in two with the head in the second."""

    def __init__(self, model, batch, shard, micro_batches, scale_grads=False):
        mesh = shard.mesh["pp"]
        self.batch, self.group = batch, mesh.get_group()
        self.first, self.last = mesh.get_local_rank() == 0, mesh.get_local_rank() == mesh.size() - 1
        self.module = model if mesh.size() == 1 else Trunk(model) if self.first else model.head
        self.shared = model.head.weight if mesh.size() > 1 and model.head.weight is model.embed.weight else None
        stage = PipelineStage(self.module, mesh.get_local_rank(), mesh.size(), shard.device, group=self.group)
        self.schedule = ScheduleGPipe(stage, mesh.size() * micro_batches, loss_fn=self.loss, scale_grads=scale_grads)

    def loss(self, logits, labels):
        return token_sum(logits, labels) / count(self.batch)

    def run(self):
        inputs = (self.batch["input_ids"],) if self.first else ()
        self.schedule.step(*inputs, target=targets(self.batch) if self.last else None)

    def sum_shared(self):
        if self.shared is not None and self.shared.requires_grad:
            dist.all_reduce(self.shared.grad, group=self.group)

    def norm(self):
        owned = [p for p in trainable(self.module) if self.first or p is not self.shared]
        return summed(torch.zeros((), device=self.batch["labels"].device) + squares(owned), self.group).sqrt()


def orthogonalize(matrix):
    with torch.autocast(matrix.device.type, enabled=False):
        x = matrix / (matrix.norm() + 1e-7)
        for _ in range(5):
            gram = x @ x.T
            x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x


def rms_scale(matrix):
    return 0.2 * max(matrix.shape) ** 0.5


def local_part(matrix, like):
    return distribute_tensor(matrix, like.device_mesh, like.placements, src_data_rank=None).to_local()


def muon_direction(momentum):
    return local_part(orthogonalize(momentum.full_tensor()), momentum) * rms_scale(momentum)


class ShardedMuon(torch.optim.Optimizer):
    """Muon for DTensors. ``direction`` turns a momentum into this rank's part of the update."""

    def __init__(self, parameters, direction):
        super().__init__(parameters, {"lr": 0.01, "momentum": 0.95})
        self.direction = direction

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                momentum = self.state[p].setdefault("momentum", torch.zeros_like(p))
                momentum.mul_(group["momentum"]).add_(p.grad)
                p.to_local().sub_(self.direction(momentum), alpha=group["lr"])


def muon_and_adamw(model, direction=muon_direction):
    hidden = [model.up.weight, model.down.weight]
    others = [p for p in trainable(model) if all(p is not q for q in hidden)]
    return ShardedMuon(hidden, direction), torch.optim.AdamW(others, lr=3e-3)


def policy_sum(logits, labels, advantages):
    """Return the sum over rows of the advantage times the row's mean token loss."""
    lengths = (labels != IGNORE).sum(1).clamp(min=1)
    return (token_losses(logits, labels).sum(1) / lengths * advantages).sum()


def policy_reference(model, batch):
    return policy_sum(model(batch["input_ids"]), targets(batch), batch["advantages"]) / len(batch["labels"])


@torch.no_grad()
def initialize(model, std=0.2):
    """Draw the same matrices on every rank, and set the vectors to one."""
    generator = torch.Generator().manual_seed(7)
    for p in model.parameters():
        p.copy_(torch.randn(p.shape, generator=generator) * std if p.ndim > 1 else torch.ones(p.shape))
    return model


def new_critic(model, shard):
    return initialize(nn.Linear(model.embed.embedding_dim, 1)).to(shard.device)


def actor_critic_backward(model, critic, batch, shard, micro_batches):
    """Add this rank's share of the gradients of the policy's loss and of the critic's."""
    for ids, labels, rewards in deal(shard, micro_batches, batch["input_ids"], targets(batch), batch["advantages"]):
        states = model(ids, hidden=True)
        errors = (rewards[:, None] - critic(states.detach()).squeeze(-1).float()) * (labels != IGNORE)
        policy = (token_losses(model.head(states), labels) * errors.detach()).sum()
        ((policy + 0.5 * errors.square().sum()) / count(batch)).backward()


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, value):
        ctx.save_for_backward(gate, value)
        return F.silu(gate) * value

    @staticmethod
    def backward(ctx, grad):
        gate, value = ctx.saved_tensors
        sigmoid = gate.sigmoid()
        return grad * value * sigmoid * (1 + gate * (1 - sigmoid)), grad * F.silu(gate)


class GatedModel(nn.Module):
    """A gated MLP with dropout. Its gradient's norm is above 1."""

    def __init__(self, vocab_size, width=16):
        super().__init__()
        self.embed = nn.Embedding(vocab_size, width)
        self.gate, self.up = nn.Linear(width, 2 * width, bias=False), nn.Linear(width, 2 * width, bias=False)
        self.down = nn.Linear(2 * width, width, bias=False)
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Linear(width, vocab_size, bias=False)
        self.activation = None
        initialize(self, std=0.5)

    def forward(self, input_ids, attention_mask=None, hidden=False):
        states = self.embed(input_ids)
        gate, value = self.gate(states), self.up(states)
        mixed = self.activation(gate, value) if self.activation else F.silu(gate) * value
        states = states + self.dropout(self.down(mixed))
        return states if hidden else self.head(states)


def gated_model(vocab_size=512):
    return GatedModel(vocab_size)
