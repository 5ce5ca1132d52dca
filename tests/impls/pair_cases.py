"""Random pairs of rows on which a back end's divergences must agree with plain torch in fp64."""

import math
import random

import pytest
import torch

import impls
from impls.kernels.options import DIVERGENCES
from impls.top_k import KINDS

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def plain(student, teacher, divergence, beta):
    """From log-probabilities that are finite."""

    def kl(one, other):
        return (one.exp() * (one - other)).sum(-1)

    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
    return {
        "forward_kl": kl(teacher, student),
        "reverse_kl": kl(student, teacher),
        "jsd": beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture),
        "soft_cross_entropy": -(teacher.exp() * student).sum(-1),
    }[divergence]


def cut_to(logs, ids, kind):
    chosen = logs.gather(-1, ids)
    if kind == "tail":
        return torch.cat([chosen, logs.scatter(-1, ids, -math.inf).logsumexp(-1, keepdim=True)], -1)
    return chosen if kind == "raw" else chosen.log_softmax(-1)


def agree_on_random_pairs(backend, trials, seed=0, softcap=None):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    for _ in range(trials):
        width, step = rng.choice([3, 8, 17, 200, 600, 1023, 2048, 2049, 4104]), rng.choice([1, 1, 2])
        tokens, classes = rng.choice([(), (3,), (1, 2), (2, 1, 2)]), rng.choice([width, rng.randint(3, width)])
        student = (torch.randn(*tokens, width * step) * rng.choice([1, 5])).to(rng.choice(DTYPES))[..., ::step]
        teacher = (student * rng.choice([0, 1]) + torch.randn(*tokens, width) * rng.choice([0.1, 2])).to(
            rng.choice(DTYPES)
        )
        masked = rng.choice([0, rng.randrange(classes - 2)])
        masked = 0 if softcap else masked  # a cap lifts -inf to -softcap
        student[..., :masked] = teacher[..., :masked] = -math.inf
        temperature, mask = torch.rand(tokens) + 0.5, torch.rand(tokens) < 0.8
        how = {"divergence": rng.choice(DIVERGENCES), "beta": rng.choice([0.001, 0.3, 0.9])}
        options = how | {"temperature": temperature, "mask": mask, "vocab_size": classes, "backend": backend}

        exact = student.double().requires_grad_()
        options["softcap"] = softcap
        sides = [side[..., masked:classes] / temperature[..., None] for side in (exact, teacher.double())]
        sides = [(softcap * (side / softcap).tanh() if softcap else side).log_softmax(-1) for side in sides]
        if kind := rng.choice([None, None, None, *KINDS]):
            log_probs, ids = sides[1].topk(rng.randint(1, min(5, classes - masked - 1)))
            sides = [cut_to(side, ids, kind) for side in sides]
            given = log_probs * temperature[..., None] if kind == "renormalised" else log_probs
            got = impls.vocab_parallel_top_k_distillation(
                student.requires_grad_(), given, ids + masked, top_k=kind, **options
            )
        else:
            got = impls.vocab_parallel_distillation(student.requires_grad_(), teacher, **options)
        right, upstream = plain(*sides, **how) * mask, torch.randn(tokens)
        torch.testing.assert_close(got.double(), right, rtol=1e-5, atol=1e-5)
        (got,), (right,) = (
            torch.autograd.grad(got, student, upstream),
            torch.autograd.grad(right, exact, upstream.double()),
        )
        torch.testing.assert_close(got.double(), right, rtol=max(2e-5, torch.finfo(student.dtype).eps), atol=2e-5)


def keep_small_divergences(backend):
    """They are 1e-5 or less, which is the size of the rounding in a plain fp32 loss of such logits."""
    torch.manual_seed(0)
    for scale, offset in ((1, 0), (3, 1000), (30, 0)):
        teacher = torch.randn(2, 3000) * scale + offset
        student = teacher + torch.randn(2, 3000) * 1e-3
        sides = [(side.double() - offset).log_softmax(-1) for side in (student, teacher)]
        for divergence in DIVERGENCES[:3]:
            got = impls.vocab_parallel_distillation(student, teacher, divergence=divergence, backend=backend)
            torch.testing.assert_close(got.double(), plain(*sides, divergence, 0.5), rtol=1e-3, atol=1e-14)


