"""Log-probabilities and entropy of a linear layer's output, as policy-gradient training needs them."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from impls import first_order, groups, linear_autograd, shard, stats
from impls.options import Options, check_integer


class FusedLinearForPPOFunction(torch.autograd.Function):
    """``apply(hidden_states, vocab_weights, input_ids, temperature=1.0, chunk_size=512)``; see the module."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden_states: Tensor,
        vocab_weights: Tensor,
        input_ids: Tensor,
        temperature: float | Tensor = 1.0,
        chunk_size: int = 512,
        group: ProcessGroup | None = None,
        vocab_start: int | None = None,
        vocab_size: int | None = None,
        backend: str = "auto",
    ) -> tuple[Tensor, Tensor]:
        hidden, weight, ranks = hidden_states, vocab_weights, groups.explicit(group)
        options = Options(ignore_index=None, vocab_size=vocab_size, temperature=temperature, backend=backend)
        linear_autograd.check_head(hidden, weight, None, input_ids, chunk_size)
        check_integer("vocab_start", vocab_start)
        options.check(hidden, None if ranks else len(weight))
        if isinstance(temperature, Tensor) and temperature.requires_grad:
            raise ValueError("temperature requires a gradient, but the loss gives it none: detach it")

        start = groups.shard_start(ranks, len(weight), vocab_start)
        mine = shard.describe(input_ids.flatten(), options, ranks, start, len(weight), moment=True)
        rows, classes = linear_autograd.forward(ctx, hidden, weight, None, mine, chunk_size, hidden.is_cpu)
        loss, entropy = mine.loss(rows, classes), stats.entropy(rows)
        linear_autograd.save(ctx, hidden, weight, None, mine, rows.peak, -mine.slopes(loss), mine.slopes(entropy))
        # Compiled by torch 2.11, a result that is also an intermediate, as after an idle cast, gets no gradient.
        shape = input_ids.shape
        return -loss.value.view(shape).to(hidden.dtype), entropy.value.view(shape).to(hidden.dtype, copy=True)

    @staticmethod
    @first_order.backward
    def backward(
        ctx: Any, saved: tuple[Any, ...], to_log_probs: Tensor, to_entropy: Tensor
    ) -> tuple[Tensor | None, ...]:
        needs = [*ctx.needs_input_grad[:2], False]
        to_hidden, to_weight, _ = linear_autograd.backward(ctx, saved, needs, to_log_probs, to_entropy)
        return to_hidden, to_weight, *[None] * (len(ctx.needs_input_grad) - 2)


class FusedLinearForPPO(torch.nn.Module):
    """The targets' log-probabilities and the entropy of ``hidden_states @ vocab_weights.T / temperature``.

    Only ``chunk_size`` rows of logits exist at a time, and backward recomputes them. With a ``group``, the
    weight holds this rank's classes: forward then has one all-gather, and backward one all-reduce of the
    hidden gradient. The keywords are those of ``vocab_parallel_cross_entropy``.
    """

    def __init__(
        self,
        chunk_size: int = 512,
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
