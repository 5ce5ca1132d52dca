import os
import struct
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch

import impls
from impls import kernels
from impls._core import one_call
from impls._core.arguments import Keywords, checked
from impls.kernels import backends, native_backend
from impls.kernels import interface as at
from tests.impls.candidate_cases import agree_on_random_candidates
from tests.impls.kernel_cases import agree_on_random_rows, judges_as_the_host_does, sends_the_checksums_of_torch_ops

PLAIN = checked(torch.empty(0), None, Keywords(backend="native"))
pytestmark = pytest.mark.skipif(not backends.HAS_NATIVE, reason="the native kernels were not built")


@pytest.fixture(params=range(3), ids=native_backend.INSTRUCTION_SETS)
def each_instruction_set(request, monkeypatch):
    if request.param > native_backend.instruction_set():
        pytest.skip("this CPU lacks it")
    monkeypatch.setattr(native_backend, "instruction_set", lambda: request.param)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)  # the C kernels' own threads; torch stays on one


def test_it_agrees_with_torch_ops(each_instruction_set):
    agree_on_random_rows("native", 150)


@pytest.mark.slow
def test_its_sparse_products_are_those_of_whole_logits(each_instruction_set):
    agree_on_random_candidates("native", 30)


def test_its_checksums_are_those_of_torch_ops():
    sends_the_checksums_of_torch_ops("native")


def test_it_gives_nan_exactly_where_the_host_raises():
    judges_as_the_host_does("native", 1500)


def through_the_kernel(logits, on_target):
    """The gradient ``exp(x) - on_target`` of one-column rows, or ``-on_target`` alone where that is not 0."""
    results = torch.zeros(len(logits), at.RESULTS, dtype=torch.float64)
    results[:, [at.KEPT, at.SCALE, at.INVERSE_SUM]] = 1
    results[:, at.ON_SOFTMAX], results[:, at.ON_TARGET] = on_target == 0, on_target
    return kernels.gradient(logits[:, None], None, results, torch.ones(()), None, None, PLAIN)[:, 0]


def test_exp_is_within_one_ulp(each_instruction_set):
    x = -torch.linspace(0, 87, 200_001)
    got = through_the_kernel(x, torch.zeros_like(x))
    assert ((got.double() / x.double().exp() - 1).abs() <= 2**-23).all()
    x = -torch.linspace(87, 110, 20_001)
    assert (through_the_kernel(x, torch.zeros_like(x)) - x.double().exp()).abs().max() < 2**-126


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_is_read_exactly_and_ties_round_to_even(each_instruction_set, dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    message = kernels.summarize(every[:, None], None, torch.zeros(len(every), dtype=torch.long), PLAIN)
    read = message[at.HEADER :].view(len(every), -1)[:, at.TARGET]
    torch.testing.assert_close(read, every.double(), rtol=0, atol=0, equal_nan=True)
    halfway = (every[:-1].double() / 2 + every[1:].double() / 2).float()
    values = torch.cat(
        [halfway, halfway.nextafter(halfway * 2), halfway.nextafter(halfway * 0), torch.tensor([65520.0])]
    )
    values = values[values != 0]
    got = through_the_kernel(torch.zeros(len(values), dtype=dtype), -values)
    torch.testing.assert_close(got, values.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_the_number_of_threads_changes_no_bit():
    logits, target, before = torch.randn(37, 20_000, requires_grad=True), torch.arange(37), torch.get_num_threads()
    results = []
    for threads in (1, 5):
        torch.set_num_threads(threads)
        loss = impls.vocab_parallel_cross_entropy(logits, target, backend="native")
        results.append((loss, *torch.autograd.grad(loss.sum(), logits)))
    torch.set_num_threads(before)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_whole_logits_take_one_call_forward_and_get_the_same_bits(dtype, reduction):
    logits, target = torch.randn(2, 3, 50).to(dtype).requires_grad_(), torch.tensor([[0, -100, 44], [1, 2, 3]])
    options = {"class_weight": torch.rand(45), "temperature": torch.rand(2, 3) + 1, "vocab_size": 45, "z_loss": 0.1}

    def run():
        loss = impls.vocab_parallel_cross_entropy(logits, target, 0.1, reduction=reduction, **options)
        return loss, torch.autograd.grad(loss.square().sum(), logits)

    with mock.patch.object(native_backend, "statistics", side_effect=AssertionError("a call of its own")):
        at_once = run()
    with mock.patch.object(one_call, "fits", return_value=False):
        torch.testing.assert_close(at_once, run(), rtol=0, atol=0)


def test_one_call_names_a_bad_id():
    with pytest.raises(ValueError, match="class id 3"):
        impls.vocab_parallel_cross_entropy(torch.zeros(1, 3), torch.tensor([3]), reduction="mean")


def test_without_it_auto_takes_torch_ops(monkeypatch):
    monkeypatch.setattr(backends, "HAS_NATIVE", False)
    assert backends.choose("auto", torch.device("cpu")) == "torch"
    with pytest.raises(ValueError, match="C compiler"):
        backends.choose("native", torch.device("cpu"))


def test_a_library_of_another_revision_is_not_used(monkeypatch):
    monkeypatch.setattr(native_backend, "_REVISION", native_backend._REVISION + 1)
    with pytest.warns(UserWarning, match="install the package again"):
        assert native_backend.library.__wrapped__() is None


def test_a_library_from_other_sources_is_not_used(monkeypatch):
    monkeypatch.setattr(native_backend, "_STATISTICS", struct.Struct(native_backend._STATISTICS.format + "q"))
    with pytest.warns(UserWarning, match="install the package again"):
        assert native_backend.library.__wrapped__() is None


@pytest.mark.slow
def test_it_is_clean_under_address_sanitizer(python, tmp_path):
    runtime = subprocess.run(
        ["cc", "-print-file-name=libasan.so"], capture_output=True, text=True, check=True
    ).stdout.strip()
    if not os.path.isabs(runtime):
        pytest.skip("needs GCC's libasan")
    source, built = Path(native_backend.__file__).with_name("native.c"), tmp_path / "checked.so"
    subprocess.run(
        ["cc", "-O0", "-fsanitize=address", "-Wno-psabi", "-shared", "-fPIC", source, "-o", built, "-lm"],
        check=True,
    )
    script = f"""
import ctypes
from impls.kernels import native_backend
from tests.impls.candidate_cases import agree_on_random_candidates
from tests.impls.kernel_cases import agree_on_random_rows
native_backend.loaded = native_backend.library = lambda checked=ctypes.CDLL({str(built)!r}): checked
for isa in range(native_backend.instruction_set() + 1):
    native_backend.instruction_set = lambda: isa
    agree_on_random_rows("native", 100, seed=isa)
"""
    done = python("-c", script, env=os.environ | {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"})
    assert done.returncode == 0, done.stderr[-3000:]
