"""Steps under torch's pipeline schedules, with data parallelism beside them."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import conformance
from tests.corpus.steps.correct import shifted
from tests.corpus.steps.layered import Layered

MAX_NORM = 0.5


class Pipeline:
    """Each stage is a ``Sequential`` of the given model's own modules."""

    schedule, stages_on_a_rank = pipelining.ScheduleGPipe, 1

    def __init__(self, model, batch, shard, micro_batches):
        self.model, self.batch, self.device = model, batch, shard.device
        self.pp, self.dp = shard.mesh["pp"], shard.mesh["dp"]
        self.count = self.pp.size() * self.stages_on_a_rank
        self.micro_batches = 2 * micro_batches * self.pp.size()

    def run(self):
        indices = self.own_stages()
        parts = [self.cut(index) for index in indices]
        stages = [
            pipelining.PipelineStage(part, index, self.count, self.device, group=self.pp.get_group())
            for part, index in zip(parts, indices, strict=True)
        ]
        self.parameters = [each for part in parts for each in part.parameters() if each.requires_grad]
        optimizer = torch.optim.AdamW(self.parameters)
        given = stages if self.stages_on_a_rank > 1 else stages[0]
        schedule = self.schedule(given, self.micro_batches, loss_fn=self.loss, scale_grads=False)
        ids, labels = (self.own(each) for each in (self.batch["input_ids"], shifted(self.batch["labels"])))
        for _ in range(2):
            optimizer.zero_grad()
            schedule.step(*[ids] * (0 in indices), target=labels if self.count - 1 in indices else None)
            self.sync()
            self.clip([each.grad for each in self.parameters if each.grad is not None])
            optimizer.step()

    def own(self, rows):
        return rows.chunk(self.dp.size())[self.dp.get_local_rank()]

    def own_stages(self):
        return range(self.pp.get_local_rank(), self.count, self.pp.size())

    def layers_of(self, stage):
        return [name for name in self.model.layers if int(name) * self.count // 4 == stage]

    def cut(self, stage):
        layers = [self.model.layers[name] for name in self.layers_of(stage)]
        return nn.Sequential(
            *[self.model.embed] * (stage == 0), *layers, *[self.model.head] * (stage == self.count - 1)
        )

    def loss(self, logits, labels):
        count = (self.batch["labels"][:, 1:] != -100).sum()
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") / count

    def sync(self):
        for each in (each for each in self.parameters if each.grad is not None):
            dist.all_reduce(each.grad, group=self.dp.get_group())

    def clip(self, gradients):
        norm = nn.utils.get_total_norm(gradients)
        square = (norm.full_tensor() if isinstance(norm, DTensor) else norm) ** 2
        self.add_up_stages(square)
        nn.utils.clip_grads_with_norm_(self.parameters, MAX_NORM, square.sqrt())

    def add_up_stages(self, square):
        dist.all_reduce(square, group=self.pp.get_group())


def declared(kind, **keywords):
    keywords = {"mesh_dims": {"pp", "dp"}, "supports": {"accumulation"}, "world_sizes": {1, 2, 4}} | keywords

    @conformance.trainer(model=Layered, name=kind.__name__, **keywords)
    def step(model, batch, shard, micro_batches=1):
        return kind(model, batch, shard, micro_batches).run()

    return step


gpipe = declared(Pipeline, max_norm=MAX_NORM)


@declared
class one_forward_one_backward(Pipeline):
    """Each stage is a copy with the other modules deleted, and under FSDP2, as in torchtitan."""

    schedule = pipelining.Schedule1F1B

    def cut(self, stage):
        part = copy.deepcopy(self.model)
        part.layers = nn.ModuleDict({name: part.layers[name] for name in self.layers_of(stage)})
        part.embed, part.head = part.embed if stage == 0 else None, part.head if stage == self.count - 1 else None
        return fully_shard(part, mesh=self.dp)

    def loss(self, logits, labels):
        return super().loss(logits, labels) * self.dp.size()

    def sync(self):
        pass


class Stage(nn.Module):
    def __init__(self, model, modules):
        super().__init__()
        self.model, self.in_order = model, list(modules)

    def forward(self, x):
        for module in self.in_order:
            x = module(x)
        return x


@declared
class with_the_whole_model_in_each_stage(Pipeline):
    def cut(self, stage):
        return Stage(self.model, super().cut(stage))


class TwoStagesOnARank(Pipeline):
    stages_on_a_rank = 2


class InAV(TwoStagesOnARank):
    def own_stages(self):
        return [self.pp.get_local_rank(), self.count - 1 - self.pp.get_local_rank()]


def _with(kind, schedule):
    return declared(type(schedule.__name__, (kind,), {"schedule": schedule}), world_sizes={2})


interleaved = _with(TwoStagesOnARank, pipelining.ScheduleInterleaved1F1B)
looped = _with(TwoStagesOnARank, pipelining.ScheduleLoopedBFS)
zero_bubble = _with(TwoStagesOnARank, pipelining.ScheduleInterleavedZeroBubble)
zero_bubble_v = _with(InAV, pipelining.ScheduleZBVZeroBubble)
dual_pipe_v = _with(InAV, pipelining.ScheduleDualPipeV)


class NeedsTwoStages(Pipeline):
    def run(self):
        assert self.pp.size() == 2, "it has two stages"
        super().run()


needs_two_stages = declared(NeedsTwoStages, mesh_dims={"pp"}, world_sizes={2})


class NormOfOneStage(Pipeline):
    def add_up_stages(self, square):
        pass


class LosesALayer(Pipeline):
    def run(self):
        self.model.layers["3"].requires_grad_(self.pp.size() == 1)
        super().run()
