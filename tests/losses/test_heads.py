"""Head and layout are two choices: which crossings exist, and what the suite makes of them."""

import json

import pytest

import conformance
from conformance.core.settings import Settings
from conformance.engine.replay import changes
from conformance.losses.cases.choices import Teacher
from tests.corpus.losses.faulty import FAULTS
from tests.corpus.losses.stepping import CROSSINGS
from tests.measure.running import first_failure
from tests.subjects import planned


def declared(*layout, **declaration):
    return conformance.adapter(*layout, **declaration)(lambda *given, **options: None)


def ids(adapter):
    return [str(problem.id) for problem in planned(adapter).problems(Settings("quick", (2,)))]


def test_the_linear_layout_is_the_vocab_layout_with_a_linear_head():
    assert ids(declared("linear")) == ids(declared("vocab", head="linear"))
    assert "linear-w2-fp32-frozen_weight" in ids(declared(head="linear"))


def test_a_fused_batch_has_the_cases_of_its_head_and_of_its_layout():
    both = {"batch_linear-w2-fp32-frozen_weight", "batch_linear-w2-fp32-dp1_sp2_tp1_prompts"}
    assert both <= set(ids(declared("batch", head="linear")))


@pytest.mark.parametrize(
    ("declaration", "words"),
    [
        ({"layout": "mesh", "head": "linear"}, "head='linear' has no mesh layout; choose from vocab, batch"),
        ({"layout": "sequence", "head": "linear"}, "head='linear' has no sequence layout"),
        ({"layout": "mesh", "operation": "distillation"}, "distillation has no mesh layout"),
        ({"layout": "linear", "head": "logits"}, "head cannot be 'logits'"),
        ({"head": "liner"}, "did you mean 'linear'"),
        ({"layout": "batch", "operation": "distillation", "conventions": {"shift": "here"}}, "has no labels"),
    ],
)
def test_a_crossing_that_does_not_exist_is_refused_by_name(declaration, words):
    with pytest.raises(ValueError, match=words):
        declared(**declaration)


@pytest.mark.slow
@pytest.mark.parametrize("adapter", CROSSINGS, ids=lambda adapter: adapter.name)
def test_a_correct_crossing_passes_on_a_mesh(adapter):
    report = conformance.check(adapter, level="quick", world_sizes=[4], k="dp2_sp1_tp2 or dp1_sp2_tp2_micro")
    assert report.ok, str(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "k", "words"),
    [
        ("fused_batch_leaves_the_hidden_gradient_partial", "dp1_sp1_tp2_prompts", "{'hidden_grad': 'partial'}"),
        ("fused_batch_loses_the_boundary_token", "dp1_sp2_tp1_prompts", "each edge between shards is lost"),
        ("fused_batch_takes_a_mean_of_means", "dp2_sp1_tp1_prompts", "a mean of means over ranks"),
        ("distilled_batch_takes_a_mean_of_means", "dp2_sp1_tp1_prompts", "a mean of means over ranks"),
    ],
)
def test_a_faulty_crossing_fails_with_its_cause(name, k, words):
    report = conformance.check(FAULTS[name][0], level="quick", world_sizes=[2], k=k)
    assert FAULTS[name][1] in {failure.check for failure in report.failures}
    assert words in str(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("fused_batch_sums_the_hidden_gradient_over_all_ranks", "dp2_sp1_tp1"),
        ("fused_batch_sums_the_weight_gradient_that_the_trainer_sums_again", "dp1_sp2_tp1"),
        ("fused_batch_suits_only_the_hidden_gradient_to_ddp", "dp2_sp1_tp1_prompts"),
        ("distilled_batch_ignores_num_tokens", "dp2_sp1_tp1_micro_batches_prompts"),
        ("distilled_batch_counts_masked_tokens", "dp1_sp2_tp1_prompts"),
        ("fused_distilled_batch_leaves_the_hidden_gradient_partial", "dp1_sp1_tp2"),
        ("distillation_caps_only_the_student", "softcap"),
        ("distillation_caps_before_the_temperature", "softcap_options"),
    ],
)
def test_the_other_faults_fail_at_level_quick(name, family):
    assert first_failure(*FAULTS[name], "quick", worlds=(2,), wanted=lambda case: case.name == family)


def test_a_change_to_a_nested_field_survives_json():
    original = planned(declared(operation="top_k_distillation")).find("vocab-w2-fp32-teacher_far_up")
    changed = changes.applied(original, {"width": 3, "teacher.rows": "trained", "teacher.k": 20})
    assert changed.teacher == Teacher(rows="trained", k=20, offset=1)
    assert changes.applied(original, json.loads(json.dumps(changes.between(original, changed)))) == changed
