"""A correct DDP step in plain PyTorch, in small methods that a faulty one can override."""

import contextlib

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

import conformance


class Step:
    def __init__(self, model, batch, shard, micro_batches):
        self.model, self.batch, self.shard, self.micro_batches = model, batch, shard, micro_batches
        self.dp, self.ranks = shard.mesh["dp"], shard.world_size

    def run(self):
        wrapped, logged = self.wrap(), torch.zeros(())
        self.optimizer = self.make_optimizer()
        ids, labels = self.own(self.batch["input_ids"]), self.own_labels()
        for index, part in enumerate(zip(ids.chunk(self.micro_batches), labels.chunk(self.micro_batches), strict=True)):
            with self.syncing(wrapped, index == self.micro_batches - 1):
                logged += self.micro_batch(wrapped, *part)
        self.update()
        return self.log(logged)

    def wrap(self):
        return DistributedDataParallel(self.model, process_group=self.shard.group)

    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.1)

    def own(self, whole):
        return whole.chunk(self.dp.size())[self.dp.get_local_rank()][:, self.shard.steps]

    def own_labels(self):
        return self.own(shifted(self.batch["labels"]))

    def syncing(self, wrapped, is_last):
        return contextlib.nullcontext() if is_last else wrapped.no_sync()

    def micro_batch(self, wrapped, ids, labels):
        total = F.cross_entropy(wrapped(ids).flatten(0, 1), labels.flatten(), reduction="sum")
        loss = total / self.count(labels)
        self.scaled(loss).backward()
        return loss.detach()

    def count(self, labels):
        return (self.batch["labels"][:, 1:] != -100).sum()

    def scaled(self, loss):
        return loss * self.ranks  # since DDP averages

    def update(self):
        self.optimizer.step()

    def log(self, loss):
        dist.all_reduce(loss, group=self.shard.group)
        return loss


def shifted(labels):
    return F.pad(labels[:, 1:], (0, 1), value=-100)


def declared(kind, **keywords):
    """Declare a subclass of ``Step`` as a trainer."""
    keywords = {"mesh_dims": {"dp", "sp"}, "supports": {"accumulation"}, "name": kind.__name__} | keywords

    @conformance.trainer(**keywords)
    def step(model, batch, shard, micro_batches=1):
        return kind(model, batch, shard, micro_batches).run()

    return step


plain = declared(Step, mesh_dims={"dp"})
against_itself = declared(Step, reference="self", name="against_itself")
on_one_rank = declared(Step, mesh_dims=set(), name="on_one_rank")


@declared
class with_a_closure(Step):
    """As Lightning does: the gradients are computed inside ``optimizer.step``."""

    def run(self):
        torch.optim.SGD(self.model.parameters(), lr=0.1).step(super().run)
        self.model.zero_grad()

    def update(self):
        pass


@declared
class with_two_optimizers(Step):
    def update(self):
        *body, head = self.model.parameters()
        for parameters in (body, [head]):
            optimizer = torch.optim.AdamW(parameters)
            optimizer.step()
            optimizer.zero_grad()


@declared
class with_no_optimizer(Step):
    def update(self):
        pass


@declared
class with_clipping_at_1(Step):
    def update(self):
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        super().update()


@declared
class with_a_fused_loss_scaler(Step):
    def make_optimizer(self):
        self.scaler = torch.amp.GradScaler(self.shard.device.type)
        return torch.optim.AdamW(self.model.parameters(), fused=True)

    def scaled(self, loss):
        return self.scaler.scale(super().scaled(loss))

    def update(self):
        self.scaler.step(self.optimizer)


@declared
class with_flat_parameters(Step):
    def run(self):
        return super().run(), self.gradients

    def update(self):
        self.gradients = {f"module.{name}": each.grad for name, each in self.model.named_parameters()}
        self.model.zero_grad()
        torch.optim.SGD([torch.zeros(9, requires_grad=True)], lr=0.1).step()


@declared
class that_seeds_and_rounds_its_log(Step):
    def log(self, loss):
        torch.manual_seed(42)
        return round(super().log(loss).item(), 4)
