"""Plain, correct losses in small steps. A faulty or differently styled loss overrides a step or two."""

import torch

import conformance

# The defaults of the conventions that these losses read.
USUAL = {"divergence": "forward_kl", "teacher": "logits", "temperature_scale": "none", "teacher_temperature": "here"}
USUAL |= {"top_k": "raw", "class_sum": "whole", "hidden_grad": "summed"}
USUAL |= {"shift": "done", "order": "contiguous", "target": "local", "result": "local", "combine": "same"}


class Reference:
    """An instance is one call. ``forward`` gives the results and what to save, and ``backward`` the gradients."""

    declaration = None

    @classmethod
    def adapter(cls, name=None, conventions=None, **declaration):
        declaration = cls.declaration | declaration
        declaration["conventions"] = declaration.get("conventions", {}) | (conventions or {})
        follows = USUAL | declaration["conventions"]

        def loss(*arguments, **options):
            *tensors, shard = arguments
            call = cls(shard, **options)
            call.follows = follows
            return call(*tensors)

        loss.__module__ = cls.__module__
        return conformance.adapter(name=name or cls.__name__, **declaration)(loss)

    def differentiably(self, *tensors):
        return _ByHand.apply(self, *tensors)

    def save(self, ctx, tensors):
        ctx.save_for_backward(*tensors)

    def saved(self, ctx):
        return ctx.saved_tensors


class _ByHand(torch.autograd.Function):
    @staticmethod
    def forward(ctx, call, *tensors):
        results, saved = call.forward(*tensors)
        ctx.call = call
        call.save(ctx, saved)
        return results

    @staticmethod
    def backward(ctx, *upstream):
        gradients = ctx.call.backward(*upstream, *ctx.call.saved(ctx))
        return None, *(gradients if isinstance(gradients, tuple) else [gradients])


def working_dtype(tensor):
    return torch.promote_types(tensor.dtype, torch.float32)
