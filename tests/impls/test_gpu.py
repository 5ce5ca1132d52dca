"""On a real GPU. These need no native kernels, and no package but torch, Triton, numpy and pytest.

Those that a CPU can take the steps of are also ``rehearsed`` there, in small.
"""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import impls
from tests.impls import calls
from tests.impls.group_of_one import keeping_collectives
from tests.impls.rehearsal import as_if_on_a_gpu, ends_in_a_device_assert

WITH_IDS = [name for name in calls.NAMES if name != "mesh"]
WITH_A_TEACHER = ["forward_kl", "jsd", "top_k", "linear_forward_kl", "linear_jsd"]
each_loss = pytest.mark.parametrize("name", [*WITH_IDS, *WITH_A_TEACHER])


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", id="rehearsed")])
def device(request):
    with as_if_on_a_gpu() if request.param == "cpu" else contextlib.nullcontext():
        yield request.param


def make(name, group=None, device="cpu", dtype=torch.float64, **more):
    """As ``calls.make``, with the distillation losses too."""
    if name in WITH_IDS:
        return calls.make(name, group, device=device, dtype=dtype, **more)
    torch.manual_seed(0)
    student, teacher, weight, teacher_weight = (
        torch.randn(shape).to(device, dtype) for shape in ((3, 2, 5), (3, 2, 5), (7, 5), (7, 5))
    )
    options = {"group": group, "mask": (calls.TARGET >= 0).to(device), "reduction": "mean", "temperature": 0.7} | more
    if name == "top_k":
        top = [each.to(device) for each in torch.randn(3, 2, 5).log_softmax(-1).topk(2)]
        options["top_k"] = "tail"
        return lambda x: impls.vocab_parallel_top_k_distillation(x, *top, **options), (student.requires_grad_(),)
    options["divergence"] = name.removeprefix("linear_")
    if not name.startswith("linear_"):
        return lambda x: impls.vocab_parallel_distillation(x, teacher, **options), (student.requires_grad_(),)
    inputs = student.requires_grad_(), weight.requires_grad_()
    return lambda h, w: impls.linear_distillation(h, w, teacher, teacher_weight, chunk_size=4, **options), inputs


def on_the_cpu(name, dtype):
    return calls.with_gradients(*make(name, dtype=dtype, backend="torch"))


@contextlib.contextmanager
def refusing_host_syncs():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@each_loss
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.bfloat16, 2**-5)], ids=str)
def test_a_gpu_matches_the_cpu_without_a_host_sync(name, dtype, tolerance, device):
    """In bf16 a GPU rounds the logits' gradient on its way into a product, and a CPU does not."""
    function, inputs = make(name, device=device, dtype=dtype)
    calls.with_gradients(function, inputs)  # compiling may sync
    with refusing_host_syncs() if device == "cuda" else contextlib.nullcontext():
        result, gradients = calls.with_gradients(function, inputs)
    right_result, right_gradients = on_the_cpu(name, dtype)
    for got, right in zip((result, *gradients), (right_result, *right_gradients), strict=True):
        torch.testing.assert_close(got.cpu(), right, rtol=0, atol=tolerance * right.abs().max().item())


def call_with_a_bad_class_id(name, device):
    function, inputs = make(name, device=device, target=calls.BAD_TARGET)
    function(*inputs).cpu()


@pytest.mark.parametrize("name", WITH_IDS)
def test_every_loss_would_end_in_a_device_assert_on_a_bad_class_id(name):
    with ends_in_a_device_assert("class id out of range"):
        call_with_a_bad_class_id(name, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["vocab", "linear_mean"])
def test_a_bad_class_id_is_a_device_assert(name, python):
    """In a process of its own, whose CUDA context that ruins."""
    done = python("-c", f"from {__name__} import *; call_with_a_bad_class_id({name!r}, 'cuda')")
    assert done.returncode
    assert "device-side assert" in done.stderr


# More than 2^31 logits, where a 32-bit offset wraps around


