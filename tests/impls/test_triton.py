"""The Triton kernels without a GPU: run by the interpreter, and compiled for GPUs that aren't here."""

import os
import re
import subprocess

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import conformance
from impls import kernels
from impls.kernels import triton_kernels

TYPES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.int64: "i64",
}
SUBSET = "unit_scale or masked or every_option or width_129 or rising or transposed or padded or soft_labels_options"


@pytest.mark.parametrize("name", ["vocab", "mesh", "ppo"])
def test_the_real_kernels_conform(name):
    k = SUBSET if name == "vocab" else "every_option or masked_shard or rising or soft_labels or classes_second"
    report = conformance.check(f"impls-{name}-triton", level="quick", world_sizes=[2], k=k)
    assert report.ok, str(report)


def test_the_kernels_agree_with_torch_ops_and_round_bf16_to_nearest(python):
    script = """
import torch, impls
torch.manual_seed(0)
x, t = torch.randn(8, 300).bfloat16(), torch.randint(300, (8,))
def gradient(x):
    return torch.autograd.grad(impls.vocab_parallel_cross_entropy(x.requires_grad_(), t, backend="triton").sum(), x)[0]
assert torch.equal(gradient(x.float()).bfloat16(), gradient(x))
from tests.impls.kernel_cases import agree_on_random_rows
agree_on_random_rows("triton", 40)
"""
    done = python("-c", script, env=os.environ | {"TRITON_INTERPRET": "1"})
    assert done.returncode == 0, done.stderr


def launches(monkeypatch, dtype, width, options, step=1, tokens=4096):
    """What the back end would launch for such logits."""
    seen = []
    for kernel in (triton_kernels.stats_kernel, triton_kernels.join_kernel, triton_kernels.grad_kernel):
        monkeypatch.setattr(kernel, "run", lambda kernel=kernel, **arguments: seen.append((kernel, arguments)))
    logits = torch.empty(tokens, width * step, dtype=dtype, device="meta")[:, ::step]
    column, numbers = logits[:, 0].long(), torch.empty(4, tokens, device="meta")
    weights, inverse, cap = (logits[0].float(), numbers[0], 30.0) if options == "all" else (None, None, None)
    rows = (logits, column, weights, inverse, width, cap, bool(options), bool(options), "triton")
    kernels.row_stats.body(*rows)
    kernels.row_grad.body(*rows, numbers[0], numbers, True)
    return seen


def compile_for(capability, kernel, arguments):
    """Specialised as a launch would be: integers of 1 are constants, and multiples of 16 are known as such."""
    signature, constants, attributes = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        value = arguments[parameter.name]
        if parameter.is_constexpr or value is None or (isinstance(value, int) and value == 1):
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        signature[parameter.name] = f"*{TYPES[value.dtype]}" if torch.is_tensor(value) else "i32"
        if torch.is_tensor(value) or value % 16 == 0:
            attributes[index,] = [["tt.divisibility", 16]]
    options = {name: arguments[name] for name in ("num_warps", "enable_fp_fusion")}
    return triton.compile(
        ASTSource(kernel, signature, constants, attributes), GPUTarget("cuda", capability, 32), options
    )


def spilled_bytes(compiled, folder):
    (folder / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"]
    usage = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    return int(re.search(r"STACK:(\d+)", usage)[1])


@pytest.mark.parametrize("capability", [80, 90, 100])
@pytest.mark.parametrize(
    ("dtype", "width", "options", "step"),
    [
        (torch.bfloat16, 32768, None, 1),
        (torch.float16, 50257, "smoothing and entropy", 1),
        (torch.float32, 32768, "all", 1),
        (torch.float32, 11, "all", 2),
        (torch.float64, 50257, "all", 1),
    ],
)
def test_the_kernels_compile_with_no_spills(capability, dtype, width, options, step, monkeypatch, tmp_path):
    for kernel, arguments in launches(monkeypatch, dtype, width, options, step, tokens=48):
        assert spilled_bytes(compile_for(capability, kernel, arguments), tmp_path) == 0


@pytest.mark.parametrize("width", [1, 5000])
def test_they_compile_where_sizes_of_1_become_constants(width, monkeypatch, tmp_path):
    for launch in launches(monkeypatch, torch.bfloat16, width, "all", tokens=1):
        assert spilled_bytes(compile_for(90, *launch), tmp_path) == 0


@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 32768), (torch.bfloat16, 50257), (torch.float32, 50257)])
def test_rows_move_in_16_byte_vectors_whatever_their_width(dtype, width, monkeypatch):
    stats, grad = (compile_for(90, *launch).asm["ptx"] for launch in launches(monkeypatch, dtype, width, None))
    assert ("ld.global.v4" in stats, "ld.global.v4" in grad, "st.global.v4" in grad) == (True, True, True)


@pytest.mark.parametrize(("tokens", "parts"), [(1, 32), (64, 16), (4096, 1)])
def test_few_rows_are_split_across_programs(tokens, parts, monkeypatch):
    seen = launches(monkeypatch, torch.bfloat16, 131072, None, tokens=tokens)
    assert seen[0][1]["grid"] == seen[-1][1]["grid"] == (tokens, parts)
