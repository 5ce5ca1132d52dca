"""Options that transform the logits before the softmax, one in each file."""

from torch import Tensor

from conformance.losses.cases.case import Case
from conformance.losses.cases.problem import Problem
from conformance.losses.cases.tensors import Inputs
from conformance.losses.options.base import Option
from conformance.losses.options.bias import Bias
from conformance.losses.options.candidates import Candidates
from conformance.losses.options.softcap import Softcap
from conformance.losses.options.temperature import Temperature
from conformance.losses.tolerances import rounding
from conformance.losses.tolerances.softmax import Logits, with_a_narrow_softmax

# In the order in which they act.
OPTIONS: dict[str, Option] = {each.name: each for each in (Bias(), Temperature(), Softcap(), Candidates())}


def in_use(problem: Problem) -> list[Option]:
    return [option for name, option in OPTIONS.items() if name in problem.options]


def feature(name: str, value: object) -> str:
    """Return what a loss must declare in ``supports`` to get this option. A ``value`` of True means a tensor."""
    return (OPTIONS[name].tensor_feature or name) if name in OPTIONS and value is True else name


def applied(case: Case, inputs: Inputs, z: Tensor) -> Tensor:
    """Apply the case's transforms to ``[tokens, columns]`` logits, and drop the padding: ``[tokens, classes]``."""
    for option in in_use(case.problem):
        z = option.apply(z, inputs.option(option.name))
    return z[:, : case.partition.classes]


def carried(case: Case, inputs: Inputs, z: Tensor, error: Tensor, strict: bool) -> Logits:
    """Apply the case's transforms to fp64 logits as ``applied`` does, and track their error and derivative.

    ``error`` is the absolute error that ``z`` already has: 0-d, or shaped as ``z``.
    """
    classes = case.partition.classes
    logits = Logits(z[:, :classes], error[:, :classes] if error.ndim else error, z.new_ones(()), z.new_zeros(()))
    # An option applied to 16-bit logits may round its result to 16 bits, as a plain torch op does.
    roundoff = 4 * rounding.unit(case) + (0 if strict else 2 * rounding.narrow_unit(case))
    for option in in_use(case.problem):
        logits = option.carry(case, logits, inputs.option(option.name), roundoff)
    return with_a_narrow_softmax(case, logits) if case.narrow_softmax else logits
