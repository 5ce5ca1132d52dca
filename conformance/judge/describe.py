"""Words for a numeric failure: its worst element, and where the wrong ones lie."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from conformance.cases.case import Case
from conformance.judge.compare import Comparison
from conformance.judge.evidence import Evidence, Finding

MAP_ROWS, MAP_COLUMNS = 48, 96
_OVER_CLASSES = ("logits", "softmax")


def verdict(evidence: Evidence, comparisons: Sequence[Comparison], variant: int = 0) -> Finding:
    worst = max(comparisons, key=lambda comparison: comparison.share)
    if worst.share <= 1:
        return Finding("passed", share=worst.share)
    case, at = evidence.case, worst.local_index
    got, value, bound = (float(tensor[at]) for tensor in (worst.got, worst.value, worst.bound))
    label = worst.name if worst.name in case.returns else f"gradient of the {worst.name}"
    excess = f" ({worst.share:.3g} x the bound)" if math.isfinite(worst.share) else ""
    shown = _distinguish(got, value)
    lines = [f"rank {worst.rank}, {label}{place(case, worst.name, worst.index)}: got {shown[0]}, expected {shown[1]}"]
    lines[0] += excess

    shares = whole_shares(evidence, comparisons, worst, variant)
    if shares.numel() > 1:
        wrong = shares > 1
        pattern = _pattern(case, worst.name, wrong, evidence.inputs(worst.group, variant).target)
        lines.append(f"{int(wrong.sum()):,} of {wrong.numel():,} elements are wrong{pattern}")
    kind = "wrong values" if math.isfinite(got) else "NaN" if math.isnan(got) else "infinite values"
    record: dict[str, Any] = {"tensor": worst.name, "rank": worst.rank, "index": list(worst.index)}
    record |= {"got": got, "expected": value, "bound": bound}
    if shares.numel() > 1:
        record["map"] = _map(case, worst.name, shares > 1)
    return Finding("failed", "\n".join(lines), f"{kind} in the {label}", worst.share, record)


def whole_shares(evidence: Evidence, comparisons: Sequence[Comparison], worst: Comparison, variant: int) -> Tensor:
    """The worst comparison's tensor put together again: each element's largest share on any rank."""
    whole = torch.zeros_like(evidence.expected(worst.group, variant)[worst.name].value)
    for part in comparisons:
        if (part.name, part.group) == (worst.name, worst.group):
            whole[part.region] = torch.maximum(whole[part.region], part.shares)
    return whole


def place(case: Case, name: str, index: tuple[int, ...]) -> str:
    """Where an index of the whole tensor ``name`` is, as the end of a phrase."""
    if not index:
        return ""
    if name in ("weight", "bias"):
        return f" at class {index[0]}" + "".join(f", feature {feature}" for feature in index[1:])
    token, rest = index[: len(case.tokens)], index[len(case.tokens) :]
    words = [f"token ({', '.join(map(str, token))})"] if token else []
    if rest and name in _OVER_CLASSES:
        words.append(f"class {rest[0]}")
        if rest[0] >= case.real_classes:
            words.append("which is padding")
        elif len(case.class_sizes) > 1 and case.layout != "sequence":
            if rest[0] in case.class_edges:
                words.append("the first column of its shard")
            elif rest[0] + 1 in case.class_edges:
                words.append("the last column of its shard")
    elif rest:
        words.append(f"feature {rest[0]}")
    return " at " + ", ".join(words)


def _map(case: Case, name: str, wrong: Tensor) -> dict[str, Any]:
    """A small picture of the wrong elements: each row's bits in hex, and the shard edges as fractions."""
    classes = [edge / case.class_edges[-1] for edge in case.class_edges[1:-1]] if case.layout != "sequence" else []
    tokens = [[edge / sum(sizes) for edge in itertools.accumulate(sizes[:-1])] for sizes in case.token_sizes] + [[], []]
    edges: tuple[list[float], list[float]]
    if name in ("weight", "bias"):
        axes, grid, edges = "features down, classes across", wrong.reshape(len(wrong), -1).T, ([], classes)
    elif name in (*_OVER_CLASSES, "hidden"):
        across = "features" if name == "hidden" else "classes"
        axes, grid = f"tokens down, {across} across", wrong.reshape(-1, wrong.shape[-1])
        edges = (tokens[0], [] if name == "hidden" else classes)
    else:
        axes, grid, edges = (
            "the first token axis down, the others across",
            wrong.reshape(len(wrong), -1),
            (tokens[0], tokens[1]),
        )
    size = (min(len(grid), MAP_ROWS), min(grid.shape[1], MAP_COLUMNS))
    pooled = torch.nn.functional.adaptive_max_pool2d(grid[None].float(), size)[0].int().tolist()
    rows = [f"{int(''.join(map(str, row)), 2):x}" for row in pooled]
    return {"axes": axes, "rows": rows, "columns": size[1], "row_edges": edges[0], "column_edges": edges[1]}


def _distinguish(a: float, b: float) -> tuple[str, str]:
    """Both numbers, with enough digits to tell them apart."""
    digits = next((n for n in range(4, 16) if f"{a:.{n}g}" != f"{b:.{n}g}"), 15) + 2
    return f"{a:.{digits}g}", f"{b:.{digits}g}"


def _pattern(case: Case, name: str, wrong: Tensor, target: Tensor) -> str:
    if wrong.all() or case.targets == "soft" or name in ("weight", "bias"):
        return ""
    tokens = wrong.reshape(target.numel(), -1)
    ids, hit = target.reshape(-1).long(), tokens.any(1)
    if case.ignored and (ids[hit] == case.options["ignore_index"]).all():
        return ", all at ignored tokens"
    edges = torch.tensor(case.class_edges)
    for offset, which in ((0, "first"), (1, "last")):
        if hit.sum() > 1 and case.width > 1 and torch.isin(ids[hit] + offset, edges).all():
            return f", all at tokens whose target is a shard's {which} column"
    if name in _OVER_CLASSES:
        rows, columns = tokens.nonzero().unbind(1)
        if (columns == ids[rows]).all():
            return ", all at the target's column"
        if (columns >= case.real_classes).all():
            return ", all in the padding"
    return ""
