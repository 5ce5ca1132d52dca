"""Scripts that train the same model as ``Script``, given the same options."""

import functools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils import checkpoint

from tests.corpus.runs.script import DTYPES, Script


def mesh(device, **sizes):
    return dist.device_mesh.init_device_mesh(device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def shard(model, **options):
    from torch.distributed.fsdp import fully_shard

    for part in (*model.layers.values(), model):
        fully_shard(part, **options)
    return model


class Accumulation(Script):
    micro_batches = 4


class DDP(Script):
    ranks, micro_batches = 2, 2

    def wrap(self, model):
        return nn.parallel.DistributedDataParallel(model)


class FSDP(Script):
    ranks, micro_batches = 2, 2

    def wrap(self, model):
        from torch.distributed.fsdp import MixedPrecisionPolicy

        policy = MixedPrecisionPolicy(torch.bfloat16 if self.dtype == "bf16" else None)
        return shard(model, mesh=mesh(self.device, dp=self.ranks), mp_policy=policy)


class TensorParallel(Script):
    ranks, data_ranks = 2, (0, 1)

    def build(self):
        torch.manual_seed(0)
        return super().build()

    def wrap(self, model):
        return self.split(model, mesh(self.device, tp=self.ranks))

    def split(self, model, tensor_ranks):
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        plan = {name: ColwiseParallel() for name in ("attention.q", "attention.k", "attention.v", "mlp.0")}
        for layer in model.layers.values():
            parallelize_module(
                layer, tensor_ranks, plan | {"attention.out": RowwiseParallel(), "mlp.2": RowwiseParallel()}
            )
        return model

    def norm(self, gradient):
        return (gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient).float().norm()

    def clip(self):
        norm = torch.stack([self.norm(each.grad) for each in self.parameters]).norm()
        for each in self.parameters:
            each.grad.mul_(float((self.max_norm / (norm + 1e-6)).clamp(max=1)))


class SequenceParallel(TensorParallel):
    """The gradients of its last norm are partial sums, which the optimizer reduces."""

    def split(self, model, tensor_ranks):
        from torch.distributed.tensor import Replicate, Shard, parallel

        whole = parallel.PrepareModuleInputOutput(
            input_layouts=Replicate(),
            desired_input_layouts=Shard(1),
            output_layouts=Shard(1),
            desired_output_layouts=Replicate(),
        )
        parallel.parallelize_module(model.norm, tensor_ranks, whole)
        for name, value in model.norm.named_parameters():
            setattr(model.norm, name, nn.Parameter(torch.distributed.tensor.distribute_tensor(value, tensor_ranks)))
        return super().split(model, tensor_ranks)


class FSDPWithTensorParallel(TensorParallel):
    ranks = 4

    @property
    def data_ranks(self):
        return self.rank // 2, 2

    def wrap(self, model):
        ranks = mesh(self.device, dp=2, tp=2)
        return shard(self.split(model, ranks["tp"]), mesh=ranks["dp"])


class Pipeline(Script):
    ranks, plan = 2, "Schedule1F1B"

    def wrap(self, model):
        from torch.distributed import pipelining

        del model.layers[str(1 - self.rank)]
        if self.rank:
            model.embedding = None
        else:
            model.norm = model.head = None
        stage = pipelining.PipelineStage(model, self.rank, 2, torch.device(self.device))
        self.pipeline = getattr(pipelining, self.plan)(stage, 2, self.stage_loss, scale_grads=False)
        return model

    def stage_loss(self, logits, labels):
        return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), reduction="sum") / self.count

    def backward(self, step):
        ids, labels = self.batch(step)
        self.count = (labels != -100).sum()
        with torch.autocast(self.device, DTYPES[self.dtype], enabled=self.dtype != "fp32"):
            self.pipeline.step(target=labels) if self.rank else self.pipeline.step(ids)

    def clip(self):
        square = nn.utils.get_total_norm([each.grad for each in self.parameters]).square()
        dist.all_reduce(square)
        nn.utils.clip_grads_with_norm_(self.parameters, self.max_norm, square.sqrt())

    def evaluate(self):
        pass


class Stage(nn.Module):
    def __init__(self, *parts):
        super().__init__()
        self.parts = nn.Sequential(*parts)

    def forward(self, x):
        return self.parts(x)


class PipelineByHand(Pipeline):
    """Its stages have names of their own, and each rank keeps the whole model, with any tied weight."""

    def wrap(self, model):
        first, second = model.layers.values()
        if self.tied:
            dist.broadcast(model.embedding.weight.data, 0)
        return Stage(second, model.norm, model.head) if self.rank else Stage(model.embedding, first)

    def backward(self, step):
        ids, labels = self.batch(step)
        self.count, sent = (labels != -100).sum(), torch.empty(*ids.shape, 16)
        if self.rank:
            dist.recv(sent, 0)
            self.stage_loss(self.trained(sent.requires_grad_()), labels).backward()
            dist.send(sent.grad, 0)
        else:
            hidden = self.trained(ids)
            dist.send(hidden.detach(), 1)
            dist.recv(sent, 1)
            hidden.backward(sent)
        self.sync_tied()

    def sync_tied(self):
        if self.tied:
            dist.all_reduce(self.model.embedding.weight.grad)

    def clip(self):
        counted = [
            p for p in self.parameters if p.grad is not None and not (self.rank and p is self.model.embedding.weight)
        ]
        square = nn.utils.get_total_norm([each.grad for each in counted]).square()
        dist.all_reduce(square)
        nn.utils.clip_grads_with_norm_(self.parameters, self.max_norm, square.sqrt())


