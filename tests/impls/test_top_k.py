"""The kernels for a teacher's top k. ``test_distillation.py`` has the values of the loss."""

import pytest
import torch

import impls
from impls.top_k import KINDS
from tests.impls.pair_cases import keep_a_nan_whose_upstream_gradient_is_0, leave_out_many_classes
from tests.impls.test_launches import inputs, launches


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_tail_leaves_out_every_chosen_class(backend):
    leave_out_many_classes(backend)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_an_upstream_gradient_of_0_hides_no_nan(backend):
    keep_a_nan_whose_upstream_gradient_is_0(backend)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("tokens", "width"), [(1024, 300), (1100, 9000)])
def test_a_mean_takes_17_launches_at_any_size(fake_group, kind, tokens, width):
    student, _ = inputs(tokens, width)
    teacher = torch.full((tokens, 20), -5.0), torch.arange(20).repeat(tokens, 1)
    options = {"group": fake_group(8)[0], "top_k": kind, "reduction": "mean", "backend": "triton"}
    ours, theirs = launches(lambda: impls.vocab_parallel_top_k_distillation(student, *teacher, **options))
    assert ours == ["choose", "statistics", "finish", "divergence", "total", "gradient", "put"]
    assert len(theirs) == 10, theirs
