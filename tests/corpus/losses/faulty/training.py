"""A training loop."""

import torch

from tests.corpus.losses.faulty.registry import fails
from tests.corpus.losses.reference import working_dtype
from tests.corpus.losses.reference.linear import Linear
from tests.corpus.losses.reference.vocab import Vocab

KEPT = []


@fails("training")
class linear_weight_is_cached(Linear):
    def __call__(self, hidden, weight, target):
        if not hasattr(weight, "wide_copy"):
            weight.wide_copy = weight.detach().to(working_dtype(weight), copy=True)
        self.copy = weight.wide_copy
        return super().__call__(hidden, weight, target)

    def widened(self, hidden, weight, bias):
        return super().widened(hidden, self.copy, bias)


@fails("training")
class linear_weight_is_cached_by_its_version(Linear):
    def __call__(self, hidden, weight, target):
        if getattr(weight, "wide_copy", [None])[0] != weight._version:
            weight.wide_copy = weight._version, weight.detach().to(working_dtype(weight), copy=True)
        self.copy = weight.wide_copy[1]
        return super().__call__(hidden, weight, target)

    def widened(self, hidden, weight, bias):
        return super().widened(hidden, self.copy, bias)


@fails("training")
class mask_is_cached_on_the_target(Vocab):
    def __call__(self, logits, target):
        if not hasattr(target, "ids"):
            target.ids = target.clone()
        return super().__call__(logits, target.ids)


@fails("training")
class linear_backward_clears_the_weights_gradient(Linear):
    def __call__(self, hidden, weight, target):
        self.parameter = weight
        return super().__call__(hidden, weight, target)

    def backward(self, *given):
        if self.parameter.is_leaf:
            self.parameter.grad = None
        return super().backward(*given)


@fails("training")
class saved_tensors_are_unpacked_twice(Vocab):
    def saved(self, ctx):
        return (*ctx.saved_tensors[:1], *ctx.saved_tensors[1:])


@fails("training")
class a_list_keeps_a_view_of_each_gradient(Vocab):
    def backward(self, *given):
        gradient = super().backward(*given)
        KEPT.append(gradient.flatten()[:1])
        return gradient


@fails("training")
class a_running_loss_keeps_each_graph(Vocab):
    def reduce(self, losses):
        KEPT.append(losses.sum())
        return super().reduce(losses)


@fails("training")
class evaluation_keeps_what_it_saves(Vocab):
    def save(self, ctx, tensors):
        if not self.learns:
            KEPT.append(tensors)
        super().save(ctx, tensors)

    def __call__(self, logits, target):
        self.learns = torch.is_grad_enabled()
        return super().__call__(logits, target)


@fails("reuse")
class target_is_kept_as_an_attribute(Vocab):
    def backward(self, upstream, softmax, wanted, *rest):
        return super().backward(upstream, softmax, self.wanted(), *rest)
