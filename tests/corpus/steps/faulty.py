"""Faulty training steps. Each has one fault, and names a case that shows it and the words that must describe it."""

import contextlib
import copy
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

from tests.corpus.steps.correct import Step, declared, shifted


@dataclass(frozen=True)
class Shown:
    case: str
    check: str
    words: str


SHOWN = {}


def faulty(case, words, check="gradient", **keywords):
    def declare(kind):
        SHOWN[kind.__name__] = Shown(f"trainer-{case}", check, words)
        return declared(kind, **keywords)

    return declare


@faulty("w2-fp32-dp2_prompts", "every gradient is 0.5 times the reference's, and the step has 2 dp ranks")
class forgets_that_ddp_averages(Step):
    def scaled(self, loss):
        return loss


@faulty("w1-bf16-micro2_prompts", "times the reference's, and the step has 2 micro-batches")
class divides_by_the_micro_batches_too(Step):
    def scaled(self, loss):
        return super().scaled(loss) / self.micro_batches


class MeanOfMicroBatchMeans(Step):
    def count(self, labels):
        count = (labels != -100).sum()
        dist.all_reduce(count, group=self.shard.group)
        return count.clamp(min=1) * self.micro_batches


@faulty("w2-fp32-dp2_micro2_prompts", "a mean of means: each micro-batch of all ranks together divides")
class takes_a_mean_of_micro_batch_means(MeanOfMicroBatchMeans):
    pass


@faulty("w1-fp32-micro2_first_row", "in this batch, only the first row has anything to learn")
class takes_a_mean_of_means_with_one_empty(MeanOfMicroBatchMeans):
    """Its gradient is also half of the right one, which is not the fault."""


@faulty("w2-fp32-dp2_micro2_prompts", "a mean of means: each micro-batch", reference="self")
class takes_a_mean_of_means_against_itself(MeanOfMicroBatchMeans):
    pass


@faulty("w2-bf16-dp2_prompts", "a mean of means: each rank divides by its own count")
class takes_a_mean_of_rank_means(Step):
    def count(self, labels):
        return (self.own_labels() != -100).sum().clamp(min=1) * self.ranks


@faulty("w2-fp32-dp2_first_rank_idle", "the gradient is not finite")
class divides_by_a_count_of_0(Step):
    def micro_batch(self, wrapped, ids, labels):
        losses = nn.functional.cross_entropy(wrapped(ids).transpose(1, 2), labels.clamp(min=0), reduction="none")
        kept = labels != -100
        loss = (losses * kept).sum() / kept.sum() * kept.sum() / self.count(labels)
        self.scaled(loss).backward()
        return loss.detach()


@faulty("w2-fp32-dp2_prompts", "whose mean is right; sync it before the step")
class never_syncs(Step):
    def syncing(self, wrapped, is_last):
        return wrapped.no_sync()


@faulty("w2-fp32-dp2_prompts", "never waits for the collective", "collectives")
class does_not_wait_for_its_all_reduce(Step):
    def syncing(self, wrapped, is_last):
        return wrapped.no_sync()

    def update(self):
        for gradient in (each.grad for each in self.model.parameters() if each.grad is not None):
            dist.all_reduce(gradient.div_(self.ranks), group=self.shard.group, async_op=True)
        super().update()


@faulty("w2-fp32-dp2_micro2_prompts", "only the last micro-batch counts")
class clears_the_gradients_at_each_micro_batch(Step):
    def micro_batch(self, *given):
        self.optimizer.zero_grad()
        return super().micro_batch(*given)


@faulty("w2-fp32-sp2_prompts", "the token at each edge between sp ranks is lost")
class shifts_after_splitting(Step):
    def own_labels(self):
        return shifted(self.own(self.batch["labels"]))


@faulty("w2-fp32-dp2_prompts", "divided by a count of the labels before the shift")
class counts_before_the_shift(Step):
    def count(self, labels):
        return (self.batch["labels"] != -100).sum()


@faulty("w2-fp32-dp2_prompts", "prompts are trained on")
class masks_only_the_padding(Step):
    def run(self):
        self.batch["labels"] = self.batch["input_ids"].masked_fill(self.batch["attention_mask"] == 0, -100)
        return super().run()


@faulty("w2-fp32-dp2_prompts", "a gradient of norm 0.01, where max_norm is 1", max_norm=1)
class clips_hard(Step):
    def update(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.01)
        super().update()


@faulty("w2-fp32-dp2_tied", "embed.weight is tied in the reference, and two parameters here")
class unties_the_weights(Step):
    def wrap(self):
        self.model.head.weight = nn.Parameter(self.model.head.weight.detach().clone())
        return super().wrap()


@faulty("w2-fp32-dp2_frozen", "the reference does not train embed.weight")
class thaws_everything(Step):
    def wrap(self):
        self.model.requires_grad_(True)
        return super().wrap()


@faulty("w2-fp32-dp2_prompts", "no optimizer steps norm.weight, up.bias")
class leaves_vectors_out_of_the_optimizer(Step):
    def make_optimizer(self):
        return torch.optim.SGD([each for each in self.model.parameters() if each.ndim > 1], lr=0.1)


@faulty("w2-fp32-dp2_prompts", "head.weight is wrong\nthere the gradient is 2 times the reference's")
class reduces_the_head_again(Step):
    def update(self):
        dist.all_reduce(self.model.head.weight.grad, group=self.shard.group)
        super().update()


@faulty("w2-fp32-dp2_last_rank_idle", "rank 1 returned at correct.py", "completes")
class leaves_when_it_has_nothing_to_learn(Step):
    def run(self):
        wrapped, labels = self.wrap(), self.own_labels()
        if (labels == -100).all():
            return None
        self.micro_batch(wrapped, self.own(self.batch["input_ids"]), labels)


@faulty("w2-fp32-dp2_last_rank_idle", "rank 0 steps its optimizer and rank 1 does not", "agreement")
class skips_the_update_with_nothing_to_learn(Step):
    def update(self):
        if (self.own_labels() != -100).any():
            super().update()


@faulty("w2-fp32-dp2_prompts", "each rank returns its own part of the loss, and their sum is right", "loss")
class logs_its_own_share(Step):
    def log(self, loss):
        return loss


@faulty("w2-fp32-dp2_prompts", "and none of the model's parameters")
class trains_a_copy(Step):
    def wrap(self):
        self.model = copy.deepcopy(self.model)
        return super().wrap()


@faulty("w2-fp32-dp2_prompts", "the optimizer stepped with no gradient")
class clears_the_gradients_before_the_update(Step):
    def update(self):
        self.optimizer.zero_grad()
        super().update()


@faulty("w2-fp32-dp2_prompts", "on one rank with one micro-batch: no torch.optim.Optimizer stepped", reference="self")
class does_nothing(Step):
    def run(self):
        pass


@faulty("w2-fp32-dp2_prompts", "declare dtypes={'bf16'}")
class computes_in_bf16_unannounced(Step):
    def syncing(self, wrapped, is_last):
        stack = contextlib.ExitStack()
        stack.enter_context(torch.autocast("cpu", torch.bfloat16))
        return stack
