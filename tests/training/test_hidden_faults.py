"""Faults that something harmless could hide: a weight of 0, or a side effect that ``--fail-on`` tolerates."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import conformance
from conformance.training.declared.model import WIDTH, TinyModel
from tests.corpus.steps.correct import Step, declared
from tests.marks import slow

TWO = {"level": "quick", "world_sizes": 2}


def failures(report):
    return {(each.check, each.severity) for each in report.failures}


class WithLoRA(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.base = TinyModel(vocab_size).requires_grad_(False)
        self.a, self.b = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, vocab_size, bias=False)
        nn.init.zeros_(self.b.weight)

    def forward(self, ids):
        hidden = self.base(ids, hidden=True)
        return self.base.head(hidden) + self.b(self.a(hidden))


class NeverSyncsA(Step):
    def wrap(self):
        nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(self.model, ["a.weight"])
        return super().wrap()


class LeavesAOut(Step):
    def make_optimizer(self):
        return torch.optim.SGD(self.model.b.parameters(), lr=0.1)


@pytest.mark.parametrize("reference", ["next_token", slow("self")])
@pytest.mark.parametrize("kind", [Step, NeverSyncsA, LeavesAOut])
def test_a_lora_whose_b_is_0_has_its_a_judged(kind, reference):
    report = conformance.check(declared(kind, model=WithLoRA, reference=reference), k="fp32-dp2_prompts", **TWO)
    assert report.exit_code == (kind is not Step), str(report)
    assert all("a.weight" in each.message for each in report.failures)


SIDE_EFFECTS = {"dtype": lambda: torch.set_default_dtype(torch.float64), "group": dist.destroy_process_group}


def with_a_side_effect(name, factor, kind=Step):
    """A step that is right, and has no side effect, on one rank."""

    class Leaky(kind):
        def scaled(self, loss):
            return super().scaled(loss) * (factor if self.ranks > 1 else 1)

        def run(self):
            loss = super().run()
            if self.ranks > 1:
                SIDE_EFFECTS[name]()
            return loss

    k = "w1-fp32-even or fp32-dp2_even"
    return conformance.check(declared(Leaky), level="quick", world_sizes=[1, 2], k=k, fail_on="wrong")


@pytest.mark.parametrize(("name", "factor"), [("dtype", 0.5), slow("dtype", 1), slow("group", 0.5), slow("group", 1)])
def test_a_step_with_a_side_effect_has_its_gradient_judged(name, factor):
    report = with_a_side_effect(name, factor)
    assert (report.exit_code, failures(report)) == ((0, set()) if factor == 1 else (1, {("gradient", "wrong")}))
    assert [each.check for each in report.tolerated] == ["completes"]


class Sharded(Step):
    def wrap(self):
        return fully_shard(self.model, mesh=self.dp)


@pytest.mark.slow
def test_a_side_effect_does_not_hide_a_sharded_gradient():
    assert failures(with_a_side_effect("dtype", 0.5, Sharded)) == {("gradient", "wrong")}
