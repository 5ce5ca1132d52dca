"""Cross-entropy on DTensors, over a mesh whose dimensions may shard tokens, classes or neither."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from impls import kernels
from impls._core import agreement, first_order, token_shards
from impls._core.arguments import Keywords, check_constant, check_rows, checked
from impls._core.groups import Groups
from impls._core.logits_autograd import Loss, returned, token_results
from impls._core.token_shards import TokenShard
from impls.kernels.options import class_ids
from impls.placements import infer_cross_entropy_placements


def mesh_cross_entropy(
    logits: DTensor,
    target: Tensor,
    *,
    dim: int = -1,
    return_softmax: bool = False,
    combine: str = "same",
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    token_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "none",
    vocab_size: int | None = None,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    return_predictions: bool = False,
    backend: str = "auto",
) -> Any:
    """Compute ``F.cross_entropy`` of DTensor logits, without gathering their class axis.

    Forward has one all-gather for each mesh dimension that shards the classes, and one all-reduce for a
    mean or sum over sharded tokens (one for each such dimension, if the mesh is not the whole world).
    Backward has none. ``infer_cross_entropy_placements`` gives the placements; inputs that have others
    are redistributed first.

    Args:
        logits: any shape, with the classes on axis ``dim``. Shards may be uneven or empty.
        target: int32 or int64 class ids, shaped as the logits without the class axis or with one of size
            1; or floating probabilities shaped as the logits. A plain tensor counts as replicated.
        return_softmax: also return the softmax, placed and typed as the logits, and not differentiable.
        combine: "same" gives each rank its slice of the one-device gradient. "mean" multiplies that by the number of
            ranks that hold different tokens, for a trainer that averages gradients over them, as DDP and FSDP do.
            The value is the same either way.

    The other arguments are those of ``vocab_parallel_cross_entropy``. With the reduction "none", only the
    ranks that hold a token learn that its class id is bad.

    Returns:
        The loss, shaped as class ids are, or a replicated scalar. A tuple adds the softmax and then the predictions,
        if they are asked for. All are DTensors.
    """
    if not isinstance(logits, DTensor):
        raise TypeError(f"logits must be a DTensor, got {type(logits).__name__}; see vocab_parallel_cross_entropy")
    token_shards.check_combine(combine)
    labels = _kind_of_labels(logits, target, dim)
    plan = infer_cross_entropy_placements(
        logits.ndim, logits=logits.placements, dim=dim, labels=labels, reduction=reduction
    )
    mesh, dim = logits.device_mesh, dim % logits.ndim
    # Up to torch 2.11 at least, to_local's backward cuts the graph, and the refusal of a second derivative with it.
    local = _local(first_order.no_double_backward(logits), mesh, plan.logits).movedim(dim, -1)
    given = _local(target, mesh, plan.target)
    if isinstance(class_weight, DTensor):
        class_weight = class_weight.full_tensor()
    if isinstance(temperature, Tensor):
        temperature = _local_temperature(temperature, logits, dim)
    if isinstance(token_weight, Tensor):
        token_weight = token_weight.squeeze(dim) if token_weight.ndim == logits.ndim else token_weight
        token_weight = _local_per_token("token_weight", token_weight, logits, dim)
    class_groups, token_groups, start, counts = _roles(mesh, plan.logits, dim, logits.shape[dim])
    is_soft = labels == "soft"
    keywords = Keywords(
        label_smoothing=label_smoothing,
        class_weight=class_weight,
        token_weight=token_weight,
        ignore_index=None if is_soft else ignore_index,
        reduction=reduction,
        temperature=temperature,
        softcap=softcap,
        z_loss=z_loss,
        with_predictions=return_predictions,
        backend=backend,
        soft=is_soft,
        with_softmax=bool(return_softmax),
    )
    options = checked(local, logits.shape[dim], keywords, start, vocab_size)
    if is_soft:
        check_constant("a soft target", given, local.device)
        soft_labels, ids = given.detach().movedim(dim, -1), local.new_zeros(local.shape[:-1], dtype=torch.int64)
    else:
        soft_labels, ids = None, given.squeeze(dim) if labels == "keepdim" else given
        check_rows("logits", local, ids)
        ids = class_ids(ids)

    if class_groups or token_groups:
        settings = {"ignore_index": keywords.ignore_index, "soft target": is_soft, "combine": combine}
        options = agreement.compared(options, ids, temperature, settings)
    # While a collective over the tokens is still to come, a rank must not raise alone.
    shard = TokenShard(token_groups, counts=counts) if reduction != "none" and len(token_groups) > 0 else None
    results = token_results(local, soft_labels, ids, class_groups, options._replace(raises=shard is None))
    loss = Loss.apply(local, soft_labels, ids, results, shard, False, options)
    over_tokens = [
        mesh.size(index) for index, placement in enumerate(plan.logits) if placement not in (Replicate(), Shard(dim))
    ]
    loss = token_shards.for_trainer(loss, combine, math.prod(over_tokens))

    tokens = list(target.shape) if labels == "keepdim" else _token_shape(logits, dim)

    def per_token(values: Tensor) -> DTensor:
        placed = infer_cross_entropy_placements(logits.ndim, logits=logits.placements, dim=dim, labels=labels).loss
        return _distributed(values.unsqueeze(dim) if labels == "keepdim" else values, mesh, placed, tokens)

    outputs = [per_token(loss) if reduction == "none" else _distributed(loss, mesh, plan.loss, [])]
    if return_softmax:
        softmax = kernels.gradient(local.detach(), None, results, None, None, None, options)
        outputs.append(_distributed(softmax.movedim(-1, dim), mesh, plan.softmax, logits.shape))
    if return_predictions:
        outputs.append(per_token(kernels.predictions(results)))
    return returned(tuple(outputs))


def _kind_of_labels(logits: Tensor, target: Tensor, dim: int) -> str:
    """Classify the target by its dtype and shape as "hard", "keepdim" or "soft", or raise if it fits none."""
    if not isinstance(target, Tensor):
        raise TypeError(f"target must be a tensor, got {type(target).__name__}")
    if not -logits.ndim <= dim < logits.ndim:
        raise ValueError(f"dim {dim} is out of range for logits with {logits.ndim} axes")
    shape, dim = list(logits.shape), dim % logits.ndim
    before, after = shape[:dim], shape[dim + 1 :]
    kinds = {"soft": shape} if target.is_floating_point() else {"hard": before + after, "keepdim": [*before, 1, *after]}
    for kind, fitting in kinds.items():
        if list(target.shape) == fitting:
            return kind
    raise ValueError(
        f"a target of dtype {target.dtype} must have shape {' or '.join(map(str, kinds.values()))} "
        f"for logits {shape} with classes on axis {dim}, got {list(target.shape)}"
    )


def _local(tensor: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> Tensor:
    """Redistribute a tensor to ``placements`` and return this rank's part. A plain tensor counts as replicated."""
    if not isinstance(tensor, DTensor):
        tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)
    if tensor.device_mesh != mesh:
        raise ValueError(f"every DTensor must be on the logits' mesh, {mesh}, but one is on {tensor.device_mesh}")
    if tuple(tensor.placements) != tuple(placements):
        tensor = tensor.redistribute(mesh, placements)
    return tensor.to_local()


