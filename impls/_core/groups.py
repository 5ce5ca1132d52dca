"""Process groups, and the collectives over them."""

import warnings
from collections.abc import Sequence
from types import EllipsisType

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from impls._core.arguments import check_integer
from impls.kernels import torch_internals

# Several groups are the axes of a grid of ranks. An empty sequence means that nothing is sharded.
Groups = Sequence[ProcessGroup]


def resolve(group: ProcessGroup | EllipsisType | None) -> Groups:
    """Convert a group argument to a tuple of groups, which is empty for None or for a group of one rank.

    Leaving the argument out (``...``) is an error if the default group has several ranks.
    """
    if group is ... and dist.is_initialized() and dist.get_world_size() > 1:
        raise ValueError(
            f"the default process group has {dist.get_world_size()} ranks, so pass group=: "
            "the group that shards the vocabulary, or None if the logits are whole"
        )
    if group is None or group is ...:
        return ()
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"rank {dist.get_rank()} is not a member of the group that it passed")
    if not isinstance(group, ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup or None, got {type(group).__name__}")
    return (group,) if dist.get_world_size(group) > 1 else ()


def resolve_for_weight(group: ProcessGroup | EllipsisType | None, weight: Tensor) -> ProcessGroup | None:
    """Return a fused loss's ``group``, or None if it was left out. Warn then if the weight might be a shard."""
    if group is not ...:
        return group
    if not isinstance(weight, DTensor) and dist.is_initialized() and dist.get_world_size() > 1:
        _warn_of_a_missing_group()
    return None


@torch_internals.run_while_tracing
def _warn_of_a_missing_group() -> None:
    warnings.warn(
        f"a fused loss was called without group= in a job of {dist.get_world_size()} ranks, so it takes the weight for "
        "the whole vocabulary, and is wrong if that is a shard. Pass the group that shards the weight, or group=None "
        "if it is whole",
        stacklevel=5,  # the loss's caller
    )


def or_default(group: ProcessGroup | None) -> ProcessGroup | None:
    """Return the group, or for None the default group, which is itself None before ``init_process_group``."""
    return dist.group.WORLD if group is None else group


def rank_and_size(groups: Groups) -> tuple[int, int]:
    """Return this rank's row-major index in the grid that the groups span, and the number of ranks in it."""
    rank, size = 0, 1
    for group in groups:
        rank = rank * dist.get_world_size(group) + dist.get_rank(group)
        size *= dist.get_world_size(group)
    return rank, size


def shard_start(groups: Groups, size: int, given: int | None, name: str = "vocab_start") -> int:
    """Return the first index of this rank's shard: ``given``, or else ``rank * size``, as for even shards."""
    if given is None:
        return rank_and_size(groups)[0] * size if groups else 0
    check_integer(name, given)
    return int(given)


def all_gather(payload: Tensor, groups: Groups) -> Tensor:
    """Gather ``[n]`` from each rank into ``[ranks * n]`` on all of them, with one collective for each group."""
    gathered = payload
    for group in reversed(groups):
        local, gathered = gathered, gathered.new_empty(dist.get_world_size(group) * len(gathered))
        if hasattr(dist, "all_gather_single"):  # its name since torch 2.13
            dist.all_gather_single(gathered, local, group=group)
        else:
            dist.all_gather_into_tensor(gathered, local, group=group)
    return gathered
