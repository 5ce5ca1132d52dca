"""The start of every loss: unwrap DTensors, check the arguments, and have the ranks compare them.

A loss describes its input with ``logits_head`` or ``linear_head`` and its options with ``Keywords``, then calls
``prepare``. A fused loss goes on in ``fused.py``.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from impls._core import agreement, arguments, batches, dtensors, groups, linear_agreement, linear_schedule, validation
from impls._core.arguments import Keywords, LinearInputs
from impls._core.batches import Batch
from impls._core.groups import GroupArgument, Groups
from impls._core.linear_schedule import Schedule
from impls._core.step_shards import StepShard
from impls._core.validation import Facts
from impls.kernels.options import Options, class_ids


@dataclass(kw_only=True)
class Head:
    """This rank's logits, or the hidden states and weight that give them, as plain tensors."""

    name: str  # what an error message calls ``rows``
    rows: Tensor  # logits [..., width], or in a fused loss hidden states [..., D]
    groups: Groups = ()  # the ranks that share the vocabulary; empty if it is not sharded
    vocab_start: int | None = None
    vocab_size: int | None = None
    group: GroupArgument = None  # as passed, or the DTensor's own; a teacher's DTensor must be sharded over it
    is_fused: bool = False  # whether `rows` are hidden states; only then are the next three fields read
    weight: Any = None  # [width, D]
    bias: Tensor | None = None
    teacher: LinearInputs | None = None


class Call(NamedTuple):
    """A loss's checked arguments, in the form that the kernels take."""

    target: Tensor  # [...], int64 and contiguous: class ids after any shift, or a mask as ``mask_as_ids`` encodes it
    options: Options
    groups: Groups  # the ranks that share the vocabulary
    shard: StepShard | None  # None unless a mean or sum involves other ranks' tokens, or ``num_tokens``
    schedule: Schedule  # only a fused loss reads it


def logits_head(name: str, logits: Tensor, group: GroupArgument, start: int | None, total: int | None) -> Head:
    """Bundle this rank's logits ``[..., width]`` with their vocabulary sharding, as a ``Head``.

    A DTensor is unwrapped, and supplies its own group, first class (``start``) and number of classes (``total``).
    """
    logits, group, start, total = dtensors.class_shard(name, logits, group, start, total)
    return Head(name=name, rows=logits, groups=groups.resolve(group), vocab_start=start, vocab_size=total, group=group)


def linear_head(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, *, group: GroupArgument, start: int | None, total: int | None
) -> Head:
    """Do what ``logits_head`` does, for hidden states ``[..., D]``, a weight ``[width, D]`` and a bias.

    DTensors are unwrapped: the hidden states to their full value, and the weight and bias to this rank's classes.
    """
    bias = dtensors.bias_shard(bias, weight)
    weight, group, start, total = dtensors.weight_shard("weight", weight, hidden, group, start, total)
    return Head(
        name="hidden",
        rows=dtensors.replicated(hidden),
        groups=groups.resolve(group),
        vocab_start=start,
        vocab_size=total,
        group=group,
        is_fused=True,
        weight=weight,
        bias=bias,
    )


