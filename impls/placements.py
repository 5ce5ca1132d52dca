"""The placements of a cross-entropy's tensors on a device mesh. This needs no mesh, tensor or process group."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.distributed.tensor import Placement, Replicate, Shard

from impls.kernels.torch_internals import StridedShard

LABELS = ("hard", "keepdim", "soft")


class CrossEntropyPlacements(NamedTuple):
    """The placements of ``mesh_cross_entropy``'s ``logits``, ``target``, ``loss`` and ``softmax``, on its mesh."""

    logits: tuple[Placement, ...]
    target: tuple[Placement, ...]
    loss: tuple[Placement, ...]
    softmax: tuple[Placement, ...]


def infer_cross_entropy_placements(
    ndim: int,
    *,
    logits: Sequence[Placement] | None = None,
    loss: Sequence[Placement] | None = None,
    softmax: Sequence[Placement] | None = None,
    dim: int = -1,
    labels: str = "hard",
    reduction: str = "none",
) -> CrossEntropyPlacements:
    """Infer all placements of ``mesh_cross_entropy`` from those of the logits, or from those of its outputs.

    Args:
        ndim: the logits' number of axes, of which ``dim`` holds the classes.
        logits: infer forward from these. ``Partial`` becomes ``Replicate``, as the logits are reduced first.
        loss, softmax: or infer backward from either or both: the logits that give these outputs.
        labels: "hard" for class ids without a class axis, "keepdim" for ids with one of size 1, which the
            loss then keeps, or "soft" for probabilities shaped as the logits.
        reduction: "mean" and "sum" give a replicated scalar.
    """
    if not -ndim <= dim < ndim:
        raise ValueError(f"dim {dim} is out of range for logits with {ndim} axes")
    if labels not in LABELS:
        raise ValueError(f"labels must be 'hard', 'keepdim' or 'soft', got {labels!r}")
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', got {reduction!r}")
    if (logits is None) == (loss is None and softmax is None):
        raise ValueError("give either the placements of the logits, or those of the loss, the softmax or both")
    dim %= ndim
    # The logits' axis behind each axis of a per-token tensor.
    token_axes = [axis for axis in range(ndim) if axis != dim or labels == "keepdim"]
    if logits is not None:
        axes = [_axis(placement, ndim, dim) for placement in logits]
    else:
        axes = _from_outputs(loss, softmax, token_axes if reduction == "none" else [], ndim, dim)

    whole = tuple(Replicate() if axis is None else Shard(axis) for axis in axes)
    tokens = tuple(Replicate() if axis is None or axis == dim else Shard(token_axes.index(axis)) for axis in axes)
    reduced = tuple(Replicate() for _ in axes)
    return CrossEntropyPlacements(
        whole, whole if labels == "soft" else tokens, tokens if reduction == "none" else reduced, whole
    )


def _axis(placement: Any, ndim: int, class_axis: int | None) -> int | None:
    """Return the tensor axis that this placement splits into contiguous ranges, or None if there is none."""
    if not isinstance(placement, Placement):
        raise TypeError(f"expected a placement, such as Shard(0) or Replicate(), got {placement!r}")
    if placement.is_replicate() or placement.is_partial():
        return None
    axis = getattr(placement, "dim")  # noqa: B009  # strided shards have it too, without being Shards
    if not -ndim <= axis < ndim:
        raise ValueError(f"{placement!r} is out of range for a tensor with {ndim} axes")
    if isinstance(placement, Shard) and not isinstance(placement, StridedShard):
        return axis % ndim
    if axis % ndim == class_axis:
        raise ValueError(f"the class axis must be split into plain ranges, as Shard does, got {placement!r}")
    return None


def _from_outputs(
    loss: Sequence[Placement] | None, softmax: Sequence[Placement] | None, loss_axes: list[int], ndim: int, dim: int
) -> list[int | None]:
    """Return the logits' axis that each mesh dimension must shard to give these output placements, or None."""
    if loss is not None and softmax is not None and len(loss) != len(softmax):
        raise ValueError(
            f"loss and softmax need one placement per mesh dimension, but have {len(loss)} and {len(softmax)}"
        )
    axes: list[int | None] = []
    for index in range(len(loss or softmax or ())):
        by_softmax = None if softmax is None else _axis(softmax[index], ndim, dim)
        own = None if loss is None else _axis(loss[index], len(loss_axes), None)
        by_loss = None if own is None or loss_axes[own] == dim else loss_axes[own]
        if by_loss is not None and by_softmax not in (None, by_loss):
            raise ValueError(
                f"mesh dimension {index} cannot shard both axis {by_loss} of the logits, for the loss, "
                f"and axis {by_softmax}, for the softmax"
            )
        axes.append(by_softmax if by_loss is None else by_loss)
    return axes
