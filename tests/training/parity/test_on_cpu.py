"""``--device cpu``: scripts that were written for CUDA and NCCL run unchanged, or say what they lack."""

import subprocess
import sys

import pytest
import torch

import conformance
from conformance.training.parity.commands import Runner
from conformance.training.recorder import cpu
from tests.conftest import ROOT

SCRIPT = ROOT / "tests/corpus/runs/for_gpus.py"
TORCHRUN = f"{sys.executable} -m torch.distributed.run --standalone --nproc-per-node 2"


def bare(command, folder):
    """Run a command with the stand-ins, and no recorder."""
    environment = Runner(folder, 1, print, on_cpu=True).environment(folder)
    return subprocess.run(
        command, shell=True, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


@pytest.mark.slow
def test_a_gpu_script_is_judged_and_its_stand_ins_are_named(command, tmp_path):
    code, output = command("record", tmp_path / "golden", f"{sys.executable} {SCRIPT}", "--device=cpu")
    assert code == 0, output
    right, wrong, lacking = (
        conformance.parity(tmp_path / "golden", candidate, device="cpu")
        for candidate in (f"{TORCHRUN} {SCRIPT}", f"{TORCHRUN} {SCRIPT} bug", f"{sys.executable} {SCRIPT} graphs")
    )
    assert right.ok, str(right)
    named = {name for name, text in cpu.STAND_INS.items() if f"candidate: bridge: {text}" in right.notes}
    assert named == {"queries", "tensors", "pinning", "streams", "gloo", "compile"}
    assert {result.check for result in wrong.failures} == {"gradient"}
    assert lacking.exit_code == 2
    assert "the candidate needs a GPU for CUDA graphs" in lacking.problems[0]


@pytest.mark.slow
def test_each_stand_in_computes_what_a_gpu_would(tmp_path):
    done = bare(f"{TORCHRUN} {SCRIPT.with_name('gpu_idioms.py')}", tmp_path)
    assert done.returncode == 0, done.stdout
    assert {cpu.STAND_INS[name] for name in ("autocast", "scaler", "random", "collectives", "flex")} <= {
        *cpu.used(tmp_path)
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "named"),
    [
        ("torch.cuda.current_blas_handle()", "torch.cuda.current_blas_handle()"),
        ("torch.fft.fftfreq(4, device='cuda')", "torch.fft.fftfreq(4, device='cuda')"),
        (
            "torch.ops.aten._cudnn_init_dropout_state(0.1, True, 0, dtype=torch.uint8)",
            "aten::_cudnn_init",
        ),
        ("import triton\n@triton.jit\ndef add(x): pass\nadd[(1,)](1)", "the Triton kernel add"),
    ],
)
def test_what_has_no_stand_in_is_named(code, named, tmp_path):
    if "triton" in code:
        pytest.importorskip("triton")
    (tmp_path / "train.py").write_text(f"import torch\n{code}\n")
    output = bare(f"{sys.executable} {tmp_path / 'train.py'}", tmp_path).stdout
    assert named in (cpu.lacking(output) or ""), output


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="it would find a GPU")
def test_a_gpu_script_without_the_flag_is_told_of_it():
    script = f"{sys.executable} -c 'import torch; torch.ones(1).cuda()'"
    report = conformance.parity(script, script)
    assert report.exit_code == 2
    assert "try --device cpu" in report.problems[0]


@pytest.mark.parametrize(
    ("error", "named"),
    [
        ("RuntimeError: No viable backend for scaled_dot_product_attention was found.", "scaled_dot_product_attention"),
        ("AssertionError: If capturable=True, params and state_steps must be on supported devices", "capturable=True"),
        ("ValueError: Type fp16 is not supported on your device.", "fp16"),
        ("MisconfigurationException: You requested gpu: [0, 1]", "gpu: [0, 1]"),
    ],
)
def test_a_limit_of_the_stand_ins_is_no_fault_of_the_script(error, named):
    output = f"Traceback (most recent call last):\n{error}\n"
    assert cpu.lacking(output) == named
    assert cpu.lacking(output, has_stand_ins=False) is None


def test_an_ordinary_crash_is_not_blamed_on_the_device():
    handled = "Traceback (most recent call last):\nImportError: libcuda.so.1\n"
    assert cpu.lacking(f"{handled}Traceback (most recent call last):\nKeyError: 'lr'\n") is None
    assert cpu.lacking('Traceback:\n  File "train.py", line 1\n    x.cuda()[9]\nIndexError: out of range') is None


def test_an_unknown_device_is_refused(command):
    code, output = command("parity", "true", "true", "--device=cuda")
    assert code == 2
    assert "the device must be cpu, or auto" in output
