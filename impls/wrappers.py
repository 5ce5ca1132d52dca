"""The vocab-parallel cross-entropy, with the signatures that existing training code calls."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from impls._core import groups
from impls._core.arguments import Keywords, checked
from impls.vocab_parallel import vocab_parallel_cross_entropy


class HasTensorParallelGroup(Protocol):
    @property
    def tp_group(self) -> ProcessGroup | None: ...


def sharded_cross_entropy(
    sharded_logits: Tensor,
    target: Tensor,
    process_group: ProcessGroup | None,
    *,
    vocab_start: int | None = None,
    vocab_size: int | None = None,
) -> Tensor:
    """Compute each token's loss: ``vocab_parallel_cross_entropy(sharded_logits, target, group=process_group)``.

    Uneven shards need each rank's ``vocab_start``, and padded ones the true ``vocab_size``.
    """
    group = groups.of_a_wrapper(process_group, "process_group")
    return vocab_parallel_cross_entropy(
        sharded_logits, target, group=group, vocab_start=vocab_start, vocab_size=vocab_size
    )


def sharded_cross_entropy_wrapper_fn(
    process_group: ProcessGroup | None, *, vocab_start: int | None = None, vocab_size: int | None = None
) -> Callable[..., Tensor]:
    """Return a replacement for ``F.cross_entropy`` whose input has its classes last, sharded over ``process_group``.

    Uneven shards need each rank's ``vocab_start``, and padded ones the true ``vocab_size``.
    """

    def cross_entropy(
        input: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor:
        # As in torch, either legacy flag overrides `reduction`, and the other then defaults to True.
        if reduce is not None and not reduce:
            reduction = "none"
        elif size_average is not None or reduce is not None:
            reduction = "mean" if size_average is None or size_average else "sum"
        return vocab_parallel_cross_entropy(
            input,
            target,
            label_smoothing,
            group=groups.of_a_wrapper(process_group, "process_group"),
            class_weight=weight,
            ignore_index=ignore_index,
            reduction=reduction,
            vocab_start=vocab_start,
            vocab_size=vocab_size,
        )

    return cross_entropy


class VocabParallelCrossEntropyLoss(torch.nn.Module):
    """Compute ``vocab_parallel_cross_entropy`` as a module, which takes that function's keywords.

    ``ctx`` is a process group, or an object whose ``tp_group`` is one. None will do in a single process.
    ``class_weight`` is a buffer, so it follows the module between devices.
    """

    class_weight: Tensor | None

    def __init__(
        self,
        ctx: ProcessGroup | HasTensorParallelGroup | None,
        reduction: str = "mean",
        *,
        label_smoothing: float = 0.0,
        class_weight: Tensor | None = None,
        ignore_index: int = -100,
        vocab_start: int | None = None,
        vocab_size: int | None = None,
        temperature: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        inplace_backward: bool = False,
        validate: bool = False,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        if not (ctx is None or isinstance(ctx, ProcessGroup) or hasattr(ctx, "tp_group")):
            raise TypeError(f"ctx must be a process group or have a tp_group, got {type(ctx).__name__}")
        self.ctx = ctx
        self.reduction = reduction
        shared: dict[str, Any] = {
            "label_smoothing": label_smoothing,
            "ignore_index": ignore_index,
            "temperature": temperature,
            "softcap": softcap,
            "z_loss": z_loss,
            "backend": backend,
        }
        no_logits = torch.empty(0, dtype=torch.float64, device="cpu")
        checked(no_logits, None, Keywords(reduction=reduction, **shared), vocab_size=vocab_size)
        self.options: dict[str, Any] = shared | {
            "vocab_start": vocab_start,
            "vocab_size": vocab_size,
            "inplace_backward": inplace_backward,
            "validate": validate,
        }
        self.register_buffer("class_weight", class_weight)

    def forward(self, sharded_logits: Tensor, target: Tensor) -> Tensor:
        group: Any = getattr(self.ctx, "tp_group", self.ctx)
        return vocab_parallel_cross_entropy(
            sharded_logits,
            target,
            group=groups.of_a_wrapper(group, "ctx or its tp_group"),
            class_weight=self.class_weight,
            reduction=self.reduction,
            **self.options,
        )
