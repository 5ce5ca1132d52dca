"""Parity on CUDA tensors and NCCL, with up to two GPUs. One precision is also ``rehearsed`` on a CPU."""

import pytest
import torch

from tests.training.parity.conftest import EVALUATION, failures

SPLITS = [("FSDP", "fp32"), ("FSDP", "bf16"), ("DDP", "fp16")]


@pytest.mark.parametrize(
    ("device", "backend", "split", "dtype"),
    [
        *(pytest.param("cuda", "nccl", *split, marks=pytest.mark.gpu) for split in SPLITS),
        pytest.param("cpu", "gloo", *SPLITS[-1], id="rehearsed"),
    ],
)
def test_a_split_passes_and_a_fault_is_located(device, backend, split, dtype, scripts):
    options, ranks = f"device={device} dtype={dtype}", min(torch.cuda.device_count(), 2) or 1
    report = scripts.compare(f"Script {options}", f"{split} has_group=True ranks={ranks} {options}", logged=EVALUATION)
    assert report.ok, str(report)
    assert {(result.device, result.backend) for result in report.results} == {(device, backend)}
    report = scripts.compare(f"Script {options}", f"Planted where=layers.1.mlp how=input {options}")
    assert failures(report, "gradient")[0].module == "layers.1.mlp", str(report)
