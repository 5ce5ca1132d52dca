"""Everything known about one case, and what a check makes of it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from conformance.cases import layouts
from conformance.cases.case import Case
from conformance.cases.inputs import Inputs, make
from conformance.judge.compare import Comparison, compare
from conformance.judge.expectation import Expected, expect
from conformance.observation import Call, Outcome

Held = dict[int, dict[str, Tensor]]  # by global rank, then by name


@dataclass(frozen=True)
class Finding:
    status: str
    message: str = ""
    cause: str | None = None  # shared by failures that are likely one fault
    share: float | None = None
    worst: dict[str, Any] | None = None


PASSED = Finding("passed")


def failed(cause: str, message: str) -> Finding:
    return Finding("failed", message, cause)


@dataclass(frozen=True)
class Evidence:
    case: Case
    outcomes: dict[str, Outcome]  # by step
    seed: int = 0
    strict: bool = False
    device: str = "cpu"
    _known: dict[tuple[int, int], tuple[Inputs, dict[str, Expected]]] = field(default_factory=dict)

    def inputs(self, group: int, variant: int = 0) -> Inputs:
        return self._solve(group, variant)[0]

    def expected(self, group: int, variant: int = 0) -> dict[str, Expected]:
        return self._solve(group, variant)[1]

    def _solve(self, group: int, variant: int) -> tuple[Inputs, dict[str, Expected]]:
        if (group, variant) not in self._known:
            made = make(self.case, self.seed, group, variant)
            self._known[group, variant] = made, expect(self.case, made, self.strict, self.device)
        return self._known[group, variant]

    def calls(self, step: str, index: int = 0) -> dict[int, Call]:
        """By global rank; empty if the step didn't run."""
        observations = self.outcomes[step].observations if step in self.outcomes else {}
        return {rank: o.calls[index] for rank, o in sorted(observations.items()) if len(o.calls) > index}

    def compare(self, held: Held, variant: int) -> Iterator[Comparison]:
        """Each rank's tensors against its part of the right ones."""
        for group, members in enumerate(self.case.grouping.members):
            for position, rank in enumerate(members):
                for name, got in held.get(rank, {}).items():
                    if name == "hidden" and self.case.conventions["hidden_grad"] == "partial":
                        if position:
                            continue
                        got = sum((held[other][name].double() for other in members[1:]), got.double())
                    region = layouts.holding(self.case, position).region(name)
                    if name == "softmax" and self.case.layout == "mesh":
                        region = ()  # the suite gathered the DTensor
                    yield compare(self.case, name, rank, group, region, got, self.expected(group, variant)[name])
