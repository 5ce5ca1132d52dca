"""Log-probabilities and entropy of a linear layer's output, as policy-gradient training needs them."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from impls import first_order, groups, linear_autograd
from impls.kernels.interface import ENTROPY, LOSS, Upstream, working_dtype
from impls.options import check_integer, checked, class_ids


class FusedLinearForPPOFunction(torch.autograd.Function):
    """``apply(hidden_states, vocab_weights, input_ids, temperature=1.0, chunk_size=512)``; see the module."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden_states: Tensor,
        vocab_weights: Tensor,
        input_ids: Tensor,
        temperature: float | Tensor = 1.0,
        chunk_size: int | None = 512,
        group: ProcessGroup | None = None,
        vocab_start: int | None = None,
        vocab_size: int | None = None,
        backend: str = "auto",
    ) -> tuple[Tensor, Tensor]:
        hidden, weight, ranks = hidden_states, vocab_weights, groups.explicit(group)
        linear_autograd.check_linear(hidden, weight, None, input_ids, chunk_size)
        width = weight.shape[0]
        options = checked(
            hidden,
            None if ranks else width,
            vocab_start=groups.shard_start(ranks, width, vocab_start),
            vocab_size=vocab_size,
            temperature=temperature,
            backend=backend,
            with_entropy=True,
        )
        if isinstance(temperature, Tensor) and temperature.requires_grad:
            raise ValueError("temperature requires a gradient, but the loss gives it none: detach it")

        ids, chunk_size = class_ids(input_ids), linear_autograd.chunk_size_for(hidden, chunk_size)
        results = linear_autograd.token_results(ctx, hidden, weight, None, ids, ranks, chunk_size, options)
        ctx.save_for_backward(hidden, weight, results)
        ctx.needs = [*ctx.needs_input_grad[:2], False]
        # Compiled by torch 2.11, a result that is also an intermediate, as after an idle cast, gets no gradient.
        return -results[..., LOSS].to(hidden.dtype), results[..., ENTROPY].to(hidden.dtype, copy=True)

    @staticmethod
    @first_order.backward
    def backward(
        ctx: Any, saved: tuple[Any, ...], to_log_probs: Tensor, to_entropy: Tensor
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, results = saved
        work = working_dtype(hidden.dtype)
        upstream = Upstream(-to_log_probs.flatten().to(work), to_entropy.flatten().to(work))
        gradients = linear_autograd.recomputed_gradients(ctx, (hidden, weight, None), ctx.needs, results, upstream)
        return *gradients[:2], *[None] * (len(ctx.needs_input_grad) - 2)


class FusedLinearForPPO(torch.nn.Module):
    """The targets' log-probabilities and the entropy of ``hidden_states @ vocab_weights.T / temperature``.

    Only ``chunk_size`` rows of logits exist at a time, and backward recomputes them. With a ``group``, the
    weight holds this rank's classes: forward then has one all-gather, and backward one all-reduce of the
    hidden gradient. A ``chunk_size`` of None is the default of ``linear_cross_entropy``. The keywords are those of
    ``vocab_parallel_cross_entropy``.
    """

    def __init__(
        self,
        chunk_size: int | None = 512,
        group: ProcessGroup | None = None,
        *,
        vocab_start: int | None = None,
        vocab_size: int | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        check_integer("chunk_size", chunk_size, least=1)
        self.chunk_size, self.group = chunk_size, group
        self.vocab_start, self.vocab_size, self.backend = vocab_start, vocab_size, backend

    def forward(
        self, hidden_states: Tensor, vocab_weights: Tensor, input_ids: Tensor, temperature: float | Tensor = 1.0
    ) -> tuple[Tensor, Tensor]:
        """``[..., D]``, ``[width, D]`` and ``[...]`` to ``(log_probs, entropy)``, each ``[...]`` in the input's dtype.

        ``temperature`` is a number, or a tensor with one for each token. No class id is ignored.
        """
        settings = (self.chunk_size, self.group, self.vocab_start, self.vocab_size, self.backend)
        return FusedLinearForPPOFunction.apply(hidden_states, vocab_weights, input_ids, temperature, *settings)
