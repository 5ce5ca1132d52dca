"""A fused loss or a distillation loss in the batch layout."""

import torch

from tests.corpus.losses.faulty.registry import fails
from tests.corpus.losses.reference.batch import DistilledBatch, FusedBatch, FusedDistilledBatch, _SummedGradient
from tests.corpus.losses.reference.distillation import Distillation


@fails("gradient")
class fused_batch_leaves_the_hidden_gradient_partial(FusedBatch):
    def hidden(self, hidden):
        return hidden


@fails("gradient")
class fused_batch_sums_the_hidden_gradient_over_all_ranks(FusedBatch):
    def hidden(self, hidden):
        return _SummedGradient.apply(hidden, self.shard.group)


@fails("gradient")
class fused_batch_sums_the_weight_gradient_that_the_trainer_sums_again(FusedBatch):
    def weight(self, weight):
        return _SummedGradient.apply(weight, self.shard.mesh.get_group("sp"))


@fails("gradient", conventions={"combine": "mean"})
class fused_batch_suits_only_the_hidden_gradient_to_ddp(FusedBatch):
    def weight(self, weight):
        return weight.detach() + (weight - weight.detach()) / self.replicas()


@fails("loss")
class fused_batch_loses_the_boundary_token(FusedBatch):
    def labels(self, target):
        return super().labels(target).index_fill(1, self.steps.new_tensor([len(self.steps) - 1]), self.ignore_index)


class _MeanOfMeans:
    def count(self):
        return self.local_count().clamp(min=1) * self.replicas() if self.num_tokens is None else self.num_tokens


@fails("loss")
class fused_batch_takes_a_mean_of_means(_MeanOfMeans, FusedBatch):
    pass


@fails("loss")
class distilled_batch_takes_a_mean_of_means(_MeanOfMeans, DistilledBatch):
    pass


@fails("loss")
class distilled_batch_ignores_num_tokens(DistilledBatch):
    def count(self):
        return self.global_count()


@fails("loss")
class distilled_batch_counts_masked_tokens(DistilledBatch):
    def local_count(self):
        return torch.ones_like(self.kept).sum()


@fails("gradient")
class fused_distilled_batch_leaves_the_hidden_gradient_partial(FusedDistilledBatch):
    def hidden(self, hidden):
        return hidden


@fails("loss", supports={"softcap"})
class distillation_caps_only_the_student(Distillation):
    def capped_teacher(self, logits):
        return logits


@fails("loss", supports={"softcap", "temperature"})
class distillation_caps_before_the_temperature(Distillation):
    def capped(self, logits, temperature):
        return super().capped(logits, 1)
