"""Process groups, and the collectives over them."""

from collections.abc import Sequence
from types import EllipsisType

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from impls._core.arguments import check_integer

# Several groups are the axes of a grid of ranks. An empty sequence means that nothing is sharded.
Groups = Sequence[ProcessGroup]
GroupArgument = ProcessGroup | EllipsisType | None  # ``...`` if the caller left it out


def resolve(group: GroupArgument) -> Groups:
    """Convert a group argument to a tuple of groups, which is empty for None or for a group of one rank.

    Leaving the argument out (``...``) is an error if the default group has several ranks.
    """
    if group is ... and dist.is_initialized() and dist.get_world_size() > 1:
        raise ValueError(
            f"the default process group has {dist.get_world_size()} ranks, so pass group=: "
            "the group that shards the vocabulary, or None if the logits or the weight are whole"
        )
    if group is None or group is ...:
        return ()
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"rank {dist.get_rank()} is not a member of the group that it passed")
    if not isinstance(group, ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup or None, got {type(group).__name__}")
    return (group,) if dist.get_world_size(group) > 1 else ()


def of_a_wrapper(group: ProcessGroup | None, name: str) -> ProcessGroup | None:
    """Return ``group``, for a loss with another library's signature. Raise if it is None in a job of several ranks.

    Some libraries read None as the default group and others as "not sharded", and the logits cannot show which.
    """
    if group is None and dist.is_initialized() and dist.get_world_size() > 1:
        raise ValueError(
            f"{name} is None in a job of {dist.get_world_size()} ranks, which could mean all of them or none. Pass "
            "torch.distributed.group.WORLD if all ranks share the vocabulary. If the logits are whole, call "
            "vocab_parallel_cross_entropy with group=None"
        )
    return group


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
