"""The fused cross-entropy and log-probs, computed from the logits of one chunk of tokens at a time.

From the top: the autograd functions, the loops over chunks that they call, and the matrix products of one chunk. Each
loop is a custom op, since ``torch.compile`` would otherwise keep forward's logits for backward.

``results`` is fp64 ``[tokens, RESULTS]``: each token's loss, and what backward needs to know of its softmax. ``needs``
says which of the hidden states, the weight and the bias get a gradient.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from impls import kernels
from impls._core import first_order, products, token_shards
from impls._core.arguments import LinearInputs
from impls._core.first_order import Gradients
from impls._core.linear_agreement import all_gather_chunk, first_all_gather
from impls._core.linear_schedule import Schedule
from impls._core.logits_autograd import log_prob_outputs, log_prob_upstream
from impls._core.prologue import Call
from impls.kernels import native_backend, torch_internals
from impls.kernels.interface import HEADER, STATISTICS, Upstream, working_dtype
from impls.kernels.library import Op, check_memory
from impls.kernels.options import Options, for_tokens


class SinglePass(torch.autograd.Function):
    """Compute a mean or sum and its gradients in forward, in three matrix products. Backward only scales them."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, call: Call) -> Tensor:
        inputs = begin_forward(ctx, hidden, weight, bias, call)
        results, *gradients = linear_single_pass(inputs, call.target.flatten(), ctx.needs, call.schedule, call.options)
        loss, factor = token_shards.reduce(results, call.target, call.shard, working_dtype(hidden.dtype), call.options)
        ctx.save_for_backward(hidden, weight, bias, factor, *gradients)
        return loss

    @staticmethod
    @first_order.backward
    def backward(ctx: Any, saved: tuple[Any, ...], grad_loss: Tensor) -> Gradients:
        return *scale_gradients(ctx, saved, grad_loss), None


class Recomputed(torch.autograd.Function):
    """Compute the cross-entropy in forward, and the logits again in backward: four matrix products in all."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, call: Call) -> Tensor:
        results = _token_results(ctx, begin_forward(ctx, hidden, weight, bias, call), call)
        loss, factor = token_shards.reduce(results, call.target, call.shard, working_dtype(hidden.dtype), call.options)
        ctx.save_for_backward(hidden, weight, bias, results, factor)
        return loss

    @staticmethod
    @first_order.backward
    def backward(ctx: Any, saved: tuple[Any, ...], grad_loss: Tensor) -> Gradients:
        return *_recompute_gradients(ctx, saved, Upstream(grad_loss.flatten(), factor=saved[4])), None


def log_probs_forward(
    ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, call: Call
) -> tuple[Tensor, Tensor]:
    results = _token_results(ctx, begin_forward(ctx, hidden, weight, bias, call), call)
    ctx.save_for_backward(hidden, weight, bias, results)
    return log_prob_outputs(results, working_dtype(hidden.dtype))


@first_order.backward
def log_probs_backward(ctx: Any, saved: tuple[Any, ...], grad_log_probs: Tensor, grad_entropy: Tensor) -> Gradients:
    gradients = _recompute_gradients(ctx, saved, log_prob_upstream(grad_log_probs, grad_entropy, ctx.options))
    return *gradients, *[None] * (len(ctx.needs_input_grad) - 3)


class LogProbs(torch.autograd.Function):
    """Compute the targets' log-probs and the entropy. ``FusedLinearForPPOFunction`` shares both methods."""

    forward = staticmethod(log_probs_forward)
    backward = staticmethod(log_probs_backward)


def begin_forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, call: Call) -> LinearInputs:
    """Store in ``ctx`` what every chunked backward needs, and return the inputs with ``hidden`` flattened to 2-D."""
    ctx.needs, ctx.groups, ctx.schedule = list(ctx.needs_input_grad[:3]), call.groups, call.schedule
    return LinearInputs(flat(hidden), weight, bias)


def flat(values: Tensor) -> Tensor:
    """Flatten the token axes: ``[..., n]`` to ``[tokens, n]``."""
    return values.flatten(0, -2) if values.ndim > 1 else values.unsqueeze(0)


def _token_results(ctx: Any, inputs: LinearInputs, call: Call) -> Tensor:
    """Return each token's ``results``, with one all-gather, and store the options in ``ctx`` for backward."""
    ctx.options = call.options
    message = linear_message(inputs, call.target.flatten(), call.schedule, call.options)
    messages = first_all_gather(message, call.target.numel(), call.schedule, call.groups, call.options)
    return kernels.finish(messages, call.target, call.options)


def _recompute_gradients(ctx: Any, saved: tuple[Any, ...], upstream: Upstream) -> Gradients:
    hidden, weight, bias, results = saved[:4]
    inputs = LinearInputs(flat(hidden), weight, bias)
    gradients = linear_gradients(inputs, flat(results), upstream, ctx.needs, ctx.schedule, ctx.options)
    return finish_gradients(ctx, saved[:3], gradients)


def finish_gradients(ctx: Any, inputs: tuple[Any, ...], gradients: list[Tensor]) -> Gradients:
    """All-reduce the hidden states' gradient over ``ctx.groups``, and give each gradient its input's shape and dtype.

    ``inputs`` are the hidden states, the weight and the bias. A gradient that is not in ``ctx.needs`` becomes None.
    """
    if ctx.needs[0] and ctx.groups:
        dist.all_reduce(gradients[0], group=ctx.groups[0])
    return tuple(
        gradient.view(like.shape).to(like.dtype) if needed else None
        for gradient, like, needed in zip(gradients, inputs, ctx.needs, strict=True)
    )