def large_sizes(device):
    """The tokens and the classes, and the rows to judge: the first, the last, and those around element 2^31."""
    classes, edge = 50257, 2**31 if device == "cuda" else 2**18
    tokens = edge // classes + 9
    return tokens, classes, [0, *range(edge // classes - 1, edge // classes + 2), tokens - 2, tokens - 1]


def assert_rows_close(got, right, tolerance):
    """Each element to within that part of itself, or of its row's mean size, where two terms cancel."""
    allowed = tolerance * (right.abs() + right.abs().mean(-1, keepdim=True))
    assert ((got.double() - right).abs() / allowed).max() <= 1


def entropy_of(logits):
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)


def kl_of(student, teacher):
    return (teacher.softmax(-1) * (teacher.log_softmax(-1) - student.log_softmax(-1))).sum(-1)


def jsd_of(student, teacher):
    mixture = ((student.softmax(-1) + teacher.softmax(-1)) / 2).log()
    return (kl_of(mixture, student) + kl_of(mixture, teacher)) / 2


# Ours and plain torch's, each of the logits, a teacher and the targets.
LARGE = {
    "plain": (
        lambda x, _, ids: impls.vocab_parallel_cross_entropy(x, ids),
        lambda x, _, ids: F.cross_entropy(x, ids, reduction="none"),
    ),
    "softcap": (
        lambda x, _, ids: impls.vocab_parallel_cross_entropy(x, ids, softcap=5.0),
        lambda x, _, ids: F.cross_entropy(5 * (x / 5).tanh(), ids, reduction="none"),
    ),
    "entropy": (lambda x, *_: impls.vocab_parallel_entropy(x), lambda x, *_: entropy_of(x)),
    "forward_kl": (lambda x, y, _: impls.vocab_parallel_distillation(x, y), lambda x, y, _: kl_of(x, y)),
    "jsd": (lambda x, y, _: impls.vocab_parallel_distillation(x, y, divergence="jsd"), lambda x, y, _: jsd_of(x, y)),
}


@pytest.mark.parametrize("name", LARGE)
def test_rows_past_2_31_logits_are_right(name, device):
    (ours, plain), (tokens, classes, rows) = LARGE[name], large_sizes(device)
    torch.manual_seed(0)
    logits, teacher = (torch.randn(tokens, classes, dtype=torch.bfloat16, device=device) for _ in range(2))
    target = torch.randint(classes, (tokens,), device=device)
    losses = ours(logits.requires_grad_(), teacher, target)
    (gradient,) = torch.autograd.grad(losses.sum(), logits)

    sample = logits.detach()[rows].double().requires_grad_()
    right = plain(sample, teacher[rows].double(), target[rows])
    torch.testing.assert_close(losses[rows].double(), right, rtol=1e-4, atol=0)
    assert_rows_close(gradient[rows], torch.autograd.grad(right.sum(), sample)[0], 2**-7)


def test_a_fused_chunk_past_2_31_logits_is_right(device):
    tokens, classes, rows = large_sizes(device)
    torch.manual_seed(0)
    hidden, weight = (torch.randn(count, 64, dtype=torch.bfloat16, device=device) for count in (tokens, classes))
    target = torch.full((tokens,), -100, device=device)  # so that the sample makes the whole of both gradients
    target[rows] = torch.randint(classes, (len(rows),), device=device)
    inputs = hidden.requires_grad_(), weight.div_(8).requires_grad_()
    loss = impls.linear_cross_entropy(*inputs, target, chunk_size=tokens, skip_ignored=False, reduction="sum")
    to_hidden, to_weight = torch.autograd.grad(loss, inputs)

    sample = hidden.detach()[rows].double().requires_grad_(), weight.detach().double().requires_grad_()
    right = F.cross_entropy(F.linear(*sample), target[rows], reduction="sum")
    torch.testing.assert_close(loss.double(), right, rtol=1e-4, atol=0)
    for got, expected in zip((to_hidden[rows], to_weight), torch.autograd.grad(right, sample), strict=True):
        assert_rows_close(got, expected, 2**-5)
    assert to_hidden.any(-1).sum() == len(rows)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["vocab", "linear_mean"])
def test_inductor_matches_the_cpu(name):
    function, inputs = make(name, device="cuda")
    got = calls.with_gradients(torch.compile(function, fullgraph=True), inputs)
    torch.testing.assert_close(got, on_the_cpu(name, torch.float64), check_device=False)


# CUDA graphs come last, since a capture that fails can spoil the process for later tests.


def replayed_and_eager(function, inputs):
    """The result and gradients of a captured graph on inputs that have changed since, and of a plain call on those."""
    # New leaves, since one that a live result still refers to would tie backward to the stream on which that was made.
    inputs = tuple(each.detach().clone().requires_grad_() for each in inputs)
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        calls.with_gradients(function, inputs)
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):  # NCCL's watchdog is a thread
        captured = calls.with_gradients(function, inputs)
    inputs[0].detach().mul_(2)
    graph.replay()
    result, gradients = captured[0].detach().clone(), tuple(each.clone() for each in captured[1])
    torch.cuda.synchronize()
    graph.reset()  # NCCL waits for its graphs before it lets a group go
    return (result, gradients), calls.with_gradients(function, tuple(each.detach().requires_grad_() for each in inputs))


@pytest.mark.gpu
@each_loss
def test_a_cuda_graph_replays_on_new_inputs(name):
    torch.testing.assert_close(*replayed_and_eager(*make(name, device="cuda")))


@pytest.fixture
def group_of_one(device):
    dist.init_process_group("nccl" if device == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    with keeping_collectives():
        yield dist.group.WORLD
    dist.destroy_process_group()


def test_collectives_need_no_host_sync_and_a_cuda_graph_holds_them(device, group_of_one):
    for name in ("vocab_mean", "sequence", "linear_mean", "linear_jsd"):
        function, inputs = make(name, group_of_one, device)
        calls.with_gradients(function, inputs)  # compiling and connecting may sync
        sent = group_of_one._get_sequence_number_for_group()
        with refusing_host_syncs() if device == "cuda" else contextlib.nullcontext():
            got = calls.with_gradients(function, inputs)
        assert group_of_one._get_sequence_number_for_group() > sent, name
        alone = calls.with_gradients(*make("vocab" if name == "sequence" else name, None, device))
        torch.testing.assert_close(got, alone)
        if device == "cuda":
            torch.testing.assert_close(*replayed_and_eager(function, inputs))
