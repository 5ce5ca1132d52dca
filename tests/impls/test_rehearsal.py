"""The branches that only a GPU takes, through the suite on CPUs."""

from unittest import mock

import pytest
import torch

import conformance
import impls
from tests.impls import rehearsal


def test_the_rehearsal_reaches_the_device_assert_and_the_16_bit_products():
    hidden, weight = torch.ones(3, 4, dtype=torch.bfloat16), torch.ones(5, 4, dtype=torch.bfloat16, requires_grad=True)
    with rehearsal.ends_in_a_device_assert(), mock.patch.object(torch, "mm", wraps=torch.mm) as product:
        impls.linear_cross_entropy(hidden, weight, torch.tensor([0, 1, 5]))
    assert product.call_args.kwargs["out_dtype"] == torch.float32


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name in rehearsal.NAMES if name not in ("reverse_kl", "log_probs", "next_token")]
)
def test_they_conform(name):
    # The products are in every case of a linear loss. For the others, only what is judged across ranks differs.
    k = (
        "not compiled"
        if name in ("linear", "ppo", "linear_distillation")
        else "bad_target or every_option or uneven or empty or ignored"
    )
    report = conformance.check(
        f"{rehearsal.__name__}:{name}", level="quick", world_sizes=2, k=k, strict=True, device="cpu"
    )
    assert report.ok, str(report)
