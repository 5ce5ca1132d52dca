"""Patterns over case ids, which read prefix-ranks-dtype-family: shell wildcards, and ``{a,b}`` for either a or b."""

import fnmatch
import functools
import itertools
import math
import re
from collections.abc import Collection, Iterable

from conformance.core.ids import CaseId

MOST_ALTERNATIVES = 20_000  # in one pattern; an update writes at most ranks x dtypes x families
Box = tuple[frozenset[str], ...]  # the values allowed for each of an id's four parts


def matches(patterns: Iterable[str], case_id: str) -> bool:
    return any(_compiled(pattern).match(case_id) for pattern in patterns)


def alternatives(pattern: str) -> int:
    """Count the combinations that a pattern's braces expand to."""
    return math.prod(map(len, _choices(pattern)))


def _choices(pattern: str) -> list[list[str]]:
    pieces = re.split(r"\{([^{}]*)\}", "".join(pattern.split()))
    return [piece.split(",") if index % 2 else [piece] for index, piece in enumerate(pieces)]


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    spelled = ("".join(each) for each in itertools.product(*_choices(pattern)))
    return re.compile("|".join(map(fnmatch.translate, spelled)), re.IGNORECASE)


def describe(wanted: Collection[str], avoided: Collection[str], any_ranks: bool) -> tuple[list[str], list[str]]:
    """Return short (patterns, exceptions) that together match every id in ``wanted`` and none in ``avoided``.

    The ranks part may become ``*`` only with ``any_ranks``, since ``*`` also matches world sizes that never ran.
    """
    direct = cover(wanted, avoided, any_ranks)
    bounding = tuple(frozenset(values) for values in zip(*map(_parts, wanted), strict=True))
    broad = [_spell((*bounding[:3], frozenset()), [*wanted, *avoided], any_ranks)]
    exceptions = cover([case for case in avoided if matches(broad, case)], wanted, True)
    return (direct, []) if len("".join(direct)) <= len("".join(broad + exceptions)) else (broad, exceptions)


def cover(wanted: Collection[str], avoided: Collection[str], any_ranks: bool) -> list[str]:
    """Return patterns that match every id in ``wanted`` and none in ``avoided``.

    Each pattern is a box: all combinations of some ranks, dtypes and families, chosen greedily to hold most new ids.
    """
    left, bad = {_parts(case) for case in wanted}, {_parts(case) for case in avoided}
    spelled = []
    while left:
        boxes = (_grow(min(left), left, bad, order) for order in itertools.permutations((1, 2, 3)))
        box = max(boxes, key=lambda box: sum(_holds(box, case) for case in left))
        left = {case for case in left if not _holds(box, case)}
        spelled.append(_spell(box, [*wanted, *avoided], any_ranks))
    return spelled


@functools.cache
def _parts(case_id: str) -> tuple[str, ...]:
    return CaseId.parse(case_id).parts


def _holds(box: Box, case: tuple[str, ...]) -> bool:
    return all(part in values for part, values in zip(case, box, strict=True))


def _grow(seed: tuple[str, ...], left: set[tuple[str, ...]], bad: set[tuple[str, ...]], order: Iterable[int]) -> Box:
    """Grow a box around the id ``seed``, along the axes in ``order``, to hold ids of ``left`` and none of ``bad``."""
    box = [frozenset([part]) for part in seed]
    for axis in order:
        others = [index for index in range(len(box)) if index != axis]
        barred = {case[axis] for case in bad if all(case[index] in box[index] for index in others)}
        box[axis] = frozenset(case[axis] for case in left) - barred
    useful = [case for case in left if _holds(tuple(box), case)]
    return tuple(frozenset(values) for values in zip(*useful, strict=True))


def _spell(box: Box, known: list[str], any_ranks: bool) -> str:
    """Write a box as a pattern. An axis becomes ``*`` if it is empty, or if ``*`` matches no further ``known`` id."""
    cases = [_parts(case) for case in known]
    wide = [values or frozenset(case[axis] for case in cases) for axis, values in enumerate(box)]
    words = [next(iter(box[0]))]
    for axis in (1, 2, 3):
        trial = (*wide[:axis], frozenset(case[axis] for case in cases), *wide[axis + 1 :])
        same = all(_holds(trial, case) == _holds(tuple(wide), case) for case in cases)
        if not box[axis] or (same and len(box[axis]) > 1 and (axis > 1 or any_ranks)):
            wide = list(trial)
            words.append("*")
        else:
            listing = ",".join(sorted(box[axis]))
            words.append(f"{{{listing}}}" if len(box[axis]) > 1 else listing)
    return "-".join(words)
