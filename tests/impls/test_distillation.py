"""The divergences, where the suite's table does not go: known values, relative accuracy, memory and bad input."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.profiler import profile

import conformance
import impls
from conformance.adapters import ours
from impls.kernels import native_backend
from impls.kernels.options import DIVERGENCES
from impls.top_k import KINDS
from tests.impls.pair_cases import (
    agree_on_random_pairs,
    count_a_probability_too_small_for_fp32,
    keep_small_divergences,
)
from tests.impls.rehearsal import as_if_on_a_gpu, ends_in_a_device_assert
from tests.marks import slow

STUDENT, TEACHER = torch.tensor([0.0, 1, 2, 3]), torch.tensor([3.0, 1, 0, 2])


def test_known_values_on_two_ranks(on_ranks):
    def run(rank):
        student, teacher, group = STUDENT.chunk(2)[rank], TEACHER.chunk(2)[rank], dist.group.WORLD
        dense = [impls.vocab_parallel_distillation(student, teacher, group=group, divergence=d) for d in DIVERGENCES]
        top = TEACHER.log_softmax(0).topk(2)
        cut = [impls.vocab_parallel_top_k_distillation(student, *top, group=group, top_k=kind) for kind in KINDS]
        return [float(each) for each in dense + cut]

    right = pytest.approx([1.630743, 1.021504, 0.262705, 2.578280, 1.694860, 1.659560, 1.575657], abs=1e-6)
    assert on_ranks(2, run) == [right, right]


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_random_pairs_agree_with_plain_torch(backend):
    agree_on_random_pairs(backend, 60)


@pytest.mark.parametrize("backend", ["native", slow("torch")])
def test_random_pairs_with_a_soft_cap_agree_with_plain_torch(backend):
    agree_on_random_pairs(backend, 60, softcap=3.0)


def test_known_values_with_a_soft_cap_on_two_ranks(on_ranks):
    def run(rank):
        student, teacher, how = (
            STUDENT.chunk(2)[rank],
            TEACHER.chunk(2)[rank],
            {"group": dist.group.WORLD, "softcap": 2},
        )
        dense = [impls.vocab_parallel_distillation(student, teacher, divergence=d, **how) for d in DIVERGENCES]
        fused = impls.linear_distillation(torch.ones(1), student[:, None], torch.ones(1), teacher[:, None], **how)
        top = (2 * (TEACHER / 2).tanh()).log_softmax(0).topk(2)
        cut = [impls.vocab_parallel_top_k_distillation(student, *top, top_k=kind, **how) for kind in KINDS]
        return [float(each) for each in (*dense, fused, *cut)]

    right = pytest.approx([0.578443, 0.487458, 0.119503, 1.79969, 0.578443, 0.685567, 0.502776, 0.511636], abs=1e-6)
    assert on_ranks(2, run) == [right, right]


@pytest.mark.parametrize("isa", range(native_backend.instruction_set()))
@pytest.mark.slow
def test_so_they_do_on_narrower_instruction_sets(isa, monkeypatch):
    monkeypatch.setattr(native_backend, "instruction_set", lambda: isa)
    agree_on_random_pairs("native", 40, seed=1)
    agree_on_random_pairs("native", 20, seed=1, softcap=3.0)
    keep_small_divergences("native")


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_small_divergence_keeps_its_relative_accuracy_at_large_logits(backend):
    keep_small_divergences(backend)


@pytest.mark.parametrize("divergence", DIVERGENCES[:3])
def test_an_equal_teacher_gives_exactly_0_with_a_soft_cap(divergence):
    logits = torch.randn(3, 5000, generator=torch.Generator().manual_seed(0)) * 30
    assert impls.vocab_parallel_distillation(logits, logits, divergence=divergence, softcap=30.0).tolist() == [0, 0, 0]


@pytest.mark.parametrize("divergence", DIVERGENCES[:3])
def test_an_equal_teacher_gives_exactly_0(divergence):
    logits = torch.randn(3, 5000, generator=torch.Generator().manual_seed(0)) * 30 + 1e4
    assert impls.vocab_parallel_distillation(logits, logits, divergence=divergence).tolist() == [0, 0, 0]


def test_a_tail_far_below_the_rounding_of_1_is_exact():
    student, teacher = torch.tensor([0.0, -50.0, -60.0]), torch.tensor([0.5]).log()
    loss = impls.vocab_parallel_top_k_distillation(student, teacher, torch.tensor([0]), top_k="tail")
    assert float(loss) == pytest.approx(math.log(0.5) + 25 - math.log1p(math.exp(-10)) / 2, rel=1e-6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("divergence", DIVERGENCES)
@pytest.mark.parametrize("softcap", [None, 2.0])
def test_padding_in_a_top_k_changes_nothing(kind, divergence, softcap):
    student, (log_probs, ids) = STUDENT.clone().requires_grad_(), TEACHER.log_softmax(0).topk(2)
    found = []
    for more in (0, 2):
        teacher = F.pad(log_probs, (0, more), value=-math.inf), F.pad(ids, (0, more), value=-1)
        loss = impls.vocab_parallel_top_k_distillation(
            student, *teacher, top_k=kind, divergence=divergence, softcap=softcap
        )
        found.append((loss, torch.autograd.grad(loss, student)))
    torch.testing.assert_close(*found)


def test_a_teacher_may_come_from_inference_mode():
    student, weight = torch.randn(2, 4, requires_grad=True), torch.eye(4)
    with torch.inference_mode():
        teacher, teacher_weight = torch.randn(2, 4), torch.eye(4)
    for loss in (
        impls.vocab_parallel_distillation(student, teacher),
        impls.linear_distillation(student, weight, teacher, teacher_weight),
    ):
        torch.testing.assert_close(torch.autograd.grad(loss.sum(), student)[0], student.softmax(1) - teacher.softmax(1))


def saved_bytes(call, *inputs):
    """Of what backward keeps, beside the inputs."""
    kept = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.setdefault(t.data_ptr(), t), lambda t: t):
        call(*inputs)
    return sum(tensor.nbytes for address, tensor in kept.items() if address not in [t.data_ptr() for t in inputs])


@pytest.mark.parametrize("divergence", DIVERGENCES)
def test_only_a_few_numbers_for_each_token_are_saved(divergence):
    student, teacher = torch.randn(7, 900, requires_grad=True), torch.randn(7, 900)
    weights = torch.randn(300, 900, requires_grad=True), torch.randn(300, 900)

    def dense(*inputs):
        return impls.vocab_parallel_distillation(*inputs, divergence=divergence)

    def fused(*inputs):
        return impls.linear_distillation(*inputs, divergence=divergence)

    assert saved_bytes(dense, student, teacher) == 7 * 64
    assert saved_bytes(fused, student, weights[0], teacher, weights[1]) == 7 * 64


@pytest.mark.parametrize("skip_ignored", [False, True])
@pytest.mark.parametrize("divergence", DIVERGENCES)
def test_the_fused_form_is_the_dense_one_and_leaves_out_masked_tokens(divergence, skip_ignored):
    torch.manual_seed(0)
    student = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 5, 4), (9, 4), (9,))]
    teacher = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 5, 6), (9, 6), (9,))]
    options = {"divergence": divergence, "beta": 0.3, "temperature": torch.rand(2, 5) + 0.5, "vocab_size": 8}
    options["mask"] = mask = torch.rand(2, 5) < 0.6
    right = impls.vocab_parallel_distillation(F.linear(*student), F.linear(*teacher), **options)
    spoiled = [side[0].masked_fill(~mask[..., None], math.nan) for side in (student, teacher)]
    options |= {"bias": student[2], "teacher_bias": teacher[2], "chunk_size": 3, "skip_ignored": skip_ignored}
    got = impls.linear_distillation(spoiled[0], student[1], spoiled[1], teacher[1], **options)
    torch.testing.assert_close(got, right)
    ours, theirs = (
        torch.autograd.grad(each.square().sum(), student + teacher, allow_unused=True) for each in (got, right)
    )
    torch.testing.assert_close(ours[:3], theirs[:3])
    assert ours[3:] == (None, None, None)


def heads(dtype=torch.float64):
    """The student's hidden states, weight and bias, and the teacher's: 10 tokens and 9 classes."""
    torch.manual_seed(0)
    student = [torch.randn(shape).to(dtype).requires_grad_() for shape in ((2, 5, 4), (9, 4), (9,))]
    return student, [torch.randn(shape).to(dtype) for shape in ((2, 5, 6), (9, 6), (9,))]


@pytest.mark.parametrize(
    ("options", "products", "all_gathers"),
    [
        *(({"divergence": each, "reduction": "mean"}, 4, 6 if each == "jsd" else 3) for each in DIVERGENCES),
        ({"reduction": "sum"}, 4, 3),
        ({"reduction": "mean", "recompute": True}, 6, 1),
        ({"reduction": "mean", "recompute": True, "divergence": "jsd"}, 8, 2),
        ({"reduction": "none"}, 6, 1),
    ],
    ids=str,
)
def test_three_fused_chunks_on_two_ranks_trade_products_for_collectives(on_ranks, options, products, all_gathers):
    def run(rank):
        (hidden, weight, _), (teacher_hidden, teacher_weight, _) = heads()
        group, part = dist.group.WORLD, slice(5 * rank, 5 * rank + 5)
        before = group._get_sequence_number_for_group()
        with profile() as recorded:
            own = {"group": group, "vocab_start": part.start, "chunk_size": 4}
            loss = impls.linear_distillation(
                hidden, weight[part], teacher_hidden, teacher_weight[part], **own, **options
            )
            to_hidden, to_weight = torch.autograd.grad(loss.sum(), (hidden, weight))
        dense = {name: value for name, value in options.items() if name != "recompute"}
        logits = hidden @ weight.T, teacher_hidden @ teacher_weight.T
        right = impls.vocab_parallel_distillation(*logits, group=None, backend="torch", **dense)
        right_to_hidden, right_to_weight = torch.autograd.grad(right.sum(), (hidden, weight))
        torch.testing.assert_close((loss, to_hidden, to_weight[part]), (right, right_to_hidden, right_to_weight[part]))
        made = sum(event.name in ("aten::mm", "aten::addmm") for event in recorded.events())
        return made, group._get_sequence_number_for_group() - before

    assert on_ranks(2, run) == [(3 * products, all_gathers + 1)] * 2


@pytest.mark.parametrize("skip_ignored", [False, True])
@pytest.mark.parametrize("divergence", DIVERGENCES)
def test_a_fused_mean_in_one_pass_has_the_gradients_of_the_dense_one(divergence, skip_ignored):
    student, teacher = heads()
    options = {"divergence": divergence, "beta": 0.3, "temperature": torch.rand(2, 5) + 0.5, "vocab_size": 8}
    options |= {"mask": torch.rand(2, 5) < 0.6, "reduction": "mean"}
    right = impls.vocab_parallel_distillation(F.linear(*student), F.linear(*teacher), **options)
    spoiled = [side[0].masked_fill(~options["mask"][..., None], math.nan) for side in (student, teacher)]
    options |= {"bias": student[2], "teacher_bias": teacher[2], "chunk_size": 3, "skip_ignored": skip_ignored}
    got = impls.linear_distillation(spoiled[0], student[1], spoiled[1], teacher[1], **options)
    torch.testing.assert_close(got, right)
    torch.testing.assert_close(torch.autograd.grad(got * -3, student), torch.autograd.grad(right * -3, student))


@pytest.mark.parametrize("divergence", DIVERGENCES)
def test_an_fp16_gradient_neither_overflows_nor_vanishes_on_a_gpu(divergence):
    """In the first token the sides disagree as far as they can; in the second the gradient is about 1e-8."""
    student, teacher = (
        torch.tensor(rows).half() for rows in ([[3.0, 3, -30], [0, -9, -9]], [[-30, 3.0, 30], [0, -8, -9]])
    )
    options = {"divergence": divergence, "temperature": 0.5, "reduction": "sum"}
    right = impls.vocab_parallel_distillation(wide := student.double().requires_grad_(), teacher.double(), **options)
    for token, loss_scale in enumerate((1.0, 2.0**14)):
        hidden, identity = student[token].clone().requires_grad_(), torch.eye(3).half()
        with as_if_on_a_gpu():
            loss = impls.linear_distillation(hidden, identity, teacher[token], identity, **options)
            (got,) = torch.autograd.grad(loss * loss_scale, hidden)
        expected = torch.autograd.grad(right * loss_scale, wide, retain_graph=True)[0][token]
        torch.testing.assert_close(got[1].double(), expected[1], rtol=2**-7, atol=0)


@pytest.mark.parametrize(
    ("teacher", "options", "error", "words"),
    [
        (torch.zeros(2, 4), {}, ValueError, "the student's shape"),
        (torch.zeros(2, 3).long(), {}, TypeError, "teacher must have dtype"),
        (torch.zeros(2, 3), {"divergence": "kl"}, ValueError, "'forward_kl', 'reverse_kl'"),
        (torch.zeros(2, 3), {"divergence": "jsd", "beta": 1}, ValueError, "beta must be above 0 and below 1"),
        (torch.zeros(2, 3), {"mask": torch.ones(2)}, TypeError, "mask must have dtype bool"),
        (torch.zeros(2, 3), {"mask": torch.ones(3).bool()}, ValueError, "mask must have the shape"),
        (torch.zeros(2, 3), {"temperature": torch.zeros(2)}, ValueError, "temperature must be positive"),
        (torch.zeros(2, 3), {"vocab_start": 1}, ValueError, "gap at 0:1"),
    ],
)
def test_bad_input_is_named(teacher, options, error, words):
    with pytest.raises(error, match=words):
        impls.vocab_parallel_distillation(torch.zeros(2, 3), teacher, **options)


BAD_TOP_K = [
    ([-1.0, -2.0], [0, 3], "teacher_ids holds class id 3"),
    ([-1.0, -2.0], [0, -1], "class id -1"),
    ([-1.0, -2.0], [1, 1], "a class twice"),
    ([4.0, 2.0], [0, 1], "Logits are accepted only"),
    ([-0.5, -0.5], [0, 1], "add up to more than 1"),
    ([-0.01, -3.0], [0, 1], "add up to more than 1"),
    ([math.inf, -3.0], [0, 1], "a value above 0"),
]


@pytest.mark.parametrize(("log_probs", "ids", "words"), BAD_TOP_K)
def test_a_bad_top_k_raises_on_a_cpu_and_asserts_on_a_gpu_unless_masked(log_probs, ids, words):
    inputs = torch.zeros(1, 3, requires_grad=True), torch.tensor([log_probs]), torch.tensor([ids])
    with pytest.raises(ValueError, match=words):
        impls.vocab_parallel_top_k_distillation(*inputs)
    with ends_in_a_device_assert():
        impls.vocab_parallel_top_k_distillation(*inputs)
    assert impls.vocab_parallel_top_k_distillation(*inputs, mask=torch.tensor([False])).tolist() == [0]


def adapter(*choices):
    function, declaration = ours.distilling(*choices)
    return conformance.adapter(name="-".join(choices), **declaration)(function)


OTHERS = [
    adapter("vocab", "soft_cross_entropy"),
    adapter("linear", "jsd"),
    *(adapter("vocab", *choice) for choice in itertools.product(DIVERGENCES, KINDS)),
]


@pytest.mark.slow
def test_the_choices_that_have_no_name_conform():
    report = conformance.check(OTHERS, level="quick", world_sizes=2, k="top_k_ or every_option", strict=True)
    assert report.ok, str(report)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_probability_too_small_for_fp32_still_counts(backend):
    count_a_probability_too_small_for_fp32(backend)
