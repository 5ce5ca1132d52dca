"""Where in the model a wrong gradient comes from: by the activations if they can be matched, else by the parameters."""

import itertools
import math
from dataclasses import dataclass, replace

from conformance.core.wording import listing, percent
from conformance.training.judge import gaps
from conformance.training.judge.evidence import Evidence
from conformance.training.judge.gaps import Gap
from conformance.training.judge.traces import module_of


@dataclass(frozen=True)
class Place:
    text: str
    module: str | None = None
    phase: str = ""  # "forward", "loss" or "backward", where the activations show which


def locate(evidence: Evidence) -> Place | None:
    """Locate a step's wrong gradient. A clip spreads a fault over all parameters, so the unclipped step may help."""
    place, unclipped = _in_step(evidence), evidence.unclipped
    if (place is None or not (place.module or place.phase)) and unclipped and unclipped.wrong and not unclipped.data:
        other = _in_step(unclipped)
        if other and other.module:
            return replace(other, text=f"in step {unclipped.number}, {other.text}")
    return place


def is_forward_right(evidence: Evidence) -> bool:
    """Return whether the last activation that can be compared is well within its tolerance."""
    points = list(evidence.trace.forward)
    return bool(points) and evidence.trace.forward[points[-1]].relative <= evidence.tolerance.forward(points[-1]) / 2


def _in_step(evidence: Evidence) -> Place | None:
    trace = evidence.trace
    if not trace.forward:
        return _by_parameters(evidence)
    if not is_forward_right(evidence):
        return _in_forward(evidence)
    last = list(trace.forward)[-1]
    forward = "forward is right" if last == trace.output else f"forward is right up to {_words(last)}"
    place = _in_backward(evidence)
    is_seen_inside = any(module_of(point) for point in trace.backward)
    if place is None and math.isfinite(evidence.whole.error()):
        place = _only_parameters(evidence) if is_seen_inside else _by_parameters(evidence)
    return replace(place, text=f"{forward}. {place.text[0].upper()}{place.text[1:]}") if place else Place(forward)


def _in_forward(evidence: Evidence) -> Place | None:
    found, points = evidence.trace.forward, list(evidence.trace.forward)
    first = next((point for point in points if found[point].relative > evidence.tolerance.forward(point)), None)
    if first is None:
        return None
    how = f"{_words(first)}, which {how_wrong(found[first])}"
    if first == points[0]:
        return Place(f"forward differs already at {how}", module_of(first) or None, "forward")
    right = points[points.index(first) - 1]
    text = f"forward is right up to {_words(right)}, and first differs at {how}"
    return Place(text, _between(evidence, right, first, wrong=first), "forward")


def _in_backward(evidence: Evidence) -> Place | None:
    found, points = evidence.trace.backward, list(evidence.trace.backward)
    wrong = [point for point in points if found[point].relative > evidence.tolerance.backward(point)]
    if not wrong:
        return None
    if wrong[-1] == points[-1]:
        return Place(f"the gradient is wrong from the loss on, already at {_words(wrong[-1])}", None, "loss")
    right = points[points.index(wrong[-1]) + 1]
    text = f"in backward, all is right from the loss down to {_words(right)}, and wrong from {_words(wrong[-1])} on"
    text += _multiple(evidence, found[wrong[-1]], evidence.tolerance.backward(wrong[-1]))
    return Place(text, _between(evidence, wrong[-1], right, wrong=wrong[-1]), "backward")


def _only_parameters(evidence: Evidence) -> Place:
    """Describe wrong gradients of parameters, where those of all activations are right."""
    factors = [row.gap.factor for row in evidence.trace.weights if row.gap.rr]
    if factors and max(factors) - min(factors) > 2 * evidence.tolerance.factor * max(map(abs, factors)):
        return Place("the rows do not count in the loss as they do in the reference", None, "loss")
    text, wrong = "so are the activations' gradients, up to a factor", _in_order(evidence, evidence.wrong)
    shared = _common(*map(owner_of, wrong))
    is_one_module = bool(shared) and shared in {*_called(evidence), *map(owner_of, wrong)}
    telling = [name for name, gap in evidence.gradients.items() if gap.worst.size > evidence.allowed[name]]
    if len(wrong) >= len(telling) or (2 * len(wrong) > len(telling) and not is_one_module):
        return Place(text)
    text += f". Only the gradient of {listing(wrong)} is wrong{_of_parameters(evidence, wrong)}"
    return Place(text, (shared if is_one_module else owner_of(wrong[-1])) or None)


