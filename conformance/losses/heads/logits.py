"""The loss is given the logits themselves."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from conformance.losses.cases import drawing
from conformance.losses.cases.case import Case
from conformance.losses.cases.patterns import Array, RowSource
from conformance.losses.cases.tensors import PER_LOGIT, Spec
from conformance.losses.heads.base import Head
from conformance.losses.tolerances import expected
from conformance.losses.tolerances.expected import Expected


class Logits(Head):
    name = "logits"
    is_fused = False

    def factors(self, conventions: Mapping[str, str]) -> tuple[Spec, ...]:
        return (Spec("logits", PER_LOGIT, differentiable=True, factor=True),)

    def draw(self, case: Case, row_source: RowSource) -> tuple[list[Array], Array]:
        rows = drawing.rows(case, row_source)
        return self.factored(case, rows), rows

    def factored(self, case: Case, rows: Array) -> list[Array]:
        return [drawing.padded(case, rows)]

    def logits(self, factors: Sequence[Tensor]) -> Tensor:
        return factors[0].double().reshape(-1, factors[0].shape[-1])

    def logits_error(self, case: Case, factors: Sequence[Tensor], logits: Tensor) -> Tensor:
        return logits.new_zeros(())

    def gradients(
        self, case: Case, factors: Sequence[Tensor], exact: Tensor, own: Tensor, tolerance: Tensor
    ) -> list[Expected]:
        return [expected.per_token(case, exact, own, tolerance)]
