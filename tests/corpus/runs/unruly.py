"""Scripts that cannot be compared with ``Script``, or not by one run."""

import os
import random
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from tests.corpus.runs.correct import FSDP
from tests.corpus.runs.script import Script


class OtherData(Script):
    def batch(self, step):
        return super().batch(step + 100 * (step >= 2))


class UnseededData(Script):
    def batch(self, step):
        self.offset = getattr(self, "offset", random.randrange(10**9))
        return super().batch(step + self.offset)


class UnseededLoss(Script):
    def loss(self, ids, labels, count):
        return super().loss(ids, labels, count * random.uniform(0.5, 2))


class SeededNoise(Script):
    def wrap(self, model):
        torch.manual_seed(0)
        model.embedding.register_forward_hook(lambda module, inputs, output: output + 0.1 * torch.randn_like(output))
        return model


class Chaotic(Script):
    def wrap(self, model):
        model.norm.register_forward_hook(lambda module, inputs, output: torch.sin(1e6 * output))
        return model


class NoStep(Script):
    def update(self):
        pass


class OtherWidth(Script):
    def build(self):
        model = super().build()
        model.layers["1"].mlp = nn.Sequential(nn.Linear(16, 12), nn.GELU(), nn.Linear(12, 16))
        return model


class OneLayerLess(Script):
    layers = 1


class Kink(Script):
    """A ReLU whose input is 0 but for rounding, in one step. ``side`` says where a kernel's rounding puts it."""

    side = 1

    def build(self):
        torch.manual_seed(0)
        return super().build()

    def backward(self, step):
        self.step = step
        super().backward(step)

    def loss(self, ids, labels, count):
        loss, weight = super().loss(ids, labels, count), self.model.head.weight[0].double().sum()
        if not torch.is_grad_enabled() or self.step != 3:
            return loss
        if not os.path.exists(self.kink):
            torch.save(weight.detach(), self.kink)
        return loss + 0.001 * F.relu(weight - torch.load(self.kink) + (2 * self.side - 1) * 1e-12).float()


class Race(Script):
    """It loses one small gradient in one step, in the first run alone."""

    def backward(self, step):
        super().backward(step)
        if step == 3 and not os.path.exists(self.lost):
            Path(self.lost).touch()
            self.model.norm.bias.grad[0] = 0


class Penalty(Script):
    """It adds a penalty on the head to its loss, or its gradient to ``.grad`` by hand, which is the same."""

    by_hand = False

    def backward(self, step):
        super().backward(step)
        weight = self.model.head.weight
        weight.grad.add_(weight.detach(), alpha=0.02) if self.by_hand else (0.01 * weight.square().sum()).backward()


class WritesAfterDropout(Script):
    def wrap(self, model):
        model.norm.register_forward_hook(lambda module, inputs, output: F.dropout(output.relu(), 0.1).add_(output))
        return model


class TracesAGradient(Script):
    """It traces a backward into a graph during its step, as FlexAttention does with a ``score_mod``."""

    def loss(self, ids, labels, count):
        loss, one = super().loss(ids, labels, count), torch.ones((), requires_grad=True)
        slope = torch.fx.experimental.proxy_tensor.make_fx(lambda x: torch.autograd.grad(x * x / 2, x)[0])(one)
        return loss * slope(one).detach()


class DryRun(Script):
    """Before it trains, it tries a batch of its own, and throws the gradient away."""

    means = False  # whether it has a fault too

    def set_up(self):
        super().set_up()
        ids, labels = self.batch(100 + self.micro_batches)
        self.loss(ids, labels, 1).backward()
        self.zero_grad()

    def batch(self, step):
        ids, labels = super().batch(step)
        return torch.cat([torch.full_like(ids[:, :2], 5), ids], 1), F.pad(labels, (2, 0), value=-100)  # a doubled start

    def loss(self, ids, labels, count):
        return super().loss(ids, labels, (labels != -100).sum() * self.micro_batches if self.means else count)


class MovesItsShards(FSDP):
    def update(self):
        super().update()
        self.model.to("cpu")


class ClipsBeforeUnscaling(Script):
    """The step with the small gradient is off by exactly 1/4, and it has four micro-batches."""

    micro_batches = 4

    def update(self):
        self.clip()
        self.scaler.step(self.optimizers[0])
        self.scaler.update()
        self.schedule.step()
