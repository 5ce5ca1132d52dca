"""Scripts that train another model than ``Script``.

``FAULTS`` has the check that each fault must fail, with words of its message.
"""

import copy

import torch
from torch import nn

from tests.corpus.runs import correct
from tests.corpus.runs.script import Script

FAULTS = {}


def fails(check, words, options=""):
    def register(script):
        FAULTS[script.__name__] = check, words, options
        return script

    return register


# The gradient


@fails("gradient", "a mean of means: each micro-batch divides by its own count")
class MeanOfMeans(correct.DDP):
    def loss(self, ids, labels, count):
        return super().loss(ids, labels, (labels != -100).sum() * self.micro_batches)


@fails("gradient", "a mean of means: each rank divides by its own count")
class MeanOfRanks(correct.FSDP):
    micro_batches, loss = 1, lambda self, ids, labels, count: Script.loss(self, ids, labels, (labels != -100).sum())


@fails("gradient", "every gradient is 0.5 times the reference's, and the candidate has 2 ranks")
class HalfBehindTheClip(correct.DDP):
    micro_batches = 1

    def loss(self, ids, labels, count):
        return super().loss(ids, labels, count * 2)


@fails("gradient", "the clip's norm or threshold differs")
class NormOfOneStage(correct.Pipeline):
    clip = Script.clip


@fails("gradient", "the clip's norm or threshold differs")
class NormCountsReplicasTwice(correct.TensorParallel):
    def norm(self, gradient):
        return super().norm(gradient) * (1 if hasattr(gradient, "full_tensor") else 2**0.5)


@fails("gradient", "the optimizer gets a norm of 100, and the reference's 50", "max_norm=50")
class ThresholdNeverReached(Script):
    def clip(self):
        nn.utils.clip_grad_norm_(self.parameters, 2 * self.max_norm)


@fails("gradient", "have different gradients of layers.1.norm2.weight, whose mean is right")
class NormNotSynced(correct.ByHand):
    def sync(self):
        self.average(each for each in self.parameters if each is not self.model.layers["1"].norm2.weight)


@fails("gradient", "have different gradients of layers.", "lora=True")
class LoraANotSynced(correct.ByHand):
    def sync(self):
        self.average(each for name, each in self.model.named_parameters() if ".a." not in name)


@fails("gradient", "tied in the reference, and two parameters here", "tied=True")
class Untied(Script):
    def wrap(self, model):
        model.head.weight = nn.Parameter(model.head.weight.detach().clone())
        return model


@fails("gradient", "have different gradients of embedding.weight, whose sum is right", "tied=True")
class TiedStagesNotSummed(correct.PipelineByHand):
    def sync_tied(self):
        pass


@fails("gradient", "no optimizer steps head.weight")
class HeadInNoOptimizer(Script):
    def make_optimizers(self, parameters):
        return super().make_optimizers(parameters[:-1])

    def zero_grad(self):
        self.model.zero_grad()


@fails("gradient", "left over from the step before")
class NoZeroGrad(correct.FSDP):
    def zero_grad(self):
        pass


@fails("gradient", "all 2 ranks got the same rows, and 4 of the reference's 8 rows reach no rank")
class SameRows(correct.DDP):
    data_ranks = 0, 2


@fails("gradient", "rows were dropped: 2 of the reference's 8")
class DropsAMicroBatch(correct.Accumulation):
    def parts(self, step):
        return list(super().parts(step))[:-1]


@fails("gradient", "rows of an earlier step are repeated")
class DataStartsOver(Script):
    def batch(self, step):
        return super().batch(step % 3)


@fails("gradient", "NaN")
class NotFinite(Script):
    def loss(self, ids, labels, count):
        return super().loss(ids, labels, count * 0)


@fails("gradient", "dropout is off, and the reference's [0.1]", "dropout=0.1")
class StaysInEvalMode(Script):
    def backward(self, step):
        self.model.train(step < 2)
        super().backward(step)


@fails("gradient", "dropout is off, and the reference's [0.1]", "dropout=0.1")
class NeverInTrainMode(Script):
    def wrap(self, model):
        self.copy = copy.deepcopy(model)  # which stays in train mode
        return model

    def backward(self, step):
        self.model.eval()
        super().backward(step)


@fails("gradient", "would run the forward again with other masks", "dropout=0.1")
class CheckpointRedrawsDropout(correct.Checkpointing):
    keeps_random_state = False


@fails("gradient", "Only the gradient of gate", "dtype=bf16 gate=1e-5")
class TinyGradientLost(Script):
    def wrap(self, model):
        model.gate.register_hook(torch.zeros_like)
        return model


@fails("gradient", "first differs at the output of layers.1.mlp.2")
class OneLayerInBf16(Script):
    def wrap(self, model):
        model.layers["1"].mlp[2].register_forward_hook(lambda module, inputs, output: output.bfloat16().float())
        return model


@fails("gradient", "of its norm", "dtype=fp16")
class ClipsBeforeUnscaling(Script):
    def update(self):
        self.clip()
        self.scaler.step(self.optimizers[0])
        self.scaler.update()
        self.schedule.step()