def prepare(
    head: Head,
    name: str,
    tokens: Any,
    keywords: Keywords,
    *,
    batch: Batch | None = None,
    candidates: Tensor | None = None,
    check: Callable[[Tensor], Facts] | None = None,
    peers: Groups = (),
) -> Call:
    """Check a loss's arguments, shift its labels, and convert its options for the kernels.

    Args:
        name, tokens: the per-token argument ``[...]``: class ids named "target" or "labels", or a bool "mask", which
            may be None.
        batch: how a training step's tokens are spread over ranks, for the losses that take ``sp_group``.
        candidates: the classes that sampling kept, for the losses that take them.
        check: checks the arguments that only one loss has. It gets the target, and returns more values that must
            match over ``head.groups`` and ``peers``. Strings are always compared, and the rest by ``validate=True``.
        peers: the ranks that hold the other tokens, for a sequence-parallel loss that has no ``batch``.
    """
    all_groups = [*peers, *head.groups] if batch is None else [*batch.dp, *batch.sp, *head.groups]

    # 1. Check what this rank can check alone.
    try:
        if name == "mask":
            target = arguments.mask_as_ids(head.name, head.rows, tokens)
        else:
            target = tokens
            arguments.check_rows(head.name, head.rows, target, name)
        width = head.rows.shape[-1]
        if head.is_fused:
            arguments.check_integer("chunk_size", keywords.chunk_size, least=1)
            arguments.check_linear(head.rows, head.weight, head.bias)
            width = head.weight.shape[0]
        if head.teacher is not None:
            arguments.check_linear_teacher(head.teacher, target, width)
        if candidates is not None:
            arguments.check_candidates(candidates, target)
        own_facts = {} if check is None else check(target)
        if name == "labels" and target.ndim == 0:
            raise ValueError("labels must have an axis of positions, which comes last, but is a scalar")
        if batch is not None:
            batches.check(batch, head.groups, target, keywords)
        start = groups.shard_start(head.groups, width, head.vocab_start)
        options = arguments.checked(head.rows, None if head.groups else width, keywords, start, head.vocab_size)
        schedule = Schedule()
        if head.is_fused:
            is_by_sequence = batch is not None and batch.is_by_sequence(options.reduction)
            weighs_tokens = is_by_sequence or options.token_weight is not None
            inputs = LinearInputs(head.rows, head.weight, head.bias)
            schedule = linear_schedule.plan(
                inputs, target, keywords, options, groups=head.groups, teacher=head.teacher, weighted=weighs_tokens
            )
    except (TypeError, ValueError) as error:
        validation.raise_on_all_ranks(error, all_groups if keywords.validate else (), head.rows)
        raise

    # 2. With validate=True, compare the ranks' arguments by name, in an all-gather of its own.
    if keywords.validate and all_groups:
        temperature = keywords.temperature
        is_per_token = isinstance(temperature, Tensor) and temperature.ndim > 0
        shape = (
            linear_agreement.facts(head.rows, schedule) if head.is_fused else {"the token shape": list(target.shape)}
        )
        parts = [
            ({"temperature": "one for each token" if is_per_token else temperature}, all_groups),
            *([] if batch is None else batches.facts(batch, head.groups, name, target)),
            (shape, head.groups),
            ({"candidates": candidates} | own_facts, [*peers, *head.groups]),
            ({name: target, "each token's temperature": temperature if is_per_token else None}, head.groups),
            ({"token_weight": options.token_weight}, head.groups),
        ]
        message, group_sizes = validation.encode_facts(parts, options, target.device)
        if batch is not None:
            message = batches.with_document_error(message, batch, target)
        target = validation.validated(groups.all_gather(message, all_groups), target, group_sizes)

    # 3. In any case, have the collectives that the loss sends anyway carry checksums of the arguments.
    if all_groups:
        settings: Facts = {"ignore_index": None if name == "mask" else keywords.ignore_index}
        settings |= {key: value for key, value in own_facts.items() if isinstance(value, str)}
        if batch is not None:
            settings |= batch.settings
        options = agreement.compared(options, target, keywords.temperature, settings)

    # 4. Shift the labels, and plan the mean over all ranks' tokens.
    target, shard = class_ids(target), None
    if batch is not None:
        target, shard, options = batches.shift_and_count(batch, head.groups, target, width, options)

    # 5. Have the ranks compare their hidden states too, at the tokens that are not ignored after that shift.
    if head.is_fused and head.groups:
        options = linear_agreement.with_hidden_states(options, head.rows, target)
        if head.teacher is not None:
            options = linear_agreement.with_hidden_states(options, head.teacher.hidden, target)
    return Call(target=target, options=options, groups=head.groups, shard=shard, schedule=schedule)
