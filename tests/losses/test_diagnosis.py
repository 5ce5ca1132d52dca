import pytest

import conformance
from tests.corpus.losses.faulty import FAULTS
from tests.marks import slow_after


@pytest.mark.parametrize(
    ("name", "case", "words"),
    slow_after(
        3,
        [
            ("smoothing_by_the_other_convention", "fp32-smoothing_ignored", "conventions={'smoothing': 'others'}"),
            ("gradient_times_the_world_size", "bf16-unit_scale", "scaled by the world size"),
            ("mean_counts_ignored_tokens", "fp32-ignored_mean", "divides by all tokens"),
            ("mean_ignores_class_weights", "class_weight_ignored", "not their class weights"),
            ("mean_of_nothing_is_zero", "ignored_all", "conventions={'all_ignored': 'zero'}"),
            ("local_class_ids", "fp32-unit_scale", "local class ids"),
            ("linear_hidden_gradient_not_summed", "fp32-unit_scale", "conventions={'hidden_grad': 'partial'}"),
            ("fp64_computed_in_fp32", "fp64-unit_scale", "leave fp64 out"),
        ],
    ),
)
def test_a_known_cause_is_named(name, case, words):
    assert words in str(conformance.check(FAULTS[name][0], level="quick", world_sizes=[2], k=case))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smoothing_over_the_local_shard", "softmax_saved_in_fp16", "first_column_missed"])
def test_another_fault_gets_no_such_name(name):
    report = conformance.check(
        FAULTS[name][0],
        level="quick",
        world_sizes=[2],
        k="fp32 and not (reuse or 2_31 or compiled or training or vocab_)",
    )
    assert report.failures
    assert not [failure.message for failure in report.failures if "likely cause" in failure.message]