def leave_out_many_classes(backend):
    """A tail beside 70 chosen classes, which fill the ends of rows that start at any offset from a vector."""
    torch.manual_seed(0)
    student, teacher = torch.randn(3, 4103).bfloat16(), torch.randn(3, 4103)
    for side in (student, teacher):
        side[:, :9] += 12
        side[:, -9:] += 12
    sides = [side.double().log_softmax(-1) for side in (student, teacher)]
    log_probs, ids = sides[1].topk(70)
    got = impls.vocab_parallel_top_k_distillation(student, log_probs, ids, top_k="tail", backend=backend)
    right = plain(*(cut_to(side, ids, "tail") for side in sides), "forward_kl", 0.5)
    torch.testing.assert_close(got.double(), right, rtol=1e-6, atol=0)


def keep_a_nan_whose_upstream_gradient_is_0(backend):
    """As autograd does. Only a mask makes a row's gradient 0 whatever it holds."""
    student, teacher = torch.tensor([[math.nan, 0, 1]] * 2, requires_grad=True), torch.zeros(2, 3).log_softmax(-1)
    ids = torch.tensor([[0, 1]] * 2)
    for divergence in DIVERGENCES:
        how = {"divergence": divergence, "mask": torch.tensor([True, False]), "backend": backend}
        top_k = [impls.vocab_parallel_top_k_distillation(student, teacher[:, :2], ids, top_k=k, **how) for k in KINDS]
        for loss in (impls.vocab_parallel_distillation(student, teacher, **how), *top_k):
            (gradient,) = torch.autograd.grad(loss, student, torch.zeros(2))
            assert gradient[0, :2].isnan().all(), divergence
            assert not gradient[1].any(), divergence


def count_a_probability_too_small_for_fp32(backend):
    """Such a class costs infinity if the other model rules it out, and still something against fp32's lowest number."""
    lowest = torch.finfo(torch.float32).min
    for width, place in ((3, 0), (3, 2), (9000, 0), (9000, 8999)):
        for unlikely, other in ((-89, lowest), (-95, lowest), (-95, -math.inf), (-300, -math.inf), (-1e4, -math.inf)):
            weighting, judged = torch.zeros(2, width)
            weighting[place], judged[place], judged[1] = unlikely, other, 2
            p, log_q = weighting.double().softmax(-1), judged.double().log_softmax(-1)
            soft = -(p * log_q)[p > 0].sum()
            kl = soft + torch.xlogy(p, p).sum()
            for divergence, right in (("forward_kl", kl), ("reverse_kl", kl), ("soft_cross_entropy", soft)):
                sides = (weighting, judged) if divergence == "reverse_kl" else (judged, weighting)
                got = impls.vocab_parallel_distillation(*sides, divergence=divergence, backend=backend)
                torch.testing.assert_close(got.double(), right, rtol=1e-4, atol=1e-7)


def refuse_a_teacher_with_no_tail(backend):
    def loss(student, teacher, k, **options):
        options = {"divergence": "reverse_kl", "top_k": "tail", "backend": backend} | options
        return impls.vocab_parallel_top_k_distillation(student, *teacher.log_softmax(-1).topk(k), **options)

    student = torch.zeros(4)
    for teacher, k in (([20.0, 0, 0, 0], 1), ([20.0, 0, 0, 0], 2), ([1.0, 0, -50, -50], 2), ([0.3, 0, -50, -50], 2)):
        teacher = torch.tensor(teacher)
        with pytest.raises(ValueError, match=r"needs the teacher's tail.*'renormalised'"):
            loss(student, teacher, k)
        assert loss(student, teacher, k, mask=torch.tensor(False)) == 0
        assert loss(student, teacher, k, divergence="jsd").isfinite()
        assert loss(student, teacher, 4).isfinite()
    teacher = torch.tensor([20.0, 0, 0, 0], dtype=torch.float64)
    sides = [cut_to(side.double().log_softmax(-1), torch.tensor([0]), "tail") for side in (student, teacher)]
    torch.testing.assert_close(loss(student, teacher, 1), plain(*sides, "reverse_kl", 0.5).float())
    with pytest.raises(ValueError, match="add up to more than 1"):
        impls.vocab_parallel_top_k_distillation(student, torch.full((2,), -0.6), torch.arange(2), backend=backend)
