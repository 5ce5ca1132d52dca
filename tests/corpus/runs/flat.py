"""Scripts whose optimizer steps flat buffers, and one whose gradient is long enough for a CPU's norm to be off."""

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from tests.corpus.runs.correct import DDP
from tests.corpus.runs.script import DTYPES, Block, Script


class FSDP1(Script):
    ranks, original, strategy, mixed = 2, False, "FULL_SHARD", "fp32"

    def wrap(self, model):
        return FullyShardedDataParallel(
            model,
            sharding_strategy=ShardingStrategy[self.strategy],
            auto_wrap_policy=ModuleWrapPolicy({Block}),
            mixed_precision=MixedPrecision(DTYPES[self.mixed], torch.float32),
            device_id=torch.device(self.device),
            use_orig_params=self.original,
        )

    def build(self):
        torch.manual_seed(0)
        return super().build()

    def clip(self):
        self.trained.clip_grad_norm_(self.max_norm)


class FSDP1ClipsItsShard(FSDP1):
    clip = Script.clip


class FSDP1DecaysNothing(FSDP1):
    def make_optimizers(self, parameters):
        return [torch.optim.AdamW(parameters, lr=self.rate, weight_decay=0.0)]


class FlatByHand(DDP):
    """Each rank steps half of a flat copy of the weights, in a layout that the recorder cannot know."""

    def make_optimizers(self, parameters):
        self.own = nn.Parameter(nn.utils.parameters_to_vector(parameters).chunk(2)[self.rank].detach())
        return super().make_optimizers([self.own])

    def clip(self):
        self.own.grad = torch.cat([each.grad.flatten() for each in self.parameters]).chunk(2)[self.rank]


class LongGradient(Script):
    """One parameter has most of the gradient's norm. ``pieces`` is into how many the clip cuts it, as shards would."""

    steps, layers, pieces, clip_error = 3, 1, 1, 0.0

    def build(self):
        model = super().build()
        model.long = nn.Parameter(torch.ones(2_000_000))
        return model

    def loss(self, ids, labels, count):
        slope = torch.randn(2_000_000, generator=torch.Generator().manual_seed(0)).exp() / 100
        return super().loss(ids, labels, count) + (self.model.long * slope).sum()

    def clip(self):
        norm = nn.utils.get_total_norm([part for each in self.parameters for part in each.grad.chunk(self.pieces)])
        nn.utils.clip_grads_with_norm_(self.parameters, self.max_norm, norm * (1 + self.clip_error))


class FSDP1KeepsItsGradient(FSDP1):
    def zero_grad(self):
        pass


class FSDP1WithATemperature(FSDP1):
    """Its optimizer also holds a tensor that is in no module."""

    def make_optimizers(self, parameters):
        self.temperature = torch.ones((), requires_grad=True)
        return super().make_optimizers([*parameters, self.temperature])

    def loss(self, ids, labels, count):
        return super().loss(ids, labels, count) + (self.temperature - 2) ** 2
