"""Correct scripts pass, faulty ones fail with a true cause and place, and the rest get neither a pass nor the blame."""

import pytest

import conformance
from tests.corpus.runs.faulty import FAULTS
from tests.marks import slow_after, slow_but
from tests.training.parity.conftest import EVALUATION, failures

SPLITS = [
    ("DDP", ""),
    ("FSDP", ""),
    ("Pipeline", ""),
    *((name, "") for name in ("Accumulation", "TensorParallel", "SequenceParallel", "FSDPWithTensorParallel")),
    *((name, "") for name in ("PipelineByHand", "SyncsInAHook", "SyncsInASubclass", "ZeroRedundancy", "Closure")),
    *((name, "") for name in ("ShardedOptimizerByHand", "FusedOptimizer", "Checkpointing", "FusedLoss", "Wrapped")),
    *((name, "") for name in ("DummyStep", "RebuildsItself", "TracesAGradient", "MovesItsShards")),
    *((name, "dtype=bf16") for name in ("DDP", "FSDP", "TensorParallel", "Pipeline")),
    *((name, "dtype=fp16") for name in ("DDP", "FusedOptimizer")),
    *((name, "tied=True") for name in ("FSDP", "PipelineByHand")),
    ("DDP", "weights=bf16"),
    ("FSDP", "lora=True"),
    ("FSDP", "muon=1"),
]


@pytest.mark.parametrize(("name", "options"), slow_after(1, SPLITS))
def test_a_correct_script_passes(name, options, scripts):
    report = scripts.judge(name, options, steps=3, logged=[] if "Pipeline" in name else EVALUATION)
    assert report.ok, str(report)
    assert {"completes", "gradient", "update", "agreement"} <= {r.check for r in report.results if r.status == "passed"}
    assert "Compared 3 step(s)" in str(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reference", "candidate"),
    [
        ("OwnOptimizer", "OwnOptimizer ranks=2"),
        ("WithCritic", "WithCritic ranks=2"),
        ("SkipsSpikes", "SkipsSpikes micro_batches=2"),
        ("WritesAfterDropout", "WritesAfterDropout"),
        ("Script dtype=bf16 gate=1e-5", "DDP dtype=bf16 gate=1e-5"),
        ("ManyClasses", "ManyClasses softmax=float64"),
        ("Images size=32", "Images size=32 channels_last=True"),
        ("FSDP steps=2 layers=1", "TensorParallel steps=2 layers=1"),
        ("Script ", "Script stop=2 && Script"),
        ("Script steps=1", "DDP steps=1"),
    ],
)
def test_an_ordinary_pair_passes(reference, candidate, scripts):
    report = scripts.compare(reference, candidate)
    assert report.ok, str(report)


@pytest.mark.parametrize("name", slow_but(FAULTS, ["MeanOfMeans"]))
def test_a_faulty_script_fails(name, scripts):
    check, words, options = FAULTS[name]
    report = scripts.judge(name, options, logged=EVALUATION if check == "logged" else [])
    assert report.exit_code == 1, str(report)
    assert any(words in result.message for result in failures(report, check)), str(report)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["MeanOfMeans", "HalfBehindTheClip", "NormOfOneStage", "NoZeroGrad"])
def test_a_fault_of_the_whole_step_fails_in_bf16_too_and_blames_no_module(name, scripts):
    for options in ("", "dtype=bf16"):
        wrong = failures(scripts.judge(name, options), "gradient")
        assert wrong
        assert [result.module for result in wrong if result.module] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "words"),
    [("ForgetsOptimizer", "state is lost: it has none for"), ("ForgetsHead", "the weights are not restored")],
)
def test_a_faulty_resume_fails(name, words, scripts):
    report = scripts.compare("Script ", f"Script stop=2 && {name}")
    assert words in failures(report, "update")[0].message, str(report)
    assert not failures(report, "gradient")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("momentum=0.9", "the buffer 1.running_mean is off"),
        ("decay=0.9", "though no optimizer steps it, the update of"),
    ],
)
def test_state_that_no_gradient_shows_is_compared_too(option, words, scripts):
    report = scripts.compare("Images", f"Images {option}")
    assert words in failures(report, "update")[0].message, str(report)


@pytest.mark.slow
def test_one_step_cannot_hide_a_factor_behind_the_clip(scripts):
    assert failures(scripts.compare("Script steps=1", "HalfBehindTheClip steps=1"), "gradient")


@pytest.mark.parametrize(
    ("name", "where", "how", "words"),
    slow_after(
        1,
        [
            ("Planted", "layers.1.mlp", "input", "there the gradient is 0.8 times the reference's"),
            ("Planted", "layers.0.attention.out", "forward", "first differs at the output of layers.0.attention.out"),
            ("Planted", "layers.0.mlp.0", "weight", "Only the gradient of layers.0.mlp.0.weight is wrong"),
            ("Planted", "embedding", "forward", "forward differs already at the output of embedding"),
            ("PlantedInAPipeline", "layers.1.mlp", "input", "in backward, all is right from the loss down to"),
        ],
    ),
)
def test_a_fault_is_located(name, where, how, words, scripts):
    wrong = failures(scripts.compare("Script ", f"{name} where={where} how={how}"), "gradient")
    assert {result.module for result in wrong} == {where}
    assert words.lower() in wrong[1].message.lower()


