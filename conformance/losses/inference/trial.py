"""Trials of a ``Reading``, a guess at how to call a function: run it on tiny inputs, and compare with fp64 torch."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from conformance.core.ids import Grouping
from conformance.core.settings import Settings
from conformance.engine import failures
from conformance.engine.examiner import plain_torch
from conformance.engine.loading.reading import only_on_the_ranks
from conformance.engine.loading.references import Reference
from conformance.engine.loading.resolving import Implementation
from conformance.engine.observer import Observer
from conformance.engine.problems import Unsupported
from conformance.losses import planning
from conformance.losses.calls.caller import ONCE, Caller, Scenario
from conformance.losses.cases.case import Case
from conformance.losses.cases.problem import Problem
from conformance.losses.declaration import Adapter, layout_and_head
from conformance.losses.decorator import adapter
from conformance.losses.inference.reading import Reading
from conformance.losses.judge import rules
from conformance.losses.judge.evidence import Evidence
from conformance.ranks.instruments.observation import Outcome, Raised
from conformance.ranks.processes.local import LocalHost

TOKENS, WIDTH = (3, 4), 7  # all sizes differ, so that a result's shape identifies its axes
MOST_LOST = 6  # give up after this many crashes, since each needs new ranks; a hang counts as half of this


@dataclass(frozen=True)
class Returned:
    """One floating-point tensor in what a function returned."""

    source: str  # the expression that selects it, such as "result[0]"
    shape: tuple[int, ...]
    requires_grad: bool  # whether it requires a gradient
    is_dtensor: bool
    is_by_product: bool  # whether it looks like a by-product: all zeros, or the log-sum-exp of the logits


@dataclass(frozen=True)
class Fit:
    """How well one reading's results match the reference."""

    reading: Reading
    distance: float = math.inf  # largest error / largest reference value; 0 if the values are within tolerance
    message: str = ""  # the failure's message, if there is one
    explained: bool = False  # whether a fault hypothesis explains the error
    raised: bool = False
    gradient_fits: bool = False  # whether the gradients are within tolerance too
    communicates: bool = False  # whether it issued a collective
    error: Raised | None = None  # what the call raised

    @property
    def fits(self) -> bool:
        return self.distance == 0

    @property
    def is_refused(self) -> bool:
        """Whether the call could not be made, or the function turned it down on purpose."""
        return self.raised and (self.error is None or self.error.is_deliberate)

    @property
    def is_unfit(self) -> bool:
        """Whether the call was refused, or torch did not take the dtype or the shape of a tensor."""
        return self.is_refused or (self.raised and self.error is not None and self.error.kind == "RuntimeError")

    @property
    def rank(self) -> tuple[float, bool]:
        """Return a sort key, lowest best: the distance first, then whether the gradient is right."""
        return self.distance, not self.gradient_fits


def _tensors(value: Any, source: str = "result") -> Iterator[tuple[str, Tensor]]:
    """Yield (source expression, tensor) for each floating-point tensor nested in ``value``."""
    if isinstance(value, Tensor):
        yield from [(source, value)] if value.is_floating_point() else []
    elif isinstance(value, Mapping | tuple | list):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(each, f"{source}[{key!r}]".replace("'", '"'))
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _tensors(getattr(value, field.name), f"{source}.{field.name}")