def _by_parameters(evidence: Evidence) -> Place | None:
    order = _in_order(evidence, [name for name, gap in evidence.gradients.items() if gap.worst.size])
    wrong = [name for name in order if name in evidence.wrong]
    if not wrong or wrong[-1] == order[-1]:
        return None
    right = order[order.index(wrong[-1]) + 1]
    text = f"the gradients are right from {order[-1]} down to {right}, and the first wrong one is that of {wrong[-1]}"
    return Place(text + _of_parameters(evidence, wrong[-1:]), owner_of(wrong[-1]) or None)


def _of_parameters(evidence: Evidence, names: list[str]) -> str:
    gap = gaps.total(evidence.gradients[name].worst for name in names)
    return _multiple(evidence, gap, gaps.ratio(sum(evidence.allowed[name] for name in names), gap.size))


def _multiple(evidence: Evidence, gap: Gap, tolerance: float) -> str:
    """Return a line that says so if a wrong gradient is a multiple of the right one, and otherwise ""."""
    if not gap.size or gap.error(gap.factor) > min(tolerance * abs(gap.factor) * gap.size, gap.error() / 4):
        return ""
    return f"\nthere the gradient is {times(evidence, gap.factor)}"


def fitting_counts(evidence: Evidence, factor: float) -> list[str]:
    """Word the counts of ranks and micro-batches that would give a factor, unless a mean of means would too.

    Another step may show less of that factor, behind a clip. If it shows more, the factor comes from something else.
    """
    low, high = sorted((factor, 1.0))
    others = (step.whole.factor for step in evidence.run if step.wrong and step.is_off_by_a_factor)
    if evidence.is_off_by_a_factor and not all(0.9 * low <= other <= 1.1 * high for other in others):
        return []
    return [
        words
        for count, words in evidence.part_counts
        if min(abs(factor * count - 1), abs(factor / count - 1)) <= evidence.tolerance.factor
        and not evidence.has_idle_parts
    ]


def times(evidence: Evidence, factor: float) -> str:
    counts = " and ".join(fitting_counts(evidence, factor))
    return f"{factor:.4g} times the reference's" + (f", and the {evidence.WHO} has {counts}" if counts else "")


def how_wrong(gap: Gap) -> str:
    """Finish a sentence that begins with a wrong tensor's name."""
    if math.isinf(gap.error()):
        return "is not finite"
    if not gap.size:
        return f"has the norm {gap.error():.2g}, and the reference's is 0"
    return f"is off by {percent(gap.relative)} of its norm"


def _between(evidence: Evidence, earlier: str, later: str, wrong: str) -> str | None:
    """Return the innermost module whose code runs between two points, or else the module of the ``wrong`` one."""
    after = module_of(earlier) if _side(earlier) == "input" else owner_of(module_of(earlier))
    before = module_of(later) if _side(later) == "output" else owner_of(module_of(later))
    shared = _common(after, before)
    return (shared if shared and shared in _called(evidence) else module_of(wrong)) or None


def _in_order(evidence: Evidence, names: list[str]) -> list[str]:
    """Sort parameters by when the reference's forward first calls their modules, if it is known for all."""
    called = {module: index for index, module in enumerate(_called(evidence))}
    if all(owner_of(name) in called for name in names):
        return sorted(names, key=lambda name: called[owner_of(name)])
    return names


def _called(evidence: Evidence) -> list[str]:
    points = (point for rank in evidence.right.ranks for record in rank.passes for point in record.points)
    return list(dict.fromkeys(map(module_of, points)))


def _side(point: str) -> str:
    return point.rsplit(" ", 2)[1]


def _words(point: str) -> str:
    return f"the {_side(point)} of {module_of(point) or 'the model'}"


def owner_of(name: str) -> str:
    return name.rpartition(".")[0]


def _common(*modules: str) -> str:
    levels = zip(*(module.split(".") for module in modules), strict=False)
    return ".".join(parts[0] for parts in itertools.takewhile(lambda parts: len(set(parts)) == 1, levels))
