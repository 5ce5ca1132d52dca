"""The Triton kernels without a GPU: run by the interpreter, and compiled for GPUs that aren't here."""

import json
import re
import subprocess

import pytest
import torch
import triton

import conformance
import impls
from impls.kernels import triton_kernels
from tests.impls import rehearsal
from tests.impls.kernel_cases import agree_on_random_rows

SUBSET = "unit_scale or masked or every_option or width_129 or rising or transposed or padded or soft_labels_options"


@pytest.mark.parametrize("name", ["vocab", *(pytest.param(name, marks=pytest.mark.slow) for name in ("mesh", "ppo"))])
def test_the_real_kernels_conform(name):
    k = SUBSET if name == "vocab" else "every_option or masked_shard or rising or soft_labels or classes_second"
    report = conformance.check(f"impls-{name}-triton", level="quick", world_sizes=[2], k=k, device="cpu")
    assert report.ok, str(report)


def agree_and_round_to_nearest(shard):
    torch.manual_seed(0)
    logits, target = torch.randn(8, 300).bfloat16(), torch.randint(300, (8,))

    def gradient(x):
        loss = impls.vocab_parallel_cross_entropy(x.requires_grad_(), target, backend="triton")
        return torch.autograd.grad(loss.sum(), x)[0]

    assert torch.equal(gradient(logits.float()).bfloat16(), gradient(logits))
    agree_on_random_rows("triton", 40)


@conformance.adapter(setup=agree_and_round_to_nearest, cpu_env={"TRITON_INTERPRET": "1"})
def after_random_rows(logits, target, shard):
    return impls.vocab_parallel_cross_entropy(logits, target, group=shard.group)


@pytest.mark.slow
def test_the_kernels_agree_with_torch_ops_and_round_bf16_to_nearest():
    """As an adapter's setup, since only on the suite's ranks does the interpreter round as a GPU does."""
    report = conformance.check(f"{__name__}:after_random_rows", world_sizes=1, k="fp32-unit_scale", device="cpu")
    assert report.ok, str(report)


def launches(dtype, width, step=1, tokens=4096, capability=90, **options):
    """The specialisations of a forward and a backward on such logits."""
    logits = torch.zeros(tokens, width * step, dtype=dtype)[:, ::step].requires_grad_()
    with rehearsal.recording_launches(capability) as seen:
        loss = impls.vocab_parallel_cross_entropy(logits, torch.zeros(tokens).long(), backend="triton", **options)
        loss.sum().backward()
    return seen


def compile_for(capability, specialisation):
    kernel = getattr(triton_kernels, json.loads(specialisation)["name"].rpartition(".")[2])
    with rehearsal.compiling_for(capability):
        compiled = kernel.preload(specialisation)
    kernel.device_caches.clear()  # or a later launch would try to load it
    return compiled


def spilled_bytes(compiled, folder):
    (folder / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"]
    usage = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    return int(re.search(r"STACK:(\d+)", usage)[1])


@pytest.mark.slow
def test_what_a_run_launches_compiles_for_sm90_with_no_spills(monkeypatch, tmp_path):
    monkeypatch.setenv("LAUNCHES_FOLDER", str(tmp_path))
    names = [f"{rehearsal.__name__}:{name}_recorded" for name in rehearsal.NAMES]
    k = "bf16-every_option or fp64-unit_scale or fp16-width_4097 or one_token or bf16-soft_labels"
    report = conformance.check(names, level="quick", world_sizes=2, k=k, device="cpu")
    assert report.ok, str(report)
    launched = {line for file in tmp_path.iterdir() for line in file.read_text().splitlines()}
    assert len(launched) > 10
    for specialisation in launched:
        assert spilled_bytes(compile_for(90, specialisation), tmp_path) == 0, specialisation


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90, 100])
@pytest.mark.parametrize(
    ("dtype", "width", "every_option", "step"),
    [
        (torch.bfloat16, 32768, False, 1),
        (torch.float16, 50257, True, 1),
        (torch.float32, 32768, True, 1),
        (torch.float32, 11, True, 2),
        (torch.float64, 50257, True, 1),
    ],
)
def test_the_kernels_compile_with_no_spills(capability, dtype, width, every_option, step, tmp_path):
    options = {"label_smoothing": 0.1, "class_weight": torch.ones(width), "temperature": 0.7, "softcap": 30.0}
    for launch in launches(dtype, width, step, 48, capability, **options if every_option else {}):
        assert spilled_bytes(compile_for(capability, launch), tmp_path) == 0


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 32768), (torch.bfloat16, 50257), (torch.float32, 50257)])
def test_rows_move_in_16_byte_vectors_whatever_their_width(dtype, width):
    stats, *_, grad = (compile_for(90, launch).asm["ptx"] for launch in launches(dtype, width, tokens=48))
    assert "ld.global.v4" in stats
    assert "ld.global.v4" in grad
    assert "st.global.v4" in grad


@pytest.mark.parametrize(("tokens", "parts"), [(1, 32), (64, 16), (4096, 1)])
def test_few_rows_are_split_across_programs(tokens, parts, monkeypatch):
    grids = []
    for kernel in (triton_kernels.stats_kernel, triton_kernels.join_kernel):
        monkeypatch.setattr(kernel, "run", lambda grid, **arguments: grids.append(grid))
    logits = torch.empty(tokens, 131072, dtype=torch.bfloat16, device="meta")
    impls.kernels.row_stats.body(logits, logits[:, 0].long(), None, None, 131072, None, False, False, "triton")
    assert grids[0] == (tokens, parts)
