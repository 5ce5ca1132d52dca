"""Hypothesis strategies that draw a ``Problem``, the description of a test input. The simplest choice comes first."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hypothesis import strategies as st

from conformance.core.declaration import DTYPES
from conformance.core.ids import Grouping, groupings
from conformance.losses import layouts, options, planning
from conformance.losses.cases import patterns
from conformance.losses.cases.problem import Problem
from conformance.losses.declaration import REDUCTIONS, Adapter
from conformance.losses.heads import HEADS
from conformance.losses.operations import OPERATIONS

MOST_ELEMENTS = (2**12, 2**12, 2**14, 2**17)  # mostly small, since time goes with size
_FORMS = ("plain", "transposed", "sliced", "stepped", "shifted", "unaligned")
_NON_FINITE = [
    *(
        ("logits", place, value)
        for place in ("edges", "one", "target", "rows", "ignored")
        for value in ("nan", "inf", "-inf")
    ),
    *(("upstream", "edges", value) for value in ("nan", "inf")),
]


def _seldom(plain: Any, others: Sequence[Any]) -> st.SearchStrategy[Any]:
    """Draw ``plain`` about two times in three, and otherwise one of ``others``."""
    return st.sampled_from([plain] * (2 * len(others) or 1) + list(others))


def _sizes(largest: int) -> st.SearchStrategy[int]:
    """Draw a size: a small one, one at or next to a power of two (a tile's edge), or any up to ``largest``."""
    edges = [2**power + delta for power in range(4, largest.bit_length()) for delta in (-1, 0, 1)]
    return st.integers(1, 12) | st.sampled_from(edges) | st.integers(1, largest)


@st.composite
def problems(draw: st.DrawFn, adapter: Adapter, plain: Problem) -> Problem:
    """Draw a problem that the adapter supports. Its name and world size are taken from the base problem ``plain``."""
    operation, layout, head = OPERATIONS[adapter.operation], layouts.of_adapter(adapter), HEADS[adapter.head]
    world = plain.grouping.world
    declared = adapter.supports & planning.meaningful(adapter)
    subgroups = [] if adapter.setup else list(groupings(world))[1:]  # a setup needs new ranks per group
    grouping: Grouping = draw(st.sampled_from([plain.grouping] * 4 * len(subgroups) + [plain.grouping, *subgroups]))

    tokens = [draw(_sizes(1100)) for _ in range(draw(_seldom(2, [1, 3])))]
    width, most = draw(_sizes(9000)), draw(st.sampled_from(MOST_ELEMENTS))
    # A pattern of rows makes a linear head's hidden states as wide as there are tokens.
    while (count := math.prod(tokens)) > 2 and count * max(width * grouping.size, count * head.is_fused) > most:
        tokens[tokens.index(max(tokens))] //= 2

    chosen = {}
    for name, values in {**operation.own_options, **{n: each.values for n, each in options.OPTIONS.items()}}.items():
        usable = [value for value in values if options.feature(name, value) in declared]
        if (value := draw(st.sampled_from([None] * (len(usable) or 1) + usable))) is not None:
            chosen[name] = value
    own_fields = {
        name: draw(_seldom(values[0], values[1:]))
        for name, values in {
            **operation.fuzzed_fields,
            **head.fuzzed_fields,
            **layout.fuzzed_fields(adapter, grouping.size),
        }.items()
    }
    for name in [name for name in own_fields if name.startswith("options.")]:
        if (value := own_fields.pop(name)) is not None:
            chosen[name.removeprefix("options.")] = value
    ignored = draw(_seldom(None, list(patterns.IGNORED))) if operation.ignoring in declared else None
    differentiable = [
        spec.name for spec in operation.arguments(adapter.head, adapter.conventions) if spec.differentiable
    ]
    return replace(
        plain,
        grouping=grouping,
        dtype=draw(st.sampled_from([dtype for dtype in DTYPES if dtype in adapter.dtypes])),
        tokens=tuple(tokens),
        width=width,
        split=draw(_seldom("even", ["ragged", "empty_first", "empty_last"] if "uneven" in declared else [])),
        padding=draw(_seldom(None, ["few", "shard"] if "padded" in declared else [])),
        rows=draw(
            st.sampled_from([name for name in patterns.ROWS if name not in ("classic", "lowest_columns", "decades")])
        ),
        scale=draw(st.sampled_from([1.0, 0.01, 3.0, 10.0, 30.0, 1000.0])),
        offset=draw(_seldom(0, [1, -1])),
        targets=draw(st.sampled_from([*patterns.TARGETS, *(["soft"] * 3 if "soft_labels" in declared else [])])),
        ignored=ignored,
        int32=draw(_seldom(False, [True])),
        upstream=draw(st.sampled_from(list(patterns.UPSTREAM))),
        non_finite=draw(st.sampled_from([None] * 150 + _NON_FINITE)),
        options={name: value for name, value in chosen.items() if name != "ignore_index" or ignored},
        reduction=draw(st.sampled_from([name for name in REDUCTIONS if name in adapter.reductions])),
        mode=draw(_seldom("train", ["autocast", "autocast", "no_grad", "frozen"])),
        frozen=frozenset(draw(_seldom((), [[name] for name in differentiable] if len(differentiable) > 1 else []))),
        memory=draw(_seldom("plain", ["leaf", "class_major", *_FORMS[1:]])),
        target_memory=draw(_seldom("plain", _FORMS[1:])),
        upstream_memory=draw(_seldom("plain", _FORMS[1:])),
    ).with_fields(own_fields)
