"""The fused cross-entropy's loops: each computes the logits of one chunk of tokens at a time.

Each loop is a custom op, since ``torch.compile`` would otherwise keep forward's logits for backward. Hidden states are
``[tokens, D]`` here. ``dtype`` is the one in which ``F.linear`` would multiply, and ``needs`` says which of the hidden
states, the weight and the bias get a gradient.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from impls import kernels
from impls._core.groups import Groups, all_gather
from impls._core.linear_schedule import Schedule, first_all_gather
from impls.kernels import native_backend, torch_internals
from impls.kernels.interface import HEADER, STATISTICS, Upstream, working_dtype
from impls.kernels.library import Op, check_memory
from impls.kernels.options import Options, for_tokens


class Chunk(NamedTuple):
    tokens: slice
    hidden: Tensor  # [chunk, D], in the product's dtype
    logits: Tensor  # [chunk, V]; the next chunk overwrites them
    options: Options


class Linear:
    """Compute ``hidden[N, D] @ weight[V, D].T + bias`` and its gradients by chunks, summing in fp32 or better.

    On a GPU, 16-bit factors stay so for the tensor cores, which return fp32. A CPU widens them first.
    """

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        chunk_size: int,
        needs: Sequence[bool] = (False, False, False),
    ) -> None:
        for name, tensor in (("the hidden states", hidden), ("the weight", weight), ("the bias", bias)):
            if tensor is not None:
                check_memory(name, tensor)
        work = working_dtype(dtype)
        factor = dtype if has_wide_products(hidden, dtype) else work
        self._hidden, self._weight, self._bias = hidden, weight.to(factor), bias
        self.chunk_size, self.width, self._needs = chunk_size, len(weight), needs
        self._logits = self._dlogits = _buffer(hidden, min(len(hidden), chunk_size), len(weight), work)
        if factor != work and any(needs):
            self._dlogits = _buffer(hidden, len(self._logits), len(weight), factor)
        self._ones = self._weight.new_ones(1, len(self._logits)) if needs[2] else None
        self.gradients = empty_gradients(hidden, weight, dtype, needs)
        for fresh in self.gradients:
            native_backend.prefer_huge_pages(fresh)

    def chunks(self, options: Options) -> Iterator[Chunk]:
        """Compute and yield each chunk's logits. With no tokens, yield one empty chunk, so that collectives run."""
        count = len(self._hidden)
        for start in range(0, max(count, 1), self.chunk_size):
            tokens = slice(start, min(start + self.chunk_size, count))
            hidden, logits = self._hidden[tokens].to(self._weight.dtype), self._logits[: tokens.stop - start]
            _product(hidden, self._weight.T, logits)
            if self._bias is not None:
                logits += self._bias
            yield Chunk(tokens, hidden, logits, for_tokens(options, tokens))

    def backpropagate(self, chunk: Chunk, results: Tensor, upstream: Upstream) -> None:
        """Backpropagate one chunk's cross-entropy to the hidden states, weight and bias, into ``gradients``.

        ``results`` holds its tokens' gradient coefficients, ``[chunk, RESULTS]``. The chunk's logits may be
        overwritten.
        """
        if any(self._needs):
            kernels.write_gradient(chunk.logits, None, results, upstream, chunk.options, self.dlogits(chunk))
            self.accumulate_gradients(chunk)

    def dlogits(self, chunk: Chunk) -> Tensor:
        """Return the buffer ``[chunk, V]`` for the gradient of a chunk's logits. It may be the logits' own memory."""
        return self._dlogits[: len(chunk.logits)]

    def accumulate_gradients(self, chunk: Chunk) -> None:
        """Backpropagate the buffer ``dlogits(chunk)`` through the linear layer, into ``gradients``."""
        grad_hidden, grad_weight, grad_bias = self.gradients
        dlogits, is_first = self.dlogits(chunk), chunk.tokens.start == 0
        if self._needs[0]:
            _product(dlogits, self._weight, grad_hidden[chunk.tokens])
        if self._needs[1]:
            _product(dlogits.T, chunk.hidden, grad_weight, add=not is_first)
        if self._ones is not None:
            _product(self._ones[:, : len(dlogits)], dlogits, grad_bias.unsqueeze(0), add=not is_first)


def flat(hidden: Tensor) -> Tensor:
    """Flatten the token axes: ``[..., n]`` to ``[tokens, n]``."""
    return hidden.flatten(0, -2) if hidden.ndim > 1 else hidden.unsqueeze(0)


def groups_named(name: str | None) -> Groups:
    """Look up a process group by its name, since a custom op cannot take the group itself. None means no group."""
    return [] if name is None else [torch_internals.group_named(name)]


def all_gather_chunk(message: Tensor, chunk: Chunk, kept_tokens: int, schedule: Schedule, groups: Groups) -> Tensor:
    """All-gather ``message``, this rank's softmax statistics for one chunk, and return all ranks' end to end.

    For the first chunk, also check that all ranks split their tokens into chunks in the same way.
    """
    if chunk.tokens.start == 0:
        return first_all_gather(message, kept_tokens, schedule, groups, chunk.options)
    return all_gather(message, groups)


