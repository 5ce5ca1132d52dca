"""Distillation fused with both models' linear heads, so that neither model's full logits ever exist."""

from types import EllipsisType

from torch import Tensor
from torch.distributed import ProcessGroup

from impls._core import dtensors, groups, ignored, validation
from impls._core.arguments import check_float, checked, constant, mask_as_ids
from impls._core.distillation_chunks import Recomputed, SinglePass
from impls._core.linear_autograd import check_linear, takes_single_pass
from impls._core.linear_schedule import facts, schedule_for
from impls.kernels import pair_interface as at
from impls.kernels.options import MASKED, Options


def linear_distillation(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    group: ProcessGroup | EllipsisType | None = ...,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    chunk_size: int | None = None,
    recompute: bool = False,
    skip_ignored: bool | None = None,
    divergence: str = "forward_kl",
    beta: float = 0.5,
    temperature: float | Tensor = 1.0,
    mask: Tensor | None = None,
    reduction: str = "none",
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    validate: bool = False,
    backend: str = "auto",
) -> Tensor:
    """``vocab_parallel_distillation`` of two ``F.linear``, with ``chunk_size`` rows of each at a time.

    A mean or sum takes four matrix products: forward makes the gradients too, and with a group it has an all-gather
    for each chunk, or two for the JSD. Per-token losses and ``recompute=True`` take six products and one all-gather,
    or eight and two for the JSD, since backward makes the chunks again. Either way backward has one all-reduce, of the
    hidden gradient.

    Args:
        hidden, weight, bias: the student's, as in ``linear_cross_entropy``, DTensors included.
        teacher_hidden, teacher_weight, teacher_bias: the teacher's, with the same tokens and classes. Its hidden size
            and its dtype may differ from the student's. They get no gradient.

    The other arguments are those of the two functions named.
    """
    hidden, bias = dtensors.whole(hidden), dtensors.bias_like(bias, weight)
    teacher_hidden, teacher_bias = dtensors.whole(teacher_hidden), dtensors.bias_like(teacher_bias, teacher_weight)
    group = groups.for_weight(group, weight)
    weight, group, vocab_start, vocab_size = dtensors.by_classes("weight", weight, 0, group, vocab_start, vocab_size)
    teacher_weight = dtensors.by_classes("teacher_weight", teacher_weight, 0, group, vocab_start, None).local
    ranks = groups.explicit(group)
    try:
        target = mask_as_ids("hidden", hidden, None if mask is None else dtensors.whole(mask))
        check_linear(hidden, weight, bias, target, chunk_size)
        _check_teacher(teacher_hidden, teacher_weight, teacher_bias, target, len(weight))
        options = checked(
            hidden,
            None if ranks else len(weight),
            divergence=divergence,
            beta=beta,
            ignore_index=None if mask is None else MASKED,
            reduction=reduction,
            vocab_start=groups.shard_start(ranks, len(weight), vocab_start),
            vocab_size=vocab_size,
            temperature=temperature,
            validate=validate,
            backend=backend,
        )
    except (TypeError, ValueError) as error:
        validation.refuse(error, ranks if validate else (), hidden)
        raise
    is_bounded = options.divergence != at.REVERSE_KL  # whose gradient grows with log(q / p)
    single_pass = takes_single_pass(hidden, recompute, is_bounded, options)
    schedule = schedule_for(target, chunk_size, skip_ignored, single_pass, options)
    if validate:
        target = validation.agree(facts(hidden, target, temperature, schedule), options, ranks, target)

    teachers_head = constant(teacher_weight), None if teacher_bias is None else constant(teacher_bias)

    def of_tokens(hidden: Tensor, teacher_hidden: Tensor, target: Tensor, options: Options) -> Tensor:
        return (SinglePass if single_pass else Recomputed).apply(
            hidden, weight, bias, teacher_hidden, *teachers_head, target, ranks, schedule, options
        )

    return ignored.without(of_tokens, [hidden, constant(teacher_hidden)], target, schedule.skips, options)


def _check_teacher(hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, classes: int) -> None:
    check_float("teacher_hidden", hidden, target.device)
    if hidden.ndim == 0 or hidden.shape[:-1] != target.shape:
        raise ValueError(
            f"teacher_hidden must have the student's tokens, {list(target.shape)}, got {list(hidden.shape)}"
        )
    check_linear(hidden, weight, bias, target, None, "teacher_")
    if len(weight) != classes:
        raise ValueError(f"teacher_weight must have the student's {classes} classes on this rank, got {len(weight)}")
