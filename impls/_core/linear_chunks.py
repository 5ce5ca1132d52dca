"""A fused cross-entropy in a *single pass*: each chunk of tokens gives its logits, its loss and its gradients at once.

The loop is a custom op, so that ``torch.compile`` leaves it as it is. ``results`` is fp64 ``[tokens, RESULTS]``: each
token's loss, and what a gradient needs to know of its softmax. ``needs`` says which of the hidden states, the weight
and the bias get a gradient.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from impls import kernels
from impls._core import products
from impls._core.arguments import LinearInputs
from impls._core.linear_agreement import all_gather_chunk
from impls._core.linear_schedule import Schedule
from impls.kernels.interface import Upstream, working_dtype
from impls.kernels.library import Op
from impls.kernels.options import Options, for_tokens


@Op
def linear_single_pass(
    inputs: LinearInputs, target: Tensor, needs: list[bool], schedule: Schedule, options: Options
) -> list[Tensor]:
    """Return ``results``, and then the summed loss's three gradients times ``schedule.gradient_scale``.

    A chunk's gradient needs its softmax over the whole vocabulary, so with a group each chunk has an all-gather.
    """
    linear, results = ChunkedLinear(inputs, schedule.dtype, schedule.chunk_size, needs), kernels.empty_results(target)
    upstream = upstream_of_a_sum(results, schedule)
    for chunk in linear.chunks(options):
        chunk_target, chunk_results = target[chunk.tokens], results[chunk.tokens]
        message = kernels.empty_message(chunk_target)
        kernels.write_statistics(chunk.logits, None, chunk_target, len(inputs.weight), chunk.options, message)
        messages = all_gather_chunk(message, chunk.tokens, len(target), schedule, chunk.options)
        kernels.write_results(messages, chunk_target, chunk.options, chunk_results)
        if any(needs):
            kernels.write_gradient(chunk.logits, None, chunk_results, upstream, chunk.options, chunk.grad_logits)
            linear.backpropagate(chunk)
    return [results, *linear.gradients]


@linear_single_pass.register_fake
def _(inputs: LinearInputs, target: Tensor, needs: list[bool], schedule: Schedule, options: Options) -> list[Tensor]:
    return [kernels.empty_results(target), *products.empty_gradients(inputs, needs)]


def upstream_of_a_sum(results: Tensor, schedule: Schedule) -> Upstream:
    """Return the upstream gradient of a sum of the tokens' losses that is scaled by ``schedule.gradient_scale``."""
    one = results.new_ones((), dtype=working_dtype(schedule.dtype))
    return Upstream(one, factor=results.new_full((), schedule.gradient_scale))


class Chunk(NamedTuple):
    tokens: slice
    hidden: Tensor  # [chunk, D], in the dtype that is multiplied
    logits: Tensor  # [chunk, width]; the next chunk overwrites them
    grad_logits: Tensor  # [chunk, width], for the caller to fill; it may be the logits' own memory
    options: Options  # those of these tokens


class ChunkedLinear:
    """Compute ``hidden[tokens, D] @ weight.T + bias`` and its gradients by chunks, summing in fp32 or better.

    ``dtype`` is the one in which ``F.linear`` would multiply. On a GPU, 16-bit inputs stay so for the tensor cores,
    which return fp32. A CPU widens them first.
    """

    def __init__(
        self, inputs: LinearInputs, dtype: torch.dtype, chunk_size: int, needs: Sequence[bool] = (False, False, False)
    ) -> None:
        products.check_inputs(inputs)
        hidden, weight, bias = inputs
        sum_dtype, input_dtype = working_dtype(dtype), products.operand_dtype(hidden, dtype)
        self._hidden, self._weight, self._bias = hidden, weight.to(input_dtype), bias
        self._chunk_size, self._needs = chunk_size, needs
        rows = min(len(hidden), chunk_size)
        self._logits = self._grad_logits = products.buffer(hidden, rows, len(weight), sum_dtype)
        if input_dtype != sum_dtype and any(needs):
            self._grad_logits = products.buffer(hidden, rows, len(weight), input_dtype)
        self._ones = self._weight.new_ones(1, rows) if needs[2] else None
        self.gradients = products.empty_gradients(inputs, needs)

    def chunks(self, options: Options) -> Iterator[Chunk]:
        """Compute and yield each chunk's logits. With no tokens, yield one empty chunk, so that collectives run."""
        count = len(self._hidden)
        for start in range(0, max(count, 1), self._chunk_size):
            tokens = slice(start, min(start + self._chunk_size, count))
            hidden = self._hidden[tokens].to(self._weight.dtype)
            logits, grad_logits = self._logits[: len(hidden)], self._grad_logits[: len(hidden)]
            products.write(hidden, self._weight.T, logits)
            if self._bias is not None:
                logits += self._bias
            yield Chunk(tokens, hidden, logits, grad_logits, for_tokens(options, tokens))

    def backpropagate(self, chunk: Chunk) -> None:
        """Backpropagate ``chunk.grad_logits`` through the linear layer, into ``gradients``."""
        grad_hidden, grad_weight, grad_bias = self.gradients
        is_first = chunk.tokens.start == 0
        if self._needs[0]:
            products.write(chunk.grad_logits, self._weight, grad_hidden[chunk.tokens])
        if self._needs[1]:
            products.write(chunk.grad_logits.T, chunk.hidden, grad_weight, add=not is_first)
        if self._ones is not None:
            products.write(
                self._ones[:, : len(chunk.hidden)], chunk.grad_logits, grad_bias.unsqueeze(0), add=not is_first
            )
