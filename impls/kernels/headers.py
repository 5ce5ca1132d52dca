"""The errors for bad shard ranges, class ids and temperatures, and for ranks whose arguments differ.

A rank that raised alone would leave the others waiting in a collective. So each rank sends a header with its range, its
extreme values and its checksums, and all ranks check all headers afterwards. The kernels do so on the device, where a
fault is a device assert, with no host sync. ``check`` does so on the host, where it can name the cause.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from impls.kernels import checksums, torch_internals
from impls.kernels.interface import (
    CONSTANTS,
    HEADER,
    HIGHEST_ID,
    LOWEST_ID,
    LOWEST_TEMPERATURE,
    SETTINGS,
    SIZE,
    START,
    TOKENS,
    Valid,
)
from impls.kernels.options import Options, check_classes

# Where an error cannot be raised yet, class ids become one of these. They are out of range, and the id says why.
UNEQUAL_LENGTHS, BAD_DOCUMENTS, OTHER_DOCUMENTS, OTHER_SETTINGS, BAD_MASK, REPEATED_ID, TOO_PROBABLE = range(
    -(2**40) - 7, -(2**40)
)
FAULTS: dict[float, str] = {
    UNEQUAL_LENGTHS: "the ranks of sp_group must hold equally many positions, but do not",
    BAD_DOCUMENTS: "cu_seqlens must run from 0 to a row's length over all ranks and never decrease, and in "
    "zigzag order each document's length must be a multiple of twice the ranks of sp_group",
    OTHER_DOCUMENTS: "cu_seqlens and the rows' shape must match across the ranks of sp_group, but one of them differs: "
    "every rank passes the boundaries of the whole row",
    OTHER_SETTINGS: "the options, class_weight and num_tokens must match across the ranks of sp_group, but one of them "
    "differs; validate=True says which",
    BAD_MASK: "mask must hold only 0 and 1: to weigh the tokens, multiply the values",
    REPEATED_ID: "teacher_ids holds a class twice for one token: to pad, use the id -1 with -inf",
    TOO_PROBABLE: "teacher_log_probs holds a value above 0, or a token whose probabilities add up to more than 1: "
    "take log_softmax over the whole vocabulary before the top k. Logits are accepted only with top_k='renormalised'",
}
NO_TAIL = (
    "the reverse KL with top_k='tail' needs the teacher's tail, but a token's teacher_log_probs add up to 1, to within "
    "their rounding: pass top_k='renormalised', or divergence='jsd'"
)
WRONG_GROUP = "Is group the tensor-parallel group? Ranks that hold different tokens go in dp_group or sp_group"
OTHER_HIDDEN_STATES = f"hidden must be the same on every rank of group, as must a teacher's, but differs. {WRONG_GROUP}"

_LONGEST_ASSERT = 254  # torch refuses a longer message on CUDA
_ANY_CAUSE = (
    "impls: bad input, such as a class id out of range, shards that overlap, or ranks that differ in targets or "
    "options (is group the tensor-parallel group?). To learn which, run on a CPU, or pass validate=True if the "
    "loss has it"
)


class Words(NamedTuple):
    """What an error calls the class ids, and the one value that may be out of range."""

    ids: str
    exempt: str


TARGET = Words("target", "ignore_index")
TEACHER_IDS = Words("teacher_ids", "padding with a log-prob of -inf")
CANDIDATES = Words("candidates", "the padding, -1")


def require_valid(valid: Valid, messages: Tensor, ranks: int, options: Options, words: Words = TARGET) -> None:
    """Raise or device-assert if ``options.raises`` and a kernel did not find the headers in ``messages`` ``valid``."""
    if valid is not True and options.raises:
        if options.checks_on_host:
            check(messages.view(ranks, -1)[:, :HEADER].tolist(), None, options, words)
        else:
            assert_on_device(valid)


def require(condition: Tensor, message: str, options: Options) -> None:
    """Report bad input with this message unless the 0-d ``condition`` holds: on the host, or by a device assert."""
    if not options.checks_on_host:
        assert_on_device(condition, message)
    elif not condition:
        raise ValueError(message)


def assert_on_device(valid: Valid, message: str = _ANY_CAUSE) -> None:
    """Trigger a device-side assert unless ``valid``, as ``F.cross_entropy`` does, with no host sync."""
    torch_internals.assert_async(torch.as_tensor(valid), message[:_LONGEST_ASSERT])


def check(headers: list[list[float]], length: int | None, options: Options, words: Words = TARGET) -> None:
    """Raise unless the shards cover the axis exactly, ids are in range, temperatures are positive, and checksums match.

    ``headers`` has a header for each rank. The axis is the classes, or with a ``length`` the sequence.
    """
    for header in headers:
        if fault := FAULTS.get(header[LOWEST_ID]):
            raise ValueError(fault)
    check_settings([header[SETTINGS] for header in headers], [header[CONSTANTS] for header in headers], options)
    ranges = [(int(header[START]), int(header[START] + header[SIZE])) for header in headers]
    _check_cover(ranges, "vocab" if length is None else "seq", length)
    columns = sum(stop - start for start, stop in ranges)
    if length is None:
        weights = options.class_weight
        check_classes(columns, options.vocab_size or None, None if weights is None else len(weights))
    classes = options.vocab_size or columns
    hint = ". If these classes are a shard, pass the group that shards them" if len(headers) == 1 else ""
    for rank, header in enumerate(headers):
        where = f" on rank {rank}" if len(headers) > 1 else ""
        for class_id in (header[LOWEST_ID], header[HIGHEST_ID]):
            if not 0 <= class_id < classes:
                raise ValueError(
                    f"{words.ids} holds class id {int(class_id)}{where}, which is out of range for "
                    f"{classes} classes and is not {words.exempt}{hint if class_id > 0 else ''}"
                )
        if (lowest := header[LOWEST_TEMPERATURE]) <= 0:
            raise ValueError(
                f"temperature must be positive, got {'NaN or -inf' if lowest == -math.inf else lowest}{where}"
            )
    if length is None and (other := _first_to_differ([header[TOKENS] for header in headers])):
        raise ValueError(
            f"{words.ids} must be the same on every rank of group, and so must the tokens' shape and any mask, "
            "token_weight, temperature tensor, cu_seqlens, candidates or top k of the whole vocabulary, but "
            f"rank {other} differs from rank 0. {WRONG_GROUP}"
        )


def check_settings(settings: Sequence[float], constants: Sequence[float], options: Options) -> None:
    """Raise unless all ranks have the same checksums of their plain options and of their tensor options."""
    if rank := _first_to_differ(settings):
        raise ValueError(
            f"the options must match across ranks, but one differs between ranks 0 and {rank}. "
            f"validate=True says which, if the loss has it. This rank has {checksums.describe(options)}"
        )
    if rank := _first_to_differ(constants):
        raise ValueError(
            "class_weight, num_tokens and a 0-d temperature must match across ranks, but one differs between ranks 0 "
            f"and {rank}: every rank passes the weights of all classes, and the count of all ranks' tokens"
        )


def _first_to_differ(values: Sequence[float]) -> int | None:
    return next((rank for rank, value in enumerate(values) if value != values[0]), None)


def _check_cover(ranges: list[tuple[int, int]], axis: str, length: int | None) -> None:
    fault, reached = None, 0
    for start, stop in sorted(shard for shard in ranges if shard[1] > shard[0]):
        if start < 0:
            fault = f"start at {start}"
        elif start != reached:
            fault = f"leave a gap at {reached}:{start}" if start > reached else f"overlap at {start}"
        if fault:
            break
        reached = stop
    if fault is None and length is not None and reached != length:
        fault = f"end at {reached}, " + ("leaving a gap before" if reached < length else "past")
        fault += f" {axis}_len={length}"
    if fault:
        held = ", ".join(f"rank {rank} has {start}:{stop}" for rank, (start, stop) in enumerate(ranges))
        raise ValueError(f"the shards {fault} ({held}); if they differ in size, pass each rank's own {axis}_start")
