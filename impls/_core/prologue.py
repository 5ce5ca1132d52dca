"""The start of every loss: unwrap DTensors, resolve the groups, check the arguments, and compare them across ranks.

A loss describes its input with ``logits_head`` or ``linear_head`` and its options with ``Keywords``, then calls
``prepare``.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from impls._core import agreement, batches, dtensors, groups, linear_schedule, validation
from impls._core.arguments import Keywords, check_rows, checked, mask_as_ids
from impls._core.batches import Batch
from impls._core.groups import GroupArgument, Groups
from impls._core.linear_autograd import check_linear, takes_single_pass
from impls._core.linear_schedule import Chunking, Schedule, schedule_for
from impls._core.step_shards import StepShard
from impls._core.validation import Facts
from impls.kernels.options import Options, class_ids


class Head(NamedTuple):
    """This rank's logits, or the hidden states and weight that give them, as plain tensors."""

    name: str  # the name of ``rows`` in an error message
    rows: Tensor  # logits [..., width], or hidden states [..., D]
    groups: Groups = ()  # the ranks that share the vocabulary; empty if it is not sharded
    vocab_start: int | None = None
    vocab_size: int | None = None
    weight: Any = None  # [width, D]; this and the next two belong to a fused loss only
    bias: Tensor | None = None
    chunking: Chunking | None = None
    group: GroupArgument = None  # as passed, or the DTensor's own; a teacher's DTensor must be sharded over it


class Call(NamedTuple):
    """A loss's checked arguments, in the form that the kernels take."""

    target: Tensor  # [...], int64 and contiguous: class ids after any shift, or a mask as ``mask_as_ids`` encodes it
    options: Options
    schedule: Schedule | None  # None unless the loss is fused
    shard: StepShard | None  # None unless a mean or sum involves other ranks' tokens, or ``num_tokens``


def logits_head(name: str, logits: Tensor, group: GroupArgument, start: int | None, total: int | None) -> Head:
    """Bundle this rank's logits ``[..., width]`` with their vocabulary sharding, as a ``Head``.

    A DTensor is unwrapped, and supplies its own group, first class (``start``) and number of classes (``total``).
    """
    logits, group, start, total = dtensors.logits_shard(name, logits, group, start, total)
    return Head(name, logits, groups.resolve(group), start, total, group=group)


def linear_head(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    group: GroupArgument,
    start: int | None,
    total: int | None,
    chunking: Chunking,
) -> Head:
    """Bundle hidden states ``[..., D]``, a weight ``[width, D]``, a bias and their sharding, as a ``Head``.

    DTensors are unwrapped: the hidden states to their full value, and the weight and bias to this rank's classes.
    """
    bias = dtensors.bias_shard(bias, weight)
    weight, group, start, total = dtensors.weight_shard("weight", weight, hidden, group, start, total)
    return Head(
        "hidden", dtensors.replicated(hidden), groups.resolve(group), start, total, weight, bias, chunking, group
    )


def prepare(
    head: Head,
    name: str,
    tokens: Any,
    keywords: Keywords,
    check: Callable[[Tensor], Facts] | None = None,
    batch: Batch | None = None,
    peers: Groups = (),
) -> Call:
    """Check a loss's arguments and convert them for the kernels, which compare them across ranks.

    Args:
        name, tokens: the per-token argument ``[...]``: class ids named "target" or "labels", or a bool "mask", which
            may be None.
        check: checks the arguments that only this loss has. It gets the target, and returns more values that must
            match over ``head.groups`` and ``peers``. Strings are always compared, and the rest by ``validate=True``.
        batch: how a training step's tokens are spread over ranks, for the losses that take ``sp_group``.
        peers: the ranks that hold the other tokens, for a sequence-parallel loss that has no ``batch``.
    """
    grid = [*peers, *head.groups] if batch is None else [*batch.dp, *batch.sp, *head.groups]
    try:
        target = _checked_target(head, name, tokens)
        own_facts = {} if check is None else check(target)
        if batch is not None:
            batches.check(batch, head.groups, target, keywords)
        width = head.rows.shape[-1] if head.chunking is None else head.weight.shape[0]
        start = groups.shard_start(head.groups, width, head.vocab_start)
        options = checked(head.rows, None if head.groups else width, keywords, start, head.vocab_size)
        schedule = None if head.chunking is None else _schedule(head.rows, target, head.chunking, options, batch)
    except (TypeError, ValueError) as error:
        validation.raise_on_all_ranks(error, grid if keywords.validate else (), head.rows)
        raise

    if keywords.validate:
        temperature = keywords.temperature
        is_per_token = isinstance(temperature, Tensor) and temperature.ndim > 0
        shape = (
            {"the token shape": list(target.shape)} if schedule is None else linear_schedule.facts(head.rows, schedule)
        )
        parts = [
            ({"temperature": "one for each token" if is_per_token else temperature}, grid),
            *([] if batch is None else batches.facts(batch, head.groups, name, target)),
            (shape, head.groups),
            (own_facts, [*peers, *head.groups]),
            ({name: target, "each token's temperature": temperature if is_per_token else None}, head.groups),
        ]
        amend = None if batch is None else batches.document_check(batch, target)
        target = validation.check_ranks_agree(parts, options, grid, target, amend)

    if grid:
        settings: Facts = {"ignore_index": None if name == "mask" else keywords.ignore_index}
        settings |= {key: value for key, value in own_facts.items() if isinstance(value, str)}
        settings |= {} if batch is None else batch.settings
        options = agreement.compared(options, target, keywords.temperature, settings)
    target, shard = class_ids(target), None
    if batch is not None:
        target, shard, options = batches.shift_and_count(batch, head.groups, target, width, options)
    if schedule is not None and head.groups:
        options = agreement.with_hidden_states(options, head.rows, target)
    return Call(target, options, schedule, shard)


def _checked_target(head: Head, name: str, tokens: Any) -> Tensor:
    """Check the head's tensors against the per-token argument, and return that argument as class ids ``[...]``."""
    if name == "mask":
        target = mask_as_ids(head.name, head.rows, tokens)
    else:
        target = tokens
        check_rows(head.name, head.rows, target, name)
    if head.chunking is not None:
        check_linear(head.rows, head.weight, head.bias, target, head.chunking.chunk_size)
    return target


def _schedule(hidden: Tensor, target: Tensor, chunking: Chunking, options: Options, batch: Batch | None) -> Schedule:
    is_weighted = batch is not None and batch.is_by_sequence(options.reduction)
    single_pass = takes_single_pass(hidden, chunking.recompute, is_weighted, options)
    return schedule_for(hidden, target, chunking, single_pass, options)
