"""The log-probabilities and entropy of a linear head, with the interface of verl's ``FusedLinearForPPO``."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from impls import log_probs
from impls._core import fused, groups, prologue
from impls._core.arguments import FLOATS, Keywords, LinearInputs, check_integer
from impls._core.linear_autograd import TiledLogProbs


class FusedLinearForPPOFunction(torch.autograd.Function):
    """``FusedLinearForPPO`` as an autograd function; that class explains the arguments.

    Call ``apply(hidden_states, vocab_weights, input_ids, temperature=1.0, chunk_size=512)``, with plain tensors. It
    cannot tell whether gradients are on, so it keeps no logits, and takes four products.
    """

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
        head = prologue.Head(
            name="hidden",
            rows=hidden_states,
            groups=groups.resolve(group),
            vocab_start=vocab_start,
            vocab_size=vocab_size,
            is_fused=True,
            weight=vocab_weights,
        )
        keywords = Keywords(chunk_size=chunk_size, with_entropy=True, temperature=temperature, backend=backend)
        call = prologue.prepare(head, "target", input_ids, keywords)
        # Gradients are off inside forward, so `prepare` cannot see which inputs require one.
        if isinstance(temperature, Tensor) and temperature.requires_grad:
            raise ValueError("temperature requires a gradient, but the loss gives it none: detach it")
        call = call._replace(schedule=call.schedule._replace(reduces_hidden=ctx.needs_input_grad[0]))
        inputs = LinearInputs(hidden_states, vocab_weights, None)
        return TiledLogProbs.forward(ctx, *inputs, call, *fused.by_tiles(inputs, call))

    backward = staticmethod(TiledLogProbs.backward)


class FusedLinearForPPO(torch.nn.Module):
    """Compute the targets' log-probabilities and the entropy of ``hidden_states @ vocab_weights.T / temperature``.

    ``linear_cross_entropy`` explains its memory and ``chunk_size``. With a ``group``, the weight holds this rank's
    classes: forward has one all-gather, and backward one all-reduce. Without one the weight is whole, as in verl.

    Tokens at ``ignore_index`` get 0 for both and no gradient. The results are fp32 for 16-bit input, since bf16 would
    move a PPO ratio by a few percent; ``result_dtype`` asks for another dtype. ``vocab_parallel_cross_entropy``
    explains ``vocab_start``, ``vocab_size`` and ``backend``.
    """

    def __init__(
        self,
        chunk_size: int | None = None,
        group: ProcessGroup | None = None,
        *,
        vocab_start: int | None = None,
        vocab_size: int | None = None,
        backend: str = "auto",
        ignore_index: int | None = None,
        result_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_integer("chunk_size", chunk_size, least=1)
        check_integer("ignore_index", ignore_index)
        if result_dtype is not None and result_dtype not in FLOATS:
            raise TypeError(f"result_dtype must be a floating dtype, such as torch.float32, got {result_dtype!r}")
        self.ignore_index, self.result_dtype = ignore_index, result_dtype
        self.chunk_size, self.group = chunk_size, group
        self.vocab_start, self.vocab_size, self.backend = vocab_start, vocab_size, backend

    def forward(
        self, hidden_states: Tensor, vocab_weights: Tensor, input_ids: Tensor, temperature: float | Tensor = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Return ``(log_probs, entropy)``, each ``[...]``, of the targets ``input_ids[...]``.

        ``hidden_states`` is ``[..., D]``, ``vocab_weights`` ``[width, D]``, and ``temperature`` a number or ``[...]``.
        """
        chosen, entropy = log_probs.linear_log_probs(
            hidden_states,
            vocab_weights,
            input_ids,
            group=self.group,
            return_entropy=True,
            chunk_size=self.chunk_size,
            temperature=temperature,
            ignore_index=self.ignore_index,
            vocab_start=self.vocab_start,
            vocab_size=self.vocab_size,
            backend=self.backend,
        )
        dtype = self.result_dtype or chosen.dtype
        return chosen.to(dtype), entropy.to(dtype)