@fails("gradient", "every gradient is 0.5 times")
class ShortWindowInOneStep(Script):
    def backward(self, step):
        self.divisor = 2 if step == 1 else 1
        super().backward(step)

    def loss(self, ids, labels, count):
        return super().loss(ids, labels, count * getattr(self, "divisor", 1))


# The update


@fails("update", "its learning rate is 0.005 where the reference's is 0.0025")
class ScheduleStepsTwice(Script):
    def update(self):
        super().update()
        self.schedule.step()


@fails("update", "its weight_decay is 0.01 where the reference's is 0.1")
class DefaultWeightDecay(Script):
    def make_optimizers(self, parameters):
        return [torch.optim.AdamW(parameters, lr=1e-2)]


@fails("update", "its weight_decay of embedding.weight is 0 where the reference's is 0.1", "rate=1e-6")
class NoWeightDecayAtALowRate(Script):
    def make_optimizers(self, parameters):
        return [torch.optim.AdamW(parameters, lr=self.rate, weight_decay=0)]


@fails("update", "given the same gradient, the update of", "muon=1")
class MuonOnShards(correct.FSDP):
    def make_optimizers(self, parameters):
        from torch.optim import _muon

        def on_the_shard(matrix, *settings):
            shard = whole(matrix.to_local(), *settings)
            return matrix.from_local(
                shard, matrix.device_mesh, matrix.placements, shape=matrix.shape, stride=matrix.stride()
            )

        whole, _muon._zeropower_via_newtonschulz = _muon._zeropower_via_newtonschulz, on_the_shard
        return super().make_optimizers(parameters)


@fails("update", "its learning rate is 0.00525 where the reference's is 0.005", "muon=1")
class MuonRateOffByAFewPercent(Script):
    def make_optimizers(self, parameters):
        self.muon *= 1.05
        return super().make_optimizers(parameters)


@fails("update", "the weights change after the optimizer's step")
class ShrinksAfterTheStep(Script):
    def zero_grad(self):
        self.model.head.weight.data.mul_(0.999)
        super().zero_grad()


@fails("update", "it keeps")
class WeightsInBf16(Script):
    weights = "bf16"


@fails("agreement", "after the step, ranks 0 and 1 hold copies")
class RateDiffersByRank(correct.DDP):
    def make_optimizers(self, parameters):
        return [torch.optim.AdamW(parameters, lr=1e-2 * (1 + self.rank), weight_decay=0.1)]


@fails("agreement", "at the start, ranks 0 and 1 hold copies")
class NoBroadcast(correct.ByHand):
    def wrap(self, model):
        torch.manual_seed(self.rank)
        nn.init.normal_(model.head.weight, std=0.1)
        return model


@fails("agreement", "after the step")
class ShardsNotBroadcast(correct.ShardedOptimizerByHand):
    update = Script.update


@fails("logged", "match 1 of")
class EvaluationCountsPadding(Script):
    @torch.no_grad()
    def evaluate(self):
        ids, labels = self.batch(1000)
        self.say(f"evaluation {self.loss(ids, labels, labels.numel()):.6f}")


@fails("completes", "it takes 4 step(s), and the reference more than 5 step(s)")
class EndsEarly(Script):
    steps = 4


@fails("completes", "ZeroDivisionError: <b>on rank 1</b>")
class Raises(correct.DDP):
    def backward(self, step):
        if step == 2 and self.rank:
            raise ZeroDivisionError("<b>on rank 1</b>")
        super().backward(step)


@fails("completes", "rank 0 takes step 3, and rank 1 does not")
class OneRankSkipsItsSteps(correct.DDP):
    steps = 4

    def backward(self, step):
        self.is_skipping = step >= 2 and self.rank
        super().backward(step)

    def update(self):
        if not self.is_skipping:
            super().update()


# For a second job, after one that stopped


class ForgetsOptimizer(Script):
    def restore(self, saved):
        super().restore(saved)
        self.optimizers[0].state.clear()


class ForgetsHead(Script):
    def restore(self, saved):
        super().restore(saved)
        self.model.head.reset_parameters()


# In one place


class Planted(Script):
    """Scales one module's result, or the gradient of its input or of its result."""

    where, how = "", ""

    def wrap(self, model):
        def scale_gradient(tensor):
            tensor.register_hook(lambda gradient: gradient * 0.8) if tensor.requires_grad else None

        module = model.get_submodule(self.where)
        if self.how == "forward":
            module.register_forward_hook(lambda module, inputs, output: output * 0.8)
        elif self.how == "input":
            module.register_forward_pre_hook(lambda module, inputs: scale_gradient(inputs[0]))
        elif self.how == "output":
            module.register_forward_hook(lambda module, inputs, output: scale_gradient(output))
        else:
            module.weight.register_hook(lambda gradient: gradient * 0.8)
        return model


class PlantedInAPipeline(correct.Pipeline):
    def wrap(self, model):
        return super().wrap(Planted.wrap(self, model))
