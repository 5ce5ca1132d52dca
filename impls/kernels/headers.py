"""The error messages for bad shard ranges, class ids and temperatures.

A rank that raised alone would leave the others waiting in a collective. So each rank sends a header with its range and
its extreme values, and all ranks check all headers afterwards. The kernels do so on the device, where a fault gives NaN
with no host sync. This module makes the same check on the host, where a fault raises.
"""

import math

from impls.kernels.interface import HIGHEST_ID, LOWEST_ID, LOWEST_TEMPERATURE, SIZE, START
from impls.kernels.options import Options, check_classes

# Where an error cannot be raised yet, class ids become one of these. The loss is then NaN, and the id says why.
UNEQUAL_LENGTHS, BAD_DOCUMENTS, BAD_MASK = -(2**40) - 1, -(2**40) - 2, -(2**40) - 3
FAULTS: dict[float, str] = {
    UNEQUAL_LENGTHS: "the ranks of sp_group must hold equally many positions, but do not",
    BAD_DOCUMENTS: "cu_seqlens must run from 0 to a row's length over all ranks and never decrease, and in "
    "zigzag order each document's length must be a multiple of twice the ranks of sp_group",
    BAD_MASK: "mask must hold only 0 and 1: to weigh the tokens, multiply the values",
}


def check(
    headers: list[list[float]], length: int | None, options: Options, ids: str = "target", exempt: str = "ignore_index"
) -> None:
    """Raise unless the ranks' shards cover the axis exactly, all ids are in range, and temperatures are positive.

    ``headers`` has for each rank its shard's start and size, its lowest and highest class id, and its lowest
    temperature. The axis is the classes, or with a ``length`` the sequence. ``ids`` and ``exempt`` only word the error.
    """
    if fault := FAULTS.get(headers[0][LOWEST_ID]):
        raise ValueError(fault)
    ranges = [(int(header[START]), int(header[START] + header[SIZE])) for header in headers]
    _check_cover(ranges, "vocab" if length is None else "seq", length)
    columns = sum(stop - start for start, stop in ranges)
    if length is None:
        weights = options.class_weight
        check_classes(columns, options.vocab_size or None, None if weights is None else len(weights))
    classes = options.vocab_size or columns
    for rank, header in enumerate(headers):
        where = f" on rank {rank}" if len(headers) > 1 else ""
        for class_id in (header[LOWEST_ID], header[HIGHEST_ID]):
            if not 0 <= class_id < classes:
                raise ValueError(
                    f"{ids} holds class id {int(class_id)}{where}, which is out of range for "
                    f"{classes} classes and is not {exempt}"
                )
        if (lowest := header[LOWEST_TEMPERATURE]) <= 0:
            raise ValueError(
                f"temperature must be positive, got {'NaN or -inf' if lowest == -math.inf else lowest}{where}"
            )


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
