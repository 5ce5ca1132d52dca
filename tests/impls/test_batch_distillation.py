"""Distillation on a batch whose rows or positions are split over ranks."""

import pytest
import torch
import torch.distributed as dist

import impls

STUDENT, TEACHER = torch.tensor([0.0, 1, 2, 3]), torch.tensor([3.0, 1, 0, 2])
KL = 1.630743  # of those two; an equal teacher gives 0
# Rank 0 keeps one token, whose loss is KL. Rank 1 keeps three, of which one has that loss.
TEACHERS = torch.stack([TEACHER, STUDENT, STUDENT])
MASKS = torch.tensor([[True, False, False], [True, True, True]])


def of_logits(student, **keywords):
    return impls.vocab_parallel_distillation(student, TEACHERS, **keywords)


def fused(student, **keywords):
    return impls.linear_distillation(student, torch.eye(4), TEACHERS, torch.eye(4), **keywords)


def recomputed(student, **keywords):
    return fused(student, recompute=True, **keywords)


def top_4(student, **keywords):
    return impls.vocab_parallel_top_k_distillation(student, *TEACHERS.log_softmax(-1).topk(4), **keywords)


LOSSES = [of_logits, fused, recomputed, top_4]
# The keywords, each rank's loss in units of KL, and the first token's gradient in units of q - p.
KNOWN = [
    ({"reduction": "mean", "combine": "same"}, 2 / 4, 1 / 4),  # a mean of the ranks' means would be 2 / 3
    ({"reduction": "mean", "combine": "sum"}, 1 / 4, 1 / 4),
    ({"reduction": "mean", "combine": "mean"}, 2 / 4, 2 / 4),
    ({"reduction": "mean", "num_tokens": 10, "combine": "same"}, 2 / 10, 1 / 10),
    ({"reduction": "mean", "num_tokens": torch.tensor(10), "combine": "mean"}, 2 / 10, 2 / 10),
    ({"reduction": "sum", "validate": True, "combine": "same"}, 2, 1),
]


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("split", ["sp_group", "dp_group"])
def test_known_values_where_the_ranks_keep_different_numbers_of_tokens(on_ranks, loss, split):
    def run(rank):
        for keywords, value, slope in KNOWN:
            student = STUDENT.repeat(3, 1).requires_grad_()
            got = loss(student, group=None, mask=MASKS[rank], **{split: dist.group.WORLD}, **keywords)
            (gradient,) = torch.autograd.grad(got, student)
            assert got.item() == pytest.approx(value * KL, abs=1e-6), keywords
            torch.testing.assert_close(gradient[0], slope * (STUDENT.softmax(0) - TEACHER.softmax(0)))

    on_ranks(2, run)


@pytest.mark.parametrize("loss", LOSSES)
def test_num_tokens_needs_a_mean(loss):
    with pytest.raises(ValueError, match="num_tokens is the divisor of a mean"):
        loss(STUDENT.repeat(3, 1), num_tokens=3)


@pytest.mark.parametrize("loss", LOSSES)
def test_validate_finds_a_combine_that_differs(on_ranks, loss):
    def run(rank):
        keywords = {"group": None, "dp_group": dist.group.WORLD, "reduction": "mean", "validate": True}
        with pytest.raises(ValueError, match="combine must match across ranks"):
            loss(STUDENT.repeat(3, 1), combine=("same", "mean")[rank], **keywords)

    on_ranks(2, run)


def test_a_bad_teacher_id_on_one_rank_raises_on_both(on_ranks):
    def run(rank):
        teacher = torch.tensor([[-1.0]]), torch.tensor([[9 * rank]])
        keywords = {"group": None, "dp_group": dist.group.WORLD, "reduction": "mean", "combine": "same"}
        with pytest.raises(ValueError, match="shard 1 of dp x sp: teacher_ids holds class id 9"):
            impls.vocab_parallel_top_k_distillation(STUDENT[None], *teacher, **keywords)

    on_ranks(2, run)


@pytest.mark.slow
@pytest.mark.parametrize("loss", LOSSES)
def test_one_graph_gives_the_eager_result(on_ranks, loss):
    def run(rank):
        keywords = {"group": None, "dp_group": dist.group.WORLD, "reduction": "mean", "softcap": 2.0, "combine": "same"}

        def function(student):
            return loss(student, mask=MASKS[rank], **keywords)

        student = STUDENT.repeat(3, 1).requires_grad_()
        results = [each(student) for each in (function, torch.compile(function, fullgraph=True, backend="aot_eager"))]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(each, student) for each in results))

    on_ranks(2, run)
