"""``conformance init``, and ``check`` on a plain function."""

import pytest

import conformance
from conformance.core.settings import Settings
from conformance.losses.inference import search
from conformance.report.report import load

HOME = "tests.corpus.losses.unadapted"
FEW = {"level": "quick", "world_sizes": [1, 2], "k": "fp32-unit_scale or fp32-every_option or fp32-ignored_mean"}
ONE_RANK = {"world_sizes": {1}}
# What the declaration must have, and whether the function is right.
READINGS = {
    "picked": (ONE_RANK | {"returns": ("log_probs",), "dtypes": {"fp32", "bf16", "fp16"}}, True),
    "obscure": ({"layout": "vocab", "supports": {"ignore_index", "uneven"}}, True),
    "rows_only": ({"conventions": {"smoothing": "others"}, "reductions": {"none", "mean", "sum"}}, True),
    "spread": ({"returns": ("entropy",)}, True),
    "steps_first": ({"layout": "batch", "conventions": {"shift": "here", "ignore_index": "-100"}}, True),
    "several": ({"layout": "linear", "returns": ("log_probs", "entropy")}, True),
    "NextToken": ({"conventions": {"shift": "here"}, "reductions": {"mean"}}, True),
    "Softened": ({"conventions": {"divergence": "reverse_kl", "temperature_scale": "squared"}}, True),
    "ByHand": ({"layout": "vocab", "returns": ("log_probs",)}, True),
    "on_a_mesh": ({"layout": "mesh", "mesh_dims": {"dp", "sp", "tp"}}, True),
    "by_sequence": ({"layout": "sequence"}, True),
    "context_parallel": ({"reductions": {"mean"}}, True),
    "batchmean_kl": ({"reductions": {"mean", "sum"}}, True),
    "wrong_entropy": ({"returns": ("log_probs", "entropy")}, False),
    "forgets_its_group": ({"layout": "vocab"}, False),
    "times_the_world_size": ({"layout": "vocab"}, False),
    "a_tenth_too_much": (ONE_RANK, False),
}
QUICK = ("NextToken", "forgets_its_group")


@pytest.mark.parametrize("name", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in READINGS])
def test_the_reading_is_found_and_explains_no_fault_away(name, tmp_path):
    found, (declared, right) = search.infer(f"{HOME}:{name}", Settings()), READINGS[name]
    assert {key: found.reading.declaration.get(key) for key in declared} == declared
    (tmp_path / "written.py").write_text(found.reading.source(found.notes, found.reading.candidate.root))
    report = conformance.check(tmp_path / "written.py", **FEW)
    assert report.exit_code == (0 if right else 1), str(report)


def test_check_takes_a_plain_function_and_says_what_it_saw(command):
    code, output = command("check", f"{HOME}:rows_only", "--world-sizes=1", "-k", "fp32-logits_4d or fp32-transposed")
    assert code == 0, output
    assert "Seen: it takes logits, target as rows" in output
    assert "unsupported" not in output


@pytest.mark.slow
def test_a_failure_of_a_plain_function_can_be_replayed(command):
    code, output = command("replay", f"{HOME}:times_the_world_size", "vocab-w2-fp32-unit_scale")
    assert code == 1
    assert "scaled by the world size" in output


@pytest.mark.slow
def test_init_writes_once(command, tmp_path):
    path = tmp_path / "mine.py"
    assert command("init", "impls:vocab_parallel_cross_entropy", "-o", path)[0] == 0
    assert conformance.check(path, **FEW).ok
    code, output = command("init", "impls:vocab_parallel_cross_entropy", "-o", path)
    assert (code, "left alone" in output) == (2, True)


@pytest.mark.slow
def test_a_function_that_cannot_run_here_gets_a_guess_and_no_verdict(command):
    code, output = command("init", f"{HOME}:needs_a_gpu", "-o", "-")
    assert (code, "group=shard.group" in output, "No reading of it ran" in output) == (0, True, True)
    code, output = command("check", f"{HOME}:needs_a_gpu")
    assert (code, "no kernel for this device" in output) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize("words", [["init", f"{HOME}:clipped_objective", "-o", "-"], ["check", f"{HOME}:dpo_loss"]])
def test_another_objective_is_sent_to_the_trainer(words, command):
    code, output = command(*words)
    assert (code, "conformance.trainer can check" in output) == (2, True)


@pytest.mark.parametrize(
    "name",
    [
        "smoothing_breaks",
        pytest.param("smoothing_has_a_wrong_shape", marks=pytest.mark.slow),
        pytest.param("bf16_breaks", marks=pytest.mark.slow),
    ],
)
def test_an_option_that_breaks_is_checked_and_fails(name):
    report = conformance.check(f"{HOME}:{name}", level="quick", world_sizes=1, k="unit_scale or fp32-smoothing")
    assert {(each.check, each.severity) for each in report.failures} == {("completes", "refuses")}


def test_a_reduction_that_breaks_is_checked_and_fails():
    report = conformance.check(f"{HOME}:sum_has_a_wrong_shape", level="quick", world_sizes=1, k="fp32 and sum")
    assert {each.check for each in report.failures} == {"completes"}


def test_the_verdict_says_how_a_function_was_read_and_what_it_refused(tmp_path):
    report = conformance.check(f"{HOME}:smoothing_is_refused", world_sizes=1, k="fp32-unit_scale or fp32-smoothing")
    report.write(tmp_path / "report.json")
    verdict = str(load(tmp_path / "report.json")).splitlines()[-1]
    assert verdict.startswith("CONFORMS")
    assert "smoothing_is_refused was taken to compute a cross-entropy" in verdict
    assert "not checked: label_smoothing" in verdict


@pytest.mark.slow
def test_a_loss_with_the_sign_of_log_probs_is_no_pass(command):
    code, output = command("check", f"{HOME}:cross_entropy_with_no_minus", "--world-sizes=1", "-k=fp32-unit_scale")
    assert (code, "opposite sign" in output) == (2, True)
