"""An operation: the log of the sum of each row's exponentials."""

import torch

from conformance.losses import heads, options
from conformance.losses.cases import drawing, table
from conformance.losses.cases.problem import edition
from conformance.losses.cases.tensors import Inputs
from conformance.losses.operations import OPERATIONS
from conformance.losses.operations.base import Operation
from conformance.losses.tolerances import expected
from conformance.losses.tolerances.softmax import Softmax


class LogSumExp(Operation):
    name = "log_sum_exp"
    layouts = ("vocab",)
    families = edition(2, *table.SCALES, *table.SHARDS)
    features = frozenset()
    ignoring = "mask"

    def arguments(self, head, conventions):
        return list(heads.HEADS[head].factors(conventions))

    def draw(self, case, row_source, bad_id):
        arrays, _ = heads.of(case).draw(case, row_source)
        specs = self.arguments(case.problem.head, case.conventions)
        tensors = {spec.name: drawing.as_tensor(case, spec, array) for spec, array in zip(specs, arrays, strict=True)}
        kept = torch.ones(case.tokens, dtype=torch.bool)
        return Inputs(tensors, {}, drawing.upstream(case, row_source.rng, self.results(case), kept), kept)

    def expect(self, case, inputs, judging):
        head, factors = heads.of(case), list(inputs.tensors.values())
        raw, upstream = head.logits(factors), inputs.upstream["loss"].double().reshape(-1, 1)
        rows = Softmax(case, options.carried(case, inputs, raw, head.logits_error(case, factors, raw), judging.strict))
        value, gradient = rows.lse[:, 0], upstream * rows.p
        gradients = head.gradients(case, factors, gradient, gradient, upstream.abs() * rows.p_error)
        found = dict(zip(inputs.tensors, gradients, strict=True))
        return found | {"loss": expected.per_token(case, value, value, rows.lse_error[:, 0])}


OPERATIONS[LogSumExp.name] = LogSumExp()
