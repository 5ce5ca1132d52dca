"""Everything known about one case."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from conformance import layouts, operations
from conformance.calls import copies
from conformance.calls.caller import Scenario
from conformance.calls.invocation import Call
from conformance.cases import non_finite
from conformance.cases.case import Case
from conformance.cases.tensors import Inputs, Spec
from conformance.core.errors import SuiteFault
from conformance.instruments.observation import Outcome
from conformance.judge.compare import Comparison, compare
from conformance.operations.base import Judging
from conformance.tolerances.expected import Expected

Held = dict[int, dict[str, Tensor]]  # by global rank, then by name


@dataclass(frozen=True)
class Evidence:
    case: Case
    outcomes: dict[Scenario, Outcome]
    seed: int = 0
    judging: Judging = Judging()
    source: Callable[[int, int], Inputs] | None = None  # of inputs by group and variant, if not the case's own
    _inputs: dict[tuple[int, int], Inputs] = field(default_factory=dict, init=False)
    _expected: dict[tuple[int, int], dict[str, Expected]] = field(default_factory=dict, init=False)

    @functools.cached_property
    def specs(self) -> dict[str, Spec]:
        return operations.of(self.case).specs(self.case)

    @property
    def shared_outcomes(self) -> dict[Scenario, Outcome]:
        """The outcomes of all steps but those that concern only their own check."""
        return {scenario: outcome for scenario, outcome in self.outcomes.items() if not scenario.isolated}

    @property
    def plain_calls(self) -> dict[int, dict[int, Call]]:
        """The steps that are one plain call, by their variant of the inputs."""
        return {scenario.variant: self.calls(scenario) for scenario in self.outcomes if scenario.variant is not None}

    def inputs(self, group: int, variant: int = 0) -> Inputs:
        if (group, variant) not in self._inputs:
            make = self.source or functools.partial(operations.of(self.case).make, self.case, self.seed)
            self._inputs[group, variant] = make(group, variant)
        return self._inputs[group, variant]

    def expected(self, group: int, variant: int = 0) -> dict[str, Expected]:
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
                raise SuiteFault(f"bounding the {self.specs[name].label} in {case.problem.id}", torch.__version__)
        return found

    def with_outcomes(self, outcomes: dict[Scenario, Outcome]) -> "Evidence":
        other = replace(self, outcomes=outcomes)
        other._inputs.update(self._inputs)
        other._expected.update(self._expected)
        return other

    def calls(self, scenario: Scenario, index: int = 0) -> dict[int, Call]:
        """By global rank; empty if the step didn't run."""
        seen = self.outcomes[scenario].payloads if scenario in self.outcomes else {}
        return {rank: log.calls[index] for rank, log in seen.items() if len(log.calls) > index}

    def results(self, calls: dict[int, Call]) -> Held:
        """Every rank's returned values, or nothing if a rank has none."""
        held = {rank: call.results for rank, call in calls.items() if call.results}
        return held if len(held) == self.case.grouping.world else {}

    def gradients(self, calls: dict[int, Call]) -> Held:
        held = {
            rank: {name: value for name, value in call.gradients.items() if value is not None}
            for rank, call in calls.items()
            if call.gradients and all(value is not None for value in call.gradients.values())
        }
        return held if len(held) == self.case.grouping.world else {}

    def compare(self, held: Held, variant: int) -> Iterator[Comparison]:
        """The ranks' tensors against their parts of the right ones."""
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


_torch_settings = threading.RLock()


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """The caller's settings must not reach the reference, and its threads must not spin beside the ranks."""
    with _torch_settings:  # they are the process's, and runs may share it
        threads, dtype = torch.get_num_threads(), torch.get_default_dtype()
        torch.set_num_threads(1)
        torch.set_default_dtype(torch.float32)
        on_cpu = contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
        try:
            with torch.inference_mode(False), torch.autocast("cpu", enabled=False), on_cpu:
                yield
        finally:
            torch.set_num_threads(threads)
            torch.set_default_dtype(dtype)
