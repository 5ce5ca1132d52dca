import os

import pytest
import torch

import conformance
from tests.corpus.losses.gathered import gathered

pytest.importorskip("triton")


@pytest.mark.slow
def test_bf16_is_computed_and_rounded_as_by_torch(python):
    done = python("-m", "tests.ranks.interpreted", env=os.environ | {"TRITON_INTERPRET": "1"})
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("on_the_device", "failed"), [(True, set()), (False, {"device"})])
def test_a_kernel_takes_no_pointer_to_the_host(on_the_device, failed):
    @conformance.adapter(cpu_env={"TRITON_INTERPRET": "1"})
    def loss(logits, target, shard):
        from tests.ranks.interpreted import kernel

        x = logits.new_zeros(16, 16, dtype=torch.bfloat16)
        total = torch.zeros(1, dtype=x.dtype, device=x.device if on_the_device else None)
        kernel[(1,)](x, x, x.float(), x.repeat(8, 1), total, 1.0, 1)
        return gathered(logits, target, shard)

    report = conformance.check(loss, level="quick", k="w1-fp32-unit_scale", device="cpu")
    assert {failure.check for failure in report.failures} == failed
    assert "its kernels ran in Triton's interpreter" in str(report)