def _buffer(like: Tensor, rows: int, width: int, dtype: torch.dtype) -> Tensor:
    """Allocate ``[rows, width]`` with aligned rows, which the fastest products need, for any width such as 50,257."""
    whole = like.new_empty(rows, width + -width % 64, dtype=dtype)
    native_backend.prefer_huge_pages(whole)
    return whole[:, :width]


def _product(a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> None:
    """Write ``a @ b`` into ``out``, or add it to ``out``. This needs no temporary, and autocast leaves it alone."""
    widening: dict[str, Any] = {} if a.dtype == out.dtype else {"out_dtype": out.dtype}
    if add:
        torch.addmm(out, a, b, out=out, **widening)
    else:
        torch.mm(a, b, out=out, **widening)


def has_wide_products(like: Tensor, dtype: torch.dtype) -> bool:
    """Return whether ``torch.mm`` on the device of ``like`` can give an fp32 result from ``dtype`` inputs.

    A CPU cannot, ROCm may refuse, and CUDA refuses bf16 before sm80.
    """
    if like.device.type != "cuda":
        return False
    return not torch.version.hip and (dtype != torch.bfloat16 or torch.cuda.get_device_capability(like.device)[0] >= 8)


def empty_gradients(hidden: Tensor, weight: Tensor, dtype: torch.dtype, needs: Sequence[bool]) -> list[Tensor]:
    """Allocate the gradients of the hidden states, the weight and the bias. One that is not needed has size 0."""
    shapes = zip((hidden.shape, weight.shape, weight.shape[:1]), needs, strict=True)
    return [hidden.new_empty(shape if needed else (0,), dtype=working_dtype(dtype)) for shape, needed in shapes]


@Op
def linear_message(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    dtype: torch.dtype,
    chunk_size: int,
    options: Options,
) -> Tensor:
    """Compute the logits by chunks, and return the flat fp64 buffer that this rank all-gathers.

    The buffer holds HEADER numbers for checking this rank's arguments, then each token's softmax statistics (maximum,
    sum of exponentials, target logit and any others) on this vocabulary shard.
    """
    message = kernels.empty_message(target)
    kernels.write_header(target, options.vocab_start, len(weight), options, message)
    statistics = message[HEADER:].view(len(target), STATISTICS)
    for tokens, _, logits, own_options in Linear(hidden, weight, bias, dtype, chunk_size).chunks(options):
        kernels.write_statistics(logits, None, target[tokens], None, own_options, statistics[tokens])
    return message


@linear_message.register_fake
def _(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    dtype: torch.dtype,
    chunk_size: int,
    options: Options,
) -> Tensor:
    return kernels.empty_message(target)


@Op
def linear_gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    needs: list[bool],
    chunk_size: int,
    results: Tensor,
    grad_loss: Tensor,
    grad_entropy: Tensor | None,
    factor: Tensor | None,
    options: Options,
) -> list[Tensor]:
    """Recompute the logits, and return the gradients of the hidden states, weight and bias, in three matmuls.

    ``results`` holds each token's gradient coefficients from forward. A gradient that is not in ``needs`` has size 0.
    """
    linear = Linear(hidden, weight, bias, dtype, chunk_size, needs)
    grad_loss = grad_loss.expand(len(hidden))
    for chunk in linear.chunks(options):
        upstream = Upstream(
            grad_loss[chunk.tokens], None if grad_entropy is None else grad_entropy[chunk.tokens], factor
        )
        linear.backpropagate(chunk, results[chunk.tokens], upstream)
    return linear.gradients


@linear_gradients.register_fake
def _(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, needs: list[bool], *others: object
) -> list[Tensor]:
    return empty_gradients(hidden, weight, dtype, needs)


@Op
def linear_single_pass(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    needs: list[bool],
    target: Tensor,
    chunk_size: int,
    skips: bool,
    group_name: str | None,
    scale: float,
    options: Options,
) -> list[Tensor]:
    """Compute each token's cross-entropy and the head's gradients in one loop, with three matmuls a chunk.

    Returns ``[tokens, RESULTS]``, each token's loss and gradient coefficients, and then ``scale`` times the summed
    loss's gradients for the hidden states, weight and bias. A chunk's gradient needs its whole rows' statistics, so
    with a group each chunk has an all-gather.
    """
    groups, schedule = groups_named(group_name), Schedule(chunk_size, skips, single_pass=True, reduces_hidden=needs[0])
    linear, results = Linear(hidden, weight, bias, dtype, chunk_size, needs), kernels.empty_results(target)
    upstream = Upstream(hidden.new_ones((), dtype=working_dtype(dtype)), factor=results.new_full((), scale))
    for chunk in linear.chunks(options):
        ids, own_results = target[chunk.tokens], results[chunk.tokens]
        message = kernels.empty_message(ids)
        kernels.write_statistics(chunk.logits, None, ids, len(weight), chunk.options, message)
        messages = all_gather_chunk(message, chunk, len(target), schedule, groups)
        kernels.write_results(messages, ids, chunk.options, own_results)
        linear.backpropagate(chunk, own_results, upstream)
    return [results, *linear.gradients]


@linear_single_pass.register_fake
def _(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    needs: list[bool],
    target: Tensor,
    *others: object,
) -> list[Tensor]:
    return [kernels.empty_results(target), *empty_gradients(hidden, weight, dtype, needs)]
