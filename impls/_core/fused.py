"""Running a fused loss once ``prologue.prepare`` has checked its arguments."""

from torch import Tensor

from impls._core import agreement, distillation_chunks, ignored, linear_autograd
from impls._core.arguments import constant
from impls._core.prologue import Call, Head
from impls.kernels.options import Options


def cross_entropy(head: Head, call: Call) -> Tensor:
    """Compute the cross-entropy of a linear head: a scalar, or ``[...]`` with the reduction "none"."""
    assert call.schedule is not None
    function = linear_autograd.SinglePass if call.schedule.single_pass else linear_autograd.Recomputed

    def of_tokens(hidden: Tensor, target: Tensor, options: Options) -> Tensor:
        return function.apply(hidden, head.weight, head.bias, target, head.groups, call.shard, call.schedule, options)

    return ignored.without_ignored(of_tokens, [head.rows], call.target, call.schedule.skips, call.options)


def divergence(head: Head, teacher: linear_autograd.Factors, call: Call) -> Tensor:
    """Compute the divergence between the student's linear head and the teacher's hidden states, weight and bias."""
    assert call.schedule is not None
    function = distillation_chunks.SinglePass if call.schedule.single_pass else distillation_chunks.Recomputed
    teacher_weight, teacher_bias = constant(teacher[1]), None if teacher[2] is None else constant(teacher[2])

    def of_tokens(hidden: Tensor, teacher_hidden: Tensor, target: Tensor, options: Options) -> Tensor:
        factors = hidden, head.weight, head.bias, teacher_hidden, teacher_weight, teacher_bias
        return function.apply(*factors, target, head.groups, call.shard, call.schedule, options)

    states = [head.rows, constant(teacher[0])]
    options = agreement.with_hidden_states(call.options, states[1], call.target) if head.groups else call.options
    return ignored.without_ignored(of_tokens, states, call.target, call.schedule.skips, options)
