"""The data from which the checks judge one test case: what the ranks returned, and what they should have."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from conformance.core.errors import SuiteFault
from conformance.losses import layouts, operations
from conformance.losses.calls import copies
from conformance.losses.calls.caller import Scenario
from conformance.losses.calls.invocation import Call
from conformance.losses.cases import non_finite
from conformance.losses.cases.case import Case
from conformance.losses.cases.tensors import Inputs, Spec
from conformance.losses.judge.compare import Comparison, compare
from conformance.losses.operations.base import Judging
from conformance.losses.tolerances.expected import Expected
from conformance.ranks.instruments.observation import Outcome

TensorsByRank = dict[int, dict[str, Tensor]]  # by global rank, then by name


@dataclass(frozen=True)
class Evidence:
    """A test case and what the ranks saw in each *scenario* (a script of calls), with its reference computed on demand.

    In the methods, ``group`` numbers a group of ranks, and ``variant`` one of the case's random sets of inputs.
    """

    case: Case
    outcomes: dict[Scenario, Outcome]
    seed: int = 0
    judging: Judging = Judging()
    source: Callable[[int, int], Inputs] | None = None  # (group, variant) -> inputs, in place of the case's own
    _inputs: dict[tuple[int, int], Inputs] = field(default_factory=dict, init=False)
    _expected: dict[tuple[int, int], dict[str, Expected]] = field(default_factory=dict, init=False)

    @functools.cached_property
    def specs(self) -> dict[str, Spec]:
        return operations.of(self.case).specs(self.case)

    @functools.cached_property
    def with_a_narrow_softmax(self) -> "Evidence":
        """The same evidence, with tolerances that allow the loss a softmax in the input's 16 bits."""
        return replace(self, case=replace(self.case, narrow_softmax=True), source=self.inputs)

    @property
    def shared_outcomes(self) -> dict[Scenario, Outcome]:
        """The outcomes that any check may judge: all but those of ``isolated`` scenarios, which belong to one check."""
        return {scenario: outcome for scenario, outcome in self.outcomes.items() if not scenario.isolated}

    @property
    def plain_calls(self) -> dict[int, dict[int, Call]]:
        """The calls that are just one forward and backward, by variant of the inputs and then by global rank."""
        return {scenario.variant: self.calls(scenario) for scenario in self.outcomes if scenario.variant is not None}

    def inputs(self, group: int, variant: int = 0) -> Inputs:
        """Return the unsharded inputs, regenerated from the seed, before any NaN or infinity is planted in them."""
        if (group, variant) not in self._inputs:
            make = self.source or functools.partial(operations.of(self.case).make, self.case, self.seed)
            self._inputs[group, variant] = make(group, variant)
        return self._inputs[group, variant]

    def expected(self, group: int, variant: int = 0) -> dict[str, Expected]:
        """Return the unsharded reference value and tolerance of each result and gradient, by name."""
        if (group, variant) not in self._expected:
            self._expected[group, variant] = self._expect(self.inputs(group, variant))
        return self._expected[group, variant]

    def _expect(self, inputs: Inputs) -> dict[str, Expected]:
        case, operation = self.case, operations.of(self.case)
        if case.problem.non_finite:
            planted = non_finite.plant(case, self.specs, inputs)
            found = operation.expect(case, planted.meant, self.judging)
            found = {name: each.relaxed(self.specs[name], planted.tokens) for name, each in found.items()}
        else:
            found = operation.expect(case, inputs, self.judging)
        for name, each in found.items():
            if not each.is_sound():
                doing = f"computing the tolerance of the {self.specs[name].label} in {case.problem.id}"
                raise SuiteFault(doing, torch.__version__)
        return found

    def with_outcomes(self, outcomes: dict[Scenario, Outcome]) -> "Evidence":
        """Return a copy with other outcomes, which reuses the inputs and reference values computed so far."""
        other = replace(self, outcomes=outcomes)
        other._inputs.update(self._inputs)
        other._expected.update(self._expected)
        return other

    def calls(self, scenario: Scenario, index: int = 0) -> dict[int, Call]:
        """Return call number ``index`` of the scenario by global rank, for the ranks that got that far."""
        seen = self.outcomes[scenario].payloads if scenario in self.outcomes else {}
        return {rank: log.calls[index] for rank, log in seen.items() if len(log.calls) > index}

    def results(self, calls: dict[int, Call]) -> TensorsByRank:
        """Return every rank's returned values, or {} if any rank has none."""
        held = {rank: call.results for rank, call in calls.items() if call.results}
        return held if len(held) == self.case.grouping.world else {}

    def gradients(self, calls: dict[int, Call]) -> TensorsByRank:
        """Return every rank's gradients, or {} if any rank lacks one."""
        held = {
            rank: {name: value for name, value in call.gradients.items() if value is not None}
            for rank, call in calls.items()
            if call.gradients and all(value is not None for value in call.gradients.values())
        }
        return held if len(held) == self.case.grouping.world else {}

    def compare(self, held: TensorsByRank, variant: int) -> Iterator[Comparison]:
        """Compare the ranks' tensors ``held`` with their parts of the reference, after adding up any partial sums."""
        case, layout = self.case, layouts.of(self.case)
        for group, members in enumerate(case.grouping.members):
            for spec in (self.specs[name] for name in held.get(members[0], ())):
                whole = self.expected(group, variant)[spec.name]
                if whole.interchangeable is not None:
                    whole = whole.arranged_as(self._assembled(spec, [held[rank][spec.name] for rank in members], whole))
                for piece in layout.pieces(case, spec):
                    terms = [held[members[rank]][spec.name] for rank in piece.ranks]
                    region = layout.region(case, spec, piece.ranks[0])
                    region = copies.region_of_extremes(case, region) if spec.has_tokens else region
                    yield compare(case, spec, members[piece.ranks[0]], group, region, terms, whole.times(piece.factor))

    def _assembled(self, spec: Spec, parts: list[Tensor], like: Expected) -> Tensor:
        whole = torch.zeros_like(like.value)
        for rank, part in enumerate(parts):
            whole[layouts.of(self.case).region(self.case, spec, rank)] = part.double()
        return whole