class ByHand(Script):
    ranks = 2

    def wrap(self, model):
        for each in model.parameters():
            dist.broadcast(each.data, 0)
        return model

    def clip(self):
        self.sync()
        super().clip()

    def sync(self):
        self.average(self.parameters)


class SyncsInAHook(ByHand):
    def make_optimizers(self, parameters):
        (optimizer,) = super().make_optimizers(parameters)
        optimizer.register_step_pre_hook(lambda *_: ByHand.clip(self))
        return [optimizer]

    def clip(self):
        pass


class SyncsInASubclass(SyncsInAHook):
    def make_optimizers(self, parameters):
        script = self

        class Syncing(torch.optim.AdamW):
            def step(self, closure=None):
                ByHand.clip(script)
                return super().step(closure)

        return [Syncing(parameters, lr=1e-2, weight_decay=0.1)]


class OwnOptimizer(Script):
    """On several ranks, its optimizer averages the gradients as it goes, or as a fault, the weights that it made."""

    averages = "gradients"

    def wrap(self, model):
        return ByHand.wrap(self, model) if self.ranks > 1 else model

    def make_optimizers(self, parameters):
        averages = self.averages if self.ranks > 1 else None
        script = self

        class Signed(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self):
                for each in parameters:
                    if averages == "gradients":
                        script.average([each])
                    each -= self.param_groups[0]["lr"] * each.grad.sign()
                    if averages == "weights":
                        dist.all_reduce(each.div_(script.ranks))

        return [Signed(parameters, {"lr": 0.1})]

    def clip(self):
        pass


class ZeroRedundancy(DDP):
    def make_optimizers(self, parameters):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return [ZeroRedundancyOptimizer(parameters, torch.optim.AdamW, lr=1e-2, weight_decay=0.1)]


class ShardedOptimizerByHand(DDP):
    def make_optimizers(self, parameters):
        return super().make_optimizers(parameters[self.rank :: 2])

    def update(self):
        super().update()
        for index, each in enumerate(self.parameters):
            dist.broadcast(each.data, index % 2)

    def zero_grad(self):
        self.model.zero_grad()


class FusedOptimizer(Accumulation):
    def make_optimizers(self, parameters):
        return [torch.optim.AdamW(parameters, lr=1e-2, weight_decay=0.1, fused=True)]

    def zero_grad(self):
        self.model.zero_grad(set_to_none=False)


class Closure(Script):
    def backward(self, step):
        def closure():
            Script.backward(self, step)
            self.clip()

        self.closure = closure

    def update(self):
        self.optimizers[0].step(closure=self.closure)
        self.schedule.step()


class Checkpointing(DDP):
    """Selective checkpointing replays the matrix products that it saved, in their order."""

    keeps_random_state = True

    def wrap(self, model):
        saved = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
        contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, saved)
        for layer in model.layers.values():
            layer.forward = functools.partial(
                checkpoint.checkpoint,
                layer.forward,
                use_reentrant=False,
                context_fn=contexts,
                preserve_rng_state=self.keeps_random_state,
            )
        return super().wrap(model)


class Compiled(Script):
    backend = "aot_eager"

    def wrap(self, model):
        return torch.compile(model, backend=self.backend, fullgraph=True, dynamic=True)


class CompiledLayers(Compiled):
    def wrap(self, model):
        for layer in model.layers.values():
            layer.compile(backend=self.backend, fullgraph=True, dynamic=True)
        return model


class CompiledFunction(Compiled):
    def wrap(self, model):
        self.loss = torch.compile(self.loss, backend=self.backend, fullgraph=True, dynamic=True)
        return model

    def evaluate(self):
        pass


class FusedLoss(Script):
    """Its loss takes gradients within its forward, as fused heads do."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, labels):
            with torch.enable_grad():
                logits = logits.detach().requires_grad_()
                total = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
            (ctx.gradient,) = torch.autograd.grad(total, logits)
            return total.detach()

        @staticmethod
        def backward(ctx, upstream):
            return ctx.gradient * upstream, None

    def loss(self, ids, labels, count):
        return self.Function.apply(self.trained(ids), labels) / count


class Wrapped(Script):
    """It calls its model from within another module, which changes every name."""

    def wrap(self, model):
        return Stage(model)


class DummyStep(FSDP):
    """It saves and loads its state before training, for which torch takes a step with a rate of 0."""

    def set_up(self):
        from torch.distributed.checkpoint.state_dict import get_state_dict

        super().set_up()
        get_state_dict(self.model, self.optimizers)
        self.optimizers[0].state.clear()


class RebuildsItself(Script):
    """It resumes within one process: it makes a new model and optimizer, and loads their state."""

    def backward(self, step):
        if step == 2:
            self.old = self.model, self.schedule, *self.optimizers
            self.set_up()
            self.restore([owner.state_dict() for owner in self.old])
        super().backward(step)


class WithCritic(Script):
    """A second model, of the same class, has a loss and an optimizer of its own."""

    def set_up(self):
        super().set_up()
        self.critic = self.build()
        self.critic = DDP.wrap(self, self.critic) if self.ranks > 1 else self.critic
        self.critic_optimizer = torch.optim.SGD(self.critic.parameters(), lr=0.1, momentum=0.9)

    def wrap(self, model):
        return DDP.wrap(self, model) if self.ranks > 1 else model

    def backward(self, step):
        ids = self.batch(step)[0].chunk(self.ranks)[self.rank]
        self.critic_optimizer.zero_grad()
        self.critic(ids).square().mean().backward()
        self.critic_optimizer.step()
        super().backward(step)


class SkipsSpikes(Script):
    def update(self):
        if nn.utils.get_total_norm([each.grad for each in self.parameters]) < 100:
            super().update()
