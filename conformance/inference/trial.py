"""Trying one reading on real ranks, on a tiny input, against the suite's own reference."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from conformance.calls.caller import ONCE, Caller, Scenario
from conformance.calls.observer import Observer
from conformance.cases.case import Case
from conformance.cases.problem import Problem, Unsupported
from conformance.core.ids import Grouping, layout_and_head
from conformance.core.settings import Settings
from conformance.decorators.adapter import adapter
from conformance.inference.reading import Reading
from conformance.instruments.observation import Outcome
from conformance.judge import rules
from conformance.judge.evidence import Evidence, plain_torch
from conformance.loader.references import Reference
from conformance.loader.resolving import Implementation
from conformance.plans import planning
from conformance.processes.local import LocalHost

TOKENS, WIDTH = (3, 4), 7  # no two axes are alike, so that none can pass for another
MOST_LOST = 6  # hangs and crashes, each of which costs new ranks


@dataclass(frozen=True)
class Returned:
    """One floating-point tensor in what a function returned."""

    source: str
    shape: tuple[int, ...]
    learns: bool
    is_dtensor: bool
    is_aside: bool  # all zeros, or the logits' log-sum


@dataclass(frozen=True)
class Fit:
    reading: Reading
    distance: float = math.inf  # the largest error of the values, over the largest right one; 0 if they are in bound
    words: str = ""  # for what is wrong, if anything
    explained: bool = False  # by a known cause
    raised: bool = False
    has_its_gradient: bool = False
    talks: bool = False  # whether it issued a collective

    @property
    def fits(self) -> bool:
        return self.distance == 0

    @property
    def rank(self) -> tuple[float, bool]:
        """Less is better."""
        return self.distance, not self.has_its_gradient


def _tensors(value: Any, source: str = "result") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield from [(source, value)] if value.is_floating_point() else []
    elif isinstance(value, Mapping | tuple | list):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(each, f"{source}[{key!r}]".replace("'", '"'))
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _tensors(getattr(value, field.name), f"{source}.{field.name}")


def _look(caller: Caller) -> None:
    first, *others = caller.inputs().tensors.values()
    log_sum = (first @ others[0].T if caller.case.problem.head == "linear" else first).logsumexp(-1).flatten()
    caller.rank.phase = "forward"
    with caller.rank.tracer.phase("forward"):
        returned = caller.invocation().call(caller.function)
    caller.extra = []
    for source, tensor in _tensors(returned):
        flat = (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach().float().cpu().flatten()
        aside = not flat.any() or (flat.shape == log_sum.shape and torch.allclose(flat, log_sum, 1e-4, 1e-4))
        caller.extra.append(
            Returned(source, tuple(tensor.shape), tensor.requires_grad, isinstance(tensor, DTensor), aside)
        )


LOOK = Scenario("look", _look)


def implementation(reading: Reading, spec: str = "", notes: tuple[str, ...] = ()) -> Implementation:
    declared = adapter(**reading.declaration, setup=_elsewhere if reading.setup else None)(_elsewhere)
    reference = Reference(None, None, reading.name, reading.subject.root, source=reading.source())
    return Implementation(reading.subject.name, spec, declared, reference, notes=notes)


def _elsewhere(*arguments: Any, **keywords: Any) -> None:
    raise RuntimeError("a reading's code is loaded only on the ranks")


class Trial:
    def __init__(self, settings: Settings) -> None:
        self._host = LocalHost(settings)
        self._observer = Observer(self._host, settings.timeout)
        self._lost = 0

    def close(self) -> None:
        self._observer.close(gently=False)

    def look(self, reading: Reading) -> list[Returned] | str:
        """What it returns on one rank, or why it doesn't."""
        if isinstance(seen := self._observe(reading, LOOK, 1, {}), str):
            return seen
        outcome = seen[1]
        return outcome.payloads[0].extra or "it returns no tensor" if outcome.finished else _why(outcome)

    def fit(self, reading: Reading, ranks: int = 1, **fields: Any) -> Fit:
        """``fields`` are those of a problem."""
        if isinstance(seen := self._observe(reading, ONCE, ranks, fields), str):
            return Fit(reading, words=seen, raised=True)
        case, outcome = seen
        with plain_torch():
            evidence = Evidence(case, {ONCE: outcome})
            calls, talks = evidence.calls(ONCE), any(outcome.traffic.counts.values())
            if (values := rules.of_results(evidence, calls, 0)) is None:
                return Fit(reading, words=_why(outcome), raised=outcome.refused, talks=talks)
            if values.status != "passed":
                return Fit(reading, _distance(evidence), values.message, values.explained, talks=talks)
            gradient = rules.of_gradients(evidence, calls, 0) or rules.unfinished(outcome)
        return Fit(reading, 0, gradient.message, gradient.explained, False, gradient.status == "passed", talks)

    def _observe(
        self, reading: Reading, scenario: Scenario, ranks: int, fields: dict[str, Any]
    ) -> tuple[Case, Outcome] | str:
        if self._lost >= MOST_LOST:
            return "it was given up on, after hangs or crashes"
        tried = implementation(reading)
        layout, head = layout_and_head(reading.layout)
        problem = Problem(
            "trial", layout, Grouping(ranks, ranks), head=head, edition=1, tokens=TOKENS, width=WIDTH, scale=2.0
        )
        try:
            case = planning.fit(replace(problem, **fields), tried.adapter)
        except Unsupported as reason:
            return str(reason)
        where = self._host.place(ranks, tried.adapter.devices, False)
        *_, outcome = self._observer.observe(tried, case, [scenario], 0, where).values()
        self._lost += 0 if outcome.lost is None else MOST_LOST // 2 if outcome.lost.kind == "hang" else 1
        return case, outcome


def _why(outcome: Outcome) -> str:
    return rules.unfinished(outcome).message.splitlines()[0]


def _distance(evidence: Evidence) -> float:
    held = evidence.results(evidence.calls(ONCE))
    parts = [part for part in (evidence.compare(held, 0) if held else ()) if part.got.numel()]
    errors = ((part.got - part.value).abs().max() / part.value.abs().max().clamp(min=1e-30) for part in parts)
    return max((float(error.nan_to_num(1e30, 1e30)) for error in errors), default=math.inf) or 1e-30
