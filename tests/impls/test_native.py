import os
import subprocess
from pathlib import Path

import pytest
import torch

import impls
from impls import kernels
from impls.kernels import backends, native_backend
from tests.impls.kernel_cases import agree_on_random_rows

pytestmark = pytest.mark.skipif(not backends.HAS_NATIVE, reason="the native kernels were not built")


@pytest.fixture(params=range(3), ids=native_backend.INSTRUCTION_SETS)
def each_instruction_set(request, monkeypatch):
    if request.param > native_backend.instruction_set():
        pytest.skip("this CPU lacks it")
    monkeypatch.setattr(native_backend, "instruction_set", lambda: request.param)


def test_it_agrees_with_torch_ops(each_instruction_set):
    agree_on_random_rows("native", 300)


def through_the_kernel(logits, on_target):
    """The gradient ``exp(x) - on_target`` of one-column rows."""
    count = len(logits)
    coefficients = torch.stack([(on_target == 0).double(), on_target.double(), *torch.zeros(2, count).double()])
    rows = (torch.zeros(count, dtype=torch.long), None, None, 1, None, False, False, "native")
    return kernels.row_grad(logits[:, None], *rows, torch.zeros(count), coefficients, True)[:, 0], rows


def test_exp_is_within_one_ulp(each_instruction_set):
    x = -torch.linspace(0, 87, 200_001)
    got, _ = through_the_kernel(x, torch.zeros_like(x))
    assert ((got.double() / x.double().exp() - 1).abs() <= 2**-23).all()
    x = -torch.linspace(87, 110, 20_001)
    assert (through_the_kernel(x, torch.zeros_like(x))[0] - x.double().exp()).abs().max() < 2**-126


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_is_read_exactly_and_ties_round_to_even(each_instruction_set, dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    _, rows = through_the_kernel(every, torch.zeros(len(every)))
    torch.testing.assert_close(
        kernels.row_stats(every[:, None], *rows)[2], every.double(), rtol=0, atol=0, equal_nan=True
    )
    halfway = (every[:-1].double() / 2 + every[1:].double() / 2).float()
    values = torch.cat(
        [halfway, halfway.nextafter(halfway * 2), halfway.nextafter(halfway * 0), torch.tensor([65520.0])]
    )
    values = values[values != 0]
    got, _ = through_the_kernel(torch.zeros(len(values), dtype=dtype), -values)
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


def test_without_it_auto_takes_torch_ops(monkeypatch):
    monkeypatch.setattr(backends, "HAS_NATIVE", False)
    assert backends.choose("auto", torch.device("cpu")) == "torch"
    with pytest.raises(ValueError, match="C compiler"):
        backends.choose("native", torch.device("cpu"))


def test_it_is_clean_under_address_sanitizer(python, tmp_path):
    runtime = subprocess.run(
        ["cc", "-print-file-name=libasan.so"], capture_output=True, text=True, check=True
    ).stdout.strip()
    if not os.path.isabs(runtime):
        pytest.skip("needs GCC's libasan")
    source, built = Path(native_backend.__file__).with_name("native.c"), tmp_path / "checked.so"
    subprocess.run(
        ["cc", "-O1", "-g", "-fsanitize=address", "-Wno-psabi", "-shared", "-fPIC", source, "-o", built, "-lm"],
        check=True,
    )
    script = f"""
import ctypes
from impls.kernels import native_backend
from tests.impls.kernel_cases import agree_on_random_rows
native_backend.library = lambda checked=ctypes.CDLL({str(built)!r}): checked
for isa in range(native_backend.instruction_set() + 1):
    native_backend.instruction_set = lambda: isa
    agree_on_random_rows("native", 100, seed=isa)
"""
    done = python("-c", script, env=os.environ | {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"})
    assert done.returncode == 0, done.stderr[-3000:]