def _look(caller: Caller) -> None:
    """Call the function forward once on a rank, and describe each returned tensor in ``caller.extra``."""
    first, *others = caller.inputs().tensors.values()
    lse = (first @ others[0].T if caller.case.problem.head == "linear" else first).logsumexp(-1).flatten()
    caller.rank.phase = "forward"
    with caller.rank.tracer.phase("forward"):
        returned = caller.invocation().call(caller.function)
    caller.extra = []
    for source, tensor in _tensors(returned):
        flat = (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach().float().cpu().flatten()
        aside = not flat.any() or (flat.shape == lse.shape and torch.allclose(flat, lse, 1e-4, 1e-4))
        caller.extra.append(
            Returned(source, tuple(tensor.shape), tensor.requires_grad, isinstance(tensor, DTensor), aside)
        )


LOOK = Scenario("look", _look)


def implementation(reading: Reading, spec: str = "", notes: tuple[str, ...] = ()) -> Implementation[Adapter]:
    """Build an ``Implementation`` from a reading. Only the ranks compile and run its generated source."""
    declared = adapter(**reading.declaration, setup=only_on_the_ranks if reading.setup else None)(only_on_the_ranks)
    reference = Reference(None, None, reading.name, reading.candidate.root, source=reading.source())
    return Implementation(reading.candidate.name, spec, declared, reference, notes=notes)


class Trial:
    """A pool of ranks on which readings are tried, one call at a time."""

    def __init__(self, settings: Settings) -> None:
        self._observer = Observer(LocalHost(settings), settings.timeout)
        self._lost = 0

    def close(self) -> None:
        self._observer.close(gently=False)

    def look(self, reading: Reading) -> list[Returned] | str:
        """Call the function on one rank. Return a description of each tensor it returns, or why there is none."""
        if isinstance(seen := self._observe(reading, LOOK, 1, {}), str):
            return seen
        outcome = seen[1]
        return outcome.payloads[0].extra or "the result has no float tensor" if outcome.finished else _why(outcome)

    def fit(self, reading: Reading, ranks: int = 1, **fields: Any) -> Fit:
        """Run forward and backward on ``ranks`` ranks and judge both. ``fields`` change the test's ``Problem``."""
        if isinstance(seen := self._observe(reading, ONCE, ranks, fields), str):
            return Fit(reading, message=seen, raised=True)
        case, outcome = seen
        with plain_torch():
            evidence = Evidence(case, {ONCE: outcome})
            calls, communicates = evidence.calls(ONCE), any(outcome.traffic.counts.values())
            if (values := rules.of_results(evidence, calls, 0)) is None:
                error = outcome.errors.get(0)
                return Fit(
                    reading, message=_why(outcome), raised=outcome.refused, communicates=communicates, error=error
                )
            if values.status != "passed":
                return Fit(reading, _distance(evidence), values.message, values.explained, communicates=communicates)
            gradient = rules.of_gradients(evidence, calls, 0) or failures.unfinished(outcome)
        return Fit(reading, 0, gradient.message, gradient.explained, False, gradient.status == "passed", communicates)

    def _observe(
        self, reading: Reading, scenario: Scenario, ranks: int, fields: dict[str, Any]
    ) -> tuple[Case, Outcome] | str:
        """Make the calls of ``scenario`` on the ranks. Return the case and what the ranks did, or why nothing ran."""
        if self._lost >= MOST_LOST:
            return "no more calls were tried, after repeated hangs or crashes"
        tried = implementation(reading)
        layout, head = layout_and_head(reading.layout)
        problem = Problem("trial", Grouping(ranks, ranks), layout=layout, head=head, tokens=TOKENS, width=WIDTH)
        try:
            case = planning.fit(problem.with_fields({"scale": 2.0, "slow_network": False} | fields), tried.declaration)
        except Unsupported as reason:
            return str(reason)
        where = self._observer.host.place(ranks, tried.declaration.devices, may_assert=False)
        *_, outcome = self._observer.observe(tried, case, [scenario], 0, where).values()
        self._lost += 0 if outcome.lost is None else MOST_LOST // 2 if outcome.lost.kind == "hang" else 1
        return case, outcome


def _why(outcome: Outcome) -> str:
    return failures.unfinished(outcome).message.splitlines()[0]


def _distance(evidence: Evidence) -> float:
    """Return the largest error of any output, relative to that output's largest reference value. Never 0."""
    held = evidence.results(evidence.calls(ONCE))
    parts = [part for part in (evidence.compare(held, 0) if held else ()) if part.got.numel()]
    errors = ((part.got - part.value).abs().max() / part.value.abs().max().clamp(min=1e-30) for part in parts)
    return max((float(error.nan_to_num(1e30, 1e30)) for error in errors), default=math.inf) or 1e-30