def scale_gradients(ctx: Any, saved: tuple[Any, ...], grad_loss: Tensor) -> Gradients:
    """Scale the gradients that ``SinglePass`` saved by ``grad_loss``, and finish them as ``finish_gradients`` does."""
    hidden, weight, bias, mean_factor, *gradients = saved
    factor = torch.where(mean_factor == 0, 0, grad_loss * mean_factor / ctx.schedule.gradient_scale)
    may_overwrite = not torch.compiler.is_compiling() and torch_internals.is_last_backward()
    if ctx.needs[0] and ctx.groups:
        gradients[0] = gradients[0] if may_overwrite else gradients[0].clone()
        dist.all_reduce(gradients[0], group=ctx.groups[0])
    scaled: list[Tensor | None] = []
    for gradient, like, needed in zip(gradients, (hidden, weight, bias), ctx.needs, strict=True):
        if not needed:
            scaled.append(None)
        elif may_overwrite and gradient.dtype == like.dtype:
            scaled.append(gradient.mul_(factor).view(like.shape))
        else:
            scaled.append(kernels.scaled(gradient.view(like.shape), factor, like.dtype))
    return tuple(scaled)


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
    return [kernels.empty_results(target), *empty_gradients(inputs, schedule.dtype, needs)]


def upstream_of_a_sum(results: Tensor, schedule: Schedule) -> Upstream:
    """Return the upstream gradient that ``SinglePass`` assumes for every token: ``schedule.gradient_scale``."""
    one = results.new_ones((), dtype=working_dtype(schedule.dtype))
    return Upstream(one, factor=results.new_full((), schedule.gradient_scale))


@Op
def linear_message(inputs: LinearInputs, target: Tensor, schedule: Schedule, options: Options) -> Tensor:
    """Return the flat fp64 buffer that this rank all-gathers, as ``kernels.summarize`` does for whole logits.

    It holds HEADER numbers for checking this rank's arguments, then each token's softmax statistics on this shard.
    """
    message = kernels.empty_message(target)
    kernels.write_header(target, options.vocab_start, len(inputs.weight), options, message)
    statistics = message[HEADER:].view(len(target), STATISTICS)
    for chunk in ChunkedLinear(inputs, schedule.dtype, schedule.chunk_size).chunks(options):
        tokens = chunk.tokens
        kernels.write_statistics(chunk.logits, None, target[tokens], None, chunk.options, statistics[tokens])
    return message


@linear_message.register_fake
def _(inputs: LinearInputs, target: Tensor, *others: object) -> Tensor:
    return kernels.empty_message(target)


@Op
def linear_gradients(
    inputs: LinearInputs, results: Tensor, upstream: Upstream, needs: list[bool], schedule: Schedule, options: Options
) -> list[Tensor]:
    """Recompute the logits, and return the gradients of the hidden states, weight and bias."""
    linear = ChunkedLinear(inputs, schedule.dtype, schedule.chunk_size, needs)
    grad_loss = upstream.loss.expand(len(results))
    for chunk in linear.chunks(options):
        grad_entropy = None if upstream.entropy is None else upstream.entropy[chunk.tokens]
        of_chunk = Upstream(grad_loss[chunk.tokens], grad_entropy, upstream.factor)
        if any(needs):
            kernels.write_gradient(
                chunk.logits, None, results[chunk.tokens], of_chunk, chunk.options, chunk.grad_logits
            )
            linear.backpropagate(chunk)
    return linear.gradients


@linear_gradients.register_fake
def _(
    inputs: LinearInputs, results: Tensor, upstream: Upstream, needs: list[bool], schedule: Schedule, options: Options
) -> list[Tensor]:
    return empty_gradients(inputs, schedule.dtype, needs)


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
        for name, tensor in zip(("the hidden states", "the weight", "the bias"), inputs, strict=True):
            if tensor is not None:
                check_memory(name, tensor)
        hidden, weight, bias = inputs
        sum_dtype = working_dtype(dtype)
        input_dtype = dtype if products.has_wide_products(hidden, dtype) else sum_dtype
        self._hidden, self._weight, self._bias = hidden, weight.to(input_dtype), bias
        self._chunk_size, self._needs = chunk_size, needs
        rows = min(len(hidden), chunk_size)
        self._logits = self._grad_logits = products.buffer(hidden, rows, len(weight), sum_dtype)
        if input_dtype != sum_dtype and any(needs):
            self._grad_logits = products.buffer(hidden, rows, len(weight), input_dtype)
        self._ones = self._weight.new_ones(1, rows) if needs[2] else None
        self.gradients = empty_gradients(inputs, dtype, needs)
        for gradient in self.gradients:
            native_backend.prefer_huge_pages(gradient)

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


def empty_gradients(inputs: LinearInputs, dtype: torch.dtype, needs: Sequence[bool]) -> list[Tensor]:
    """Allocate the gradients of the hidden states, the weight and the bias. One that is not needed has size 0."""
    shapes = zip((inputs.hidden.shape, inputs.weight.shape, inputs.weight.shape[:1]), needs, strict=True)
    return [inputs.hidden.new_empty(shape if needed else (0,), dtype=working_dtype(dtype)) for shape, needed in shapes]
