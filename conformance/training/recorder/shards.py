"""This rank's part of a parameter or a gradient, and where that lies in the whole tensor."""

import functools
import sys
import zlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .parts import Held, Part
from .plan import Refusal
from .records import Piece
from .steps import Sharded, shape_of
from .store import DTYPES

_PATTERN = 65521  # a prime, so that the pattern does not line up with the rows of a matrix


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # which takes a second to import
    return isinstance(value, getattr(module, "DTensor", ()))


def is_readable(tensor: Held | None) -> bool:
    """Return whether a parameter holds plain floating-point values, as a quantized, lazy or meta one does not."""
    if isinstance(tensor, Part):
        return is_readable(tensor.buffer())
    if tensor is None:
        return False
    if not (is_dtensor(tensor) or type(tensor) in (Tensor, nn.Parameter)):
        return False
    return tensor.is_floating_point() and tensor.dtype in DTYPES and not tensor.is_meta


def local(tensor: Any) -> Tensor:
    """Return this rank's values. Writing to them changes the tensor, without autograd's knowing."""
    if isinstance(tensor, Part):
        return tensor.values
    if is_dtensor(tensor):
        tensor = tensor._local_tensor
        tensor = tensor.wait() if hasattr(tensor, "wait") else tensor  # the result of an asynchronous collective
    return tensor.to_dense() if tensor.is_sparse else tensor.data


def norm(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32)))


def placed(tensor: Any, digest: str | None) -> Piece:
    """Describe this rank's part of ``tensor``, whose values have the given digest."""
    if isinstance(tensor, Part):
        return Piece(digest, tensor.region, [rank()])
    if not is_dtensor(tensor):
        return Piece(digest, [[[0, size]] for size in tensor.shape], [rank()])
    mesh, placements = tensor.device_mesh, tuple(tensor.placements)
    region = [_ranges(mesh, placements, tensor.shape, dim) for dim in range(tensor.ndim)]
    if shape_of(region) != list(local(tensor).shape):
        raise Refusal(f"a DTensor of shape {list(tensor.shape)} has a shard that {placements} does not explain")
    index, weight = list(mesh.get_coordinate()), 1.0
    for dim, placement in enumerate(placements):
        if placement.is_partial():
            index[dim] = slice(None)
            weight /= mesh.size(dim) if placement.reduce_op == "avg" else 1
    return Piece(digest, region, sorted(mesh.mesh[tuple(index)].flatten().tolist()), weight)


def assign(tensor: Held, source: Sharded, factor: float = 1.0) -> None:
    """Overwrite this rank's part of ``tensor`` with ``source`` times ``factor``. One rank gets a partial sum."""
    piece = placed(tensor, None)
    values, factor = source.read(piece.region, as_given_to_optimizer=True), factor / piece.weight
    if piece.ranks[0] != rank():
        values = torch.zeros_like(values)
    elif factor != 1:
        values = values * factor
    if isinstance(tensor, Tensor) and tensor.is_sparse:
        tensor.copy_(values.to_sparse(tensor.sparse_dim()))
    else:
        local(tensor).copy_(values)


def jitter(tensor: Held, name: str, fraction: float) -> None:
    """Change each value by up to ``fraction`` of itself. Equal shards of one name change alike."""
    values = local(tensor)
    flat = values.reshape(-1)
    pattern = _pattern().roll(zlib.crc32(name.encode()) % _PATTERN).to(flat.device)
    tiled = len(flat) - len(flat) % _PATTERN
    for part in (flat[:tiled].view(-1, _PATTERN), flat[tiled:]):
        part.addcmul_(part, pattern[: part.shape[-1]], value=fraction)
    if not values.is_contiguous():
        values.copy_(flat.view(values.shape))


def noise(shape: tuple[int, ...], seed: str) -> Tensor:
    """Return numbers between -1 and 1 that depend only on the arguments. The script's random state is not touched."""
    generator = torch.Generator("cpu").manual_seed(zlib.crc32(seed.encode()))
    return torch.empty(shape, dtype=torch.float32, device="cpu").uniform_(-1, 1, generator=generator)


@functools.cache
def _pattern() -> Tensor:
    return noise((_PATTERN,), "jitter")


@functools.cache
def _ranges(mesh: Any, placements: tuple[Any, ...], shape: torch.Size, dim: int) -> list[list[int]]:
    """Return the ranges of dimension ``dim`` that this rank holds, by having torch shard a list of its indices."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    along = [placement if getattr(placement, "dim", None) == dim else Replicate() for placement in placements]
    indices = torch.arange(shape[dim], device="cpu").view([-1 if other == dim else 1 for other in range(len(shape))])
    ranges: Any = []
    for index in distribute_tensor(indices, mesh, along, src_data_rank=None).to_local().flatten().tolist():
        if ranges and ranges[-1][1] == index:
            ranges[-1][1] += 1
        else:
            ranges.append([index, index + 1])
    return ranges