@pytest.mark.parametrize(
    ("candidate", "words"),
    slow_after(
        1,
        [
            ("OtherData", "reads other data than the reference, first in step 3"),
            ("NoStep", "the candidate took no step that was seen"),
            ("OtherWidth", "the reference has no parameter of that name and shape"),
            ("OneLayerLess", "the reference trains layers.1.norm1.weight"),
            ("SeededNoise", "the model draws random numbers"),
        ],
    ),
)
def test_a_candidate_that_cannot_be_judged_is_not_blamed(candidate, words, scripts):
    report = scripts.judge(candidate, logged=EVALUATION)
    assert report.exit_code == 2, str(report)
    assert words in " ".join(report.problems)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reference", "words"),
    [
        ("UnseededData", "they read different data in step 1"),
        ("UnseededLoss", "differs between two equal runs: the gradient"),
        ("Chaotic", "a fault could pass"),
        ("NoStep", "the reference took no step that was seen"),
        ("Raises", "ZeroDivisionError"),
        ("NoBroadcast", "the reference's own ranks disagree"),
        ("NotFinite", "has a NaN or an infinity in step 1"),
    ],
)
def test_an_unfit_reference_does_not_pass_even_itself(reference, words, scripts):
    report = conformance.parity(scripts.command(reference), scripts.command(reference))
    assert report.exit_code == 2, str(report)
    assert words in " ".join(report.problems)


@pytest.mark.slow
def test_dropout_is_switched_off_and_the_report_says_so(scripts):
    report = scripts.judge("Checkpointing", "dropout=0.1")
    assert report.ok, str(report)
    assert "candidate: dropout was switched off in both" in report.notes


@pytest.mark.slow
def test_a_relu_that_rounding_tips_the_other_way_is_no_fault(scripts, tmp_path):
    """On one side the reference's own repeat tips it too. On the other, a repeat of the candidate must tip it back."""
    notes = []
    for side in (0, 1):
        script = f"Kink kink={tmp_path / str(side)}"
        report = scripts.compare(f"{script} side={side}", f"{script} side={1 - side}")
        assert report.ok, str(report)
        notes += report.notes
    assert any("the gradient of step 4 is off by" in note for note in notes)


@pytest.mark.slow
def test_a_fault_that_a_repeat_does_not_have_is_not_taken_for_rounding(scripts, tmp_path):
    report = scripts.compare("Script ", f"Race lost={tmp_path / 'lost'}")
    assert [result.case for result in report.failures] == ["step 4"]


@pytest.mark.slow
def test_an_optimizer_that_averages_weights_is_not_taken_to_average_gradients(scripts):
    assert failures(scripts.compare("OwnOptimizer", "OwnOptimizer ranks=2 averages=weights"), "gradient")


@pytest.mark.slow
def test_a_gradient_that_does_not_scale_with_the_loss_is_not_blamed(scripts):
    report = scripts.compare("Penalty", "Penalty by_hand=True")
    assert report.exit_code == 2, str(report)
    assert "not proportional" in report.problems[0]


@pytest.mark.slow
def test_frozen_weights_that_were_replaced_are_named(scripts):
    assert any("frozen weights differ" in note for note in scripts.judge("Script", "lora=True").notes)


@pytest.mark.parametrize(
    ("pattern", "words"),
    [(r"accuracy (\S+)", "matches nothing in the reference's output"), (r"(\w+) \d", "that is no number")],
)
def test_a_pattern_that_compares_nothing_is_no_pass(pattern, words, scripts):
    report = scripts.judge("Script", logged=pattern)
    assert report.exit_code == 2
    assert words in report.problems[0]


@pytest.mark.slow
def test_a_crash_that_fail_on_tolerates_is_no_pass(scripts):
    assert scripts.judge("Raises", fail_on="wrong").exit_code == 2


@pytest.mark.slow
def test_a_dry_run_and_a_doubled_first_token_do_not_hide_a_fault_as_other_data(scripts):
    assert scripts.compare("DryRun steps=3", "DryRun steps=3 micro_batches=4").ok
    report = scripts.compare("DryRun steps=3", "DryRun steps=3 micro_batches=4 means=True")
    assert not report.problems
    assert "mean of means" in failures(report, "gradient")[0].cause


@pytest.mark.slow
def test_a_factor_that_other_steps_exceed_is_not_blamed_on_the_micro_batches(scripts):
    report = scripts.judge("ClipsBeforeUnscaling", "dtype=fp16 max_norm=0.01", steps=3)
    messages = [result.message for result in failures(report, "gradient")]
    assert any("0.25 times the reference's" in message for message in messages), str(report)
    assert not any("4 micro-batches" in message for message in messages)
