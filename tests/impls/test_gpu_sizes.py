"""On a real GPU, at a real size: every divergence on its tuned tiles, the candidates' kernels, and a fused model.

Each is also ``rehearsed`` on a CPU, in small.
"""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import impls
from impls.kernels.options import DIVERGENCES
from tests.impls.rehearsal import as_if_on_a_gpu
from tests.impls.test_gpu import jsd_of, kl_of, refusing_host_syncs
from tests.impls.test_lazy_logits import FUSED, IDS, LABELS, Toy

SIZES = {"cuda": (8192, 4096, 128256), "cpu": (96, 40, 1001)}  # tokens, features and classes
CANDIDATES = 64
PLAIN = {
    "forward_kl": kl_of,
    "reverse_kl": lambda student, teacher: kl_of(teacher, student),
    "jsd": jsd_of,
    "soft_cross_entropy": lambda student, teacher: F.cross_entropy(student, teacher.softmax(-1), reduction="none"),
}


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", id="rehearsed")])
def device(request):
    torch.manual_seed(0)
    with as_if_on_a_gpu() if request.param == "cpu" else contextlib.nullcontext():
        yield request.param


def assert_gradient_close(got, right, tolerance):
    """Each element to within that part of itself and its row's mean size, or to the dtype's smallest step."""
    info = torch.finfo(got.dtype)
    allowed = tolerance * (right.abs() + right.abs().mean(-1, keepdim=True)) + info.smallest_normal * info.eps
    assert ((got - right).abs() <= allowed).all()


@pytest.mark.parametrize("softcap", [None, 5.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("divergence", DIVERGENCES)
def test_each_divergence_is_right_on_rows_of_a_real_width(divergence, dtype, softcap, device):
    student, teacher = torch.randn(2, 32, SIZES[device][2], dtype=dtype, device=device)
    losses = impls.vocab_parallel_distillation(
        student.requires_grad_(), teacher, divergence=divergence, softcap=softcap
    )
    wide = student.detach().double().requires_grad_()
    right = PLAIN[divergence](*(softcap * (x / softcap).tanh() if softcap else x for x in (wide, teacher.double())))
    torch.testing.assert_close(losses.double(), right, rtol=1e-4, atol=0)
    gradients = torch.autograd.grad(losses.sum(), student)[0], torch.autograd.grad(right.sum(), wide)[0]
    assert_gradient_close(*gradients, max(torch.finfo(dtype).eps, 1e-4))


@pytest.mark.parametrize("way", [{}, {"recompute": True}, {"chunk_size": 32}], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_each_way_of_the_fused_head_is_right_with_no_host_sync(dtype, way, device):
    tokens, features, classes = SIZES[device]
    hidden, weight = (torch.randn(rows, features, device=device) for rows in (tokens // 4, classes))
    inputs = hidden.to(dtype).requires_grad_(), (weight / features**0.5).to(dtype).requires_grad_()
    target = torch.randint(classes, (len(hidden),), device=device)
    with refusing_host_syncs() if device == "cuda" else contextlib.nullcontext():
        loss, predictions = impls.linear_cross_entropy(*inputs, target, reduction="sum", return_predictions=True, **way)
        gradients = torch.autograd.grad(loss * 64, inputs)
    wide = [each.detach().double().requires_grad_() for each in inputs]
    logits = F.linear(*wide)
    right = F.cross_entropy(logits, target, reduction="sum")
    torch.testing.assert_close(loss.double(), right, rtol=1e-5, atol=0)
    assert (logits.amax(1) - logits.gather(1, predictions[:, None])[:, 0]).max() < 1e-4
    for got, exact in zip(gradients, torch.autograd.grad(right * 64, wide), strict=True):
        assert_gradient_close(got, exact, 4 * torch.finfo(dtype).eps)


def drawn_candidates(tokens, classes, device):
    """Distinct ids with a varying amount of padding, and a target among them. Class 0 is every token's candidate."""
    stride = (classes - 1) // CANDIDATES
    ids = 1 + torch.arange(CANDIDATES) * stride + torch.randint(stride, (tokens, CANDIDATES))
    ids[:, 0], counts = 0, torch.randint(1, CANDIDATES + 1, (tokens, 1))
    target = ids.gather(1, (torch.rand(tokens, 1) * counts).long())[:, 0]
    return ids.masked_fill(torch.arange(CANDIDATES) >= counts, -1).to(device), target.to(device)


def over_candidates(logits, candidates, target):
    """The targets' log-probs and the entropies, stacked."""
    is_padding = candidates < 0
    logs = logits.gather(1, candidates.clamp(min=0)).double().masked_fill(is_padding, -torch.inf).log_softmax(-1)
    probabilities, logs = logs.exp(), logs.masked_fill(is_padding, 0)
    return torch.stack([(logs * (candidates == target[:, None])).sum(-1), -(probabilities * logs).sum(-1)])


@pytest.mark.parametrize("is_fused", [False, True])
def test_log_probs_over_candidates_are_right_at_a_real_size(is_fused, device):
    tokens, features, classes = SIZES[device]
    candidates, target = drawn_candidates(tokens, classes, device)
    hidden, weight = (torch.randn(rows, features, dtype=torch.bfloat16, device=device) for rows in (tokens, classes))
    weight /= features**0.5
    inputs = [each.requires_grad_() for each in ((hidden, weight) if is_fused else (hidden @ weight.T,))]
    loss, upstream = impls.linear_log_probs if is_fused else impls.vocab_parallel_log_probs, torch.randn(2, tokens)
    got = torch.stack(loss(*inputs, target, candidates=candidates, return_entropy=True, group=None))
    gradients = torch.autograd.grad(got, inputs, upstream.to(device))

    wide_weight = weight.detach().double().requires_grad_()
    for rows in torch.arange(tokens, device=device).chunk(16):  # so that the fp64 logits fit
        first = inputs[0].detach()[rows].double().requires_grad_()
        right = over_candidates(first @ wide_weight.T if is_fused else first, candidates[rows], target[rows])
        right.backward(upstream.to(right)[:, rows])
        torch.testing.assert_close(got[:, rows].double(), right, rtol=1e-4, atol=1e-4)
        assert_gradient_close(gradients[0][rows], first.grad, 2**-7)
    if is_fused:
        assert_gradient_close(gradients[1], wide_weight.grad, 2**-7)


def test_a_fused_model_matches_the_plain_one_without_a_host_sync(device):
    plain, fused = Toy(FUSED["cap"]).to(device), impls.fuse_head(Toy(FUSED["cap"]).to(device))
    ids, labels = IDS.to(device), LABELS.to(device)

    def step(model):
        loss = model(ids, labels=labels)[0]
        return loss, torch.autograd.grad(loss, list(model.head.parameters()))

    step(fused)  # compiling may sync
    with refusing_host_syncs() if device == "cuda" else contextlib.nullcontext():
        got = step(fused)
    torch.testing.assert_close(got, step(plain))
