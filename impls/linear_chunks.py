"""The row kernels behind a linear layer, a chunk of tokens at a time, so that the logits never exist whole."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from impls import kernels
from impls.kernels import native_backend
from impls.kernels.interface import planes, working_dtype
from impls.library import Op, check_memory


class Head:
    """``hidden[N, D] @ weight[V, D].T + bias`` and its gradients, all summed in fp32 or better.

    On a GPU, 16-bit factors stay so for the tensor cores, which return fp32. A CPU widens them first.
    ``needs`` says which of the hidden states, the weight and the bias get a gradient.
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
            check_memory(name, tensor)
        self._work = working_dtype(dtype)
        self._factor = dtype if _has_wide_products(hidden, dtype) else self._work
        self._hidden, self._weight, self._bias = hidden, weight.to(self._factor), bias
        self._chunk_size, self._needs = chunk_size, needs
        self.gradients = empty_gradients(hidden, weight, dtype, needs)
        for gradient in self.gradients:
            native_backend.prefer_huge_pages(gradient)
            gradient.zero_()

    def chunks(self) -> Iterator[tuple[slice, Tensor]]:
        """Each chunk's tokens and its logits, which the next chunk overwrites."""
        count = len(self._hidden)
        buffer = self._hidden.new_empty(min(count, self._chunk_size), len(self._weight), dtype=self._work)
        native_backend.prefer_huge_pages(buffer)
        for start in range(0, count, self._chunk_size):
            tokens = slice(start, min(start + self._chunk_size, count))
            logits = buffer[: tokens.stop - start]
            self._product(self._hidden[tokens].to(self._factor), self._weight.T, logits)
            yield tokens, logits if self._bias is None else logits.add_(self._bias)

    def accumulate(self, tokens: slice, grad_logits: Tensor) -> None:
        to_hidden, to_weight, to_bias = self.gradients
        if self._needs[2]:
            to_bias += grad_logits.sum(0)
        grad_logits = grad_logits.to(self._factor)
        if self._needs[0]:
            self._product(grad_logits, self._weight, to_hidden[tokens])
        if self._needs[1]:
            self._product(grad_logits.T, self._hidden[tokens].to(self._factor), to_weight, add=True)

    def _product(self, a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> None:
        device = a.device.type
        with (
            torch.autocast(device, enabled=False)
            if torch.amp.is_autocast_available(device)
            else contextlib.nullcontext()
        ):
            if self._factor == self._work:
                out.addmm_(a, b) if add else torch.mm(a, b, out=out)
            elif add:
                torch.addmm(out, a, b, out_dtype=self._work, out=out)
            else:
                torch.mm(a, b, out_dtype=self._work, out=out)


def _has_wide_products(like: Tensor, dtype: torch.dtype) -> bool:
    """Whether ``mm`` gives fp32 from factors of this dtype. ROCm may refuse, and so does CUDA for bf16 before sm80."""
    if like.device.type == "cuda":
        return not torch.version.hip and (
            dtype != torch.bfloat16 or torch.cuda.get_device_capability(like.device)[0] >= 8
        )
    return like.device.type == "cpu" and not like.is_cpu  # a rehearsal of a GPU


def empty_gradients(hidden: Tensor, weight: Tensor, dtype: torch.dtype, needs: Sequence[bool]) -> list[Tensor]:
    """For the hidden states, the weight and the bias; of size 0 where none is needed."""
    shapes = zip((hidden.shape, weight.shape, weight.shape[:1]), needs, strict=True)
    return [hidden.new_empty(shape if needed else (0,), dtype=working_dtype(dtype)) for shape, needed in shapes]


# As ops, the loops are closed to the compiler, which would otherwise keep forward's logits for backward.
@Op
def head_stats(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    column: Tensor,
    weights: Tensor | None,
    inverse_temperature: Tensor | None,
    real: int,
    softcap: float | None,
    spread: bool,
    moment: bool,
    backend: str,
    dtype: torch.dtype,
    chunk_size: int,
) -> Tensor:
    """``kernels.row_stats`` of the head's logits."""
    stats = hidden.new_empty((planes(spread, moment), len(hidden)), dtype=torch.float64)
    for tokens, logits in Head(hidden, weight, bias, dtype, chunk_size).chunks():
        inverse = None if inverse_temperature is None else inverse_temperature[tokens]
        stats[:, tokens] = kernels.row_stats(
            logits, column[tokens], weights, inverse, real, softcap, spread, moment, backend
        )
    return stats


@head_stats.register_fake
def _(hidden: Tensor, *others: object) -> Tensor:
    spread, moment = others[7:9]
    return hidden.new_empty((planes(bool(spread), bool(moment)), hidden.shape[0]), dtype=torch.float64)


@Op
def head_grads(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    column: Tensor,
    weights: Tensor | None,
    inverse_temperature: Tensor | None,
    real: int,
    softcap: float | None,
    spread: bool,
    moment: bool,
    backend: str,
    dtype: torch.dtype,
    chunk_size: int,
    peak: Tensor,
    coefficients: Tensor,
    needs: list[bool],
) -> list[Tensor]:
    """``kernels.row_grad`` of the recomputed logits, carried on to the head's inputs; see ``empty_gradients``."""
    head = Head(hidden, weight, bias, dtype, chunk_size, needs)
    for tokens, logits in head.chunks():
        inverse = None if inverse_temperature is None else inverse_temperature[tokens]
        rows = (logits, column[tokens], weights, inverse, real, softcap, spread, moment)
        grad = kernels.gradient(*rows, backend, peak[tokens], coefficients[:, tokens], True, overwrite=True)
        head.accumulate(tokens, grad)
    return head.gradients


@head_grads.register_fake
def _(hidden: Tensor, weight: Tensor, *others: Any) -> list[Tensor]:
    return empty_gradients(hidden, weight, others[9], others[-1])