def _local_temperature(temperature: Tensor, logits: DTensor, dim: int) -> Tensor:
    """Return this rank's part of a temperature tensor, which is a scalar or has one value for each token."""
    if temperature.ndim == 0:
        return temperature.full_tensor() if isinstance(temperature, DTensor) else temperature
    return _local_per_token("a temperature tensor that is no scalar", temperature, logits, dim)


def _local_per_token(name: str, values: Tensor, logits: DTensor, dim: int) -> Tensor:
    """Return this rank's part of a tensor that has one value for each token."""
    if list(values.shape) != (tokens := _token_shape(logits, dim)):
        raise ValueError(f"{name} must be of shape {tokens}, got {list(values.shape)}")
    plan = infer_cross_entropy_placements(logits.ndim, logits=logits.placements, dim=dim)
    return _local(values, logits.device_mesh, plan.target)


def _token_shape(logits: Tensor, dim: int) -> list[int]:
    return [size for axis, size in enumerate(logits.shape) if axis != dim]


def _roles(mesh: DeviceMesh, placements: Sequence[Placement], dim: int, width: int) -> tuple[Groups, Groups, int, bool]:
    """Work out what each mesh dimension shards.

    Returns the groups that shard the classes, the groups that shard the tokens, this rank's first class, and whether
    this rank's tokens go into a sum. They do not if another rank of the same all-reduce has the same tokens.
    """
    class_groups, token_groups, start, first_copy = [], [], 0, True
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise ValueError(f"rank {dist.get_rank()} is not in the logits' mesh")
    for index, placement in enumerate(placements):
        size, rank = mesh.size(index), coordinate[index]
        if size > 1 and isinstance(placement, Shard) and placement.dim != dim:
            token_groups.append(mesh.get_group(index))
            continue
        first_copy = first_copy and rank == 0
        if size > 1 and isinstance(placement, Shard):  # each dimension chunks what the earlier ones left
            class_groups.append(mesh.get_group(index))
            chunk = (width + size - 1) // size
            skipped = min(width, rank * chunk)
            start, width = start + skipped, min(chunk, width - skipped)
    world = dist.group.WORLD
    if len(token_groups) > 1 and world is not None and mesh.size() == dist.get_world_size():
        return class_groups, [world], start, first_copy  # one collective, in place of one for each dimension
    return class_groups, token_groups, start, True


def _distributed(local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]) -> DTensor:
    """Wrap this rank's part of a result as a contiguous DTensor with the global ``shape``."""
    stride = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        stride[axis - 1] = stride[axis] * max(shape[axis], 1)
    return DTensor.from_local(
        local.contiguous(), mesh, placements, run_check=False, shape=torch.Size(shape), stride=tuple(stride)
    )
