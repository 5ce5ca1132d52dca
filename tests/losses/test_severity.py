"""Each failure's severity, ``--fail-on``, and baselines that excuse only what they saw."""

import json
import os
import re

import pytest
import torch

import conformance
from conformance.core.severities import order
from conformance.report.report import load
from tests.corpus.losses import imprecise
from tests.corpus.losses.faulty import FAULTS
from tests.corpus.losses.reference.vocab import Vocab

IMPRECISE = "tests/corpus/losses/imprecise.py"
TWO = {"level": "quick", "world_sizes": 2}


def severities(report):
    return {result.severity for result in report.results if result.status == "failed"}


class RaisesOnSmoothing(Vocab):
    def smoothed(self, hit):
        if self.eps:
            raise NotImplementedError
        return hit


class ShiftsInPlace(Vocab):
    def __call__(self, logits, target):
        return super().__call__(logits.sub_(1), target)


@pytest.mark.parametrize(
    ("adapter", "k", "severity"),
    [
        pytest.param(FAULTS["local_maximum"][0], "fp32-unit_scale", "wrong", id="a wrong number"),
        pytest.param(imprecise.too_large_in_bf16, "bf16-unit_scale", "wrong", id="25% in bf16"),
        pytest.param(imprecise.too_large_in_fp32, "fp32-unit_scale", "wrong", id="1% in fp32"),
        pytest.param(RaisesOnSmoothing.adapter(), "fp32-smoothing_ignored", "refuses", id="an exception"),
        pytest.param(FAULTS["kl_teacher_gets_a_gradient"][0], "requires_grad", "side_effect", id="teacher"),
        pytest.param(ShiftsInPlace.adapter(), "fp32-unit_scale", "side_effect", id="raises since it overwrites"),
        pytest.param(FAULTS["bad_ids_pass"][0], "at_the_end", "unguarded", id="a bad id"),
        pytest.param(FAULTS["kl_swallows_a_nan_teacher"][0], "nan_teacher and not ignored", "unguarded", id="a NaN"),
        pytest.param(imprecise.narrow_distillation, "bf16-unit_scale", "imprecise", id="a 16-bit softmax"),
    ],
)
def test_a_failure_has_its_severity(adapter, k, severity):
    report = conformance.check(adapter, k=k, **TWO)
    assert min(severities(report), key=order) == severity, str(report)


def test_fail_on_chooses_what_fails_the_run(command, tmp_path):
    words = [
        "check",
        f"{IMPRECISE}:all_in_16_bits",
        "--level=quick",
        "--world-sizes=2",
        "-k",
        "bf16-scale or at_the_end",
    ]
    code, output = command(*words, "--fail-on", "Wrong, refuses", "--json", tmp_path / "report.json")
    assert code == 0, output
    assert re.search(r"TOLERATED FAILURES: .* By severity: 1 unguarded, \d+ imprecise", output)
    assert output.index("[unguarded]") < output.index("[imprecise]")
    stored = json.loads((tmp_path / "report.json").read_text())["results"]
    assert {each.get("severity") for each in stored if each["status"] == "failed"} == {"unguarded", "imprecise"}
    assert load(tmp_path / "report.json").ok
    assert command(*words, "--fail-on", "unguarded")[0] == 1


@pytest.mark.parametrize(("given", "words"), [("worng", "did you mean 'wrong'"), (",", "no run could fail")])
def test_fail_on_refuses_what_is_no_severity(given, words, command):
    code, output = command("check", "--fail-on", given)
    assert (code, words in output) == (2, True)


def test_a_loss_that_only_raises_is_no_pass_under_fail_on():
    report = conformance.check(RaisesOnSmoothing.adapter(), k="smoothing_ignored", fail_on="wrong", **TWO)
    assert report.exit_code == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["narrow_vocab", "all_in_16_bits", "narrow_distillation"])
def test_a_16_bit_softmax_is_never_wrong(name):
    report = conformance.check(f"{IMPRECISE}:{name}", k="not compiled", fail_on="wrong", **TWO)
    assert (report.ok, "imprecise" in severities(report)) == (True, True), str(report)


@pytest.mark.slow
def test_pytest_takes_fail_on(python):
    words = ["--pyargs", "conformance.suite", f"--xent-impl={IMPRECISE}:all_in_16_bits", "-k", "w2-bf16-scale_30"]
    done = python("-m", "pytest", *words, "--xent-fail-on=wrong")
    assert (done.returncode, "1 xfailed" in done.stdout) == (0, True), done.stdout


@pytest.mark.parametrize("seed", range(4))
def test_pytorchs_own_sum_over_the_count_has_one_verdict(seed):
    assert conformance.check(imprecise.batch_without_float, k="bf16-many_tokens_mean", seed=seed, **TWO).ok


def test_a_pass_that_needs_pytorchs_own_error_gets_a_note():
    @conformance.adapter(supports={"temperature"}, returns=("log_probs",), world_sizes={1})
    def divides_first(logits, target, shard, temperature=1.0):
        return (logits / temperature).float().log_softmax(-1).gather(-1, target[..., None])[..., 0]

    settings = {"level": "quick", "world_sizes": 1, "k": "precision"}
    report = conformance.check(divides_first, **settings)
    assert (report.ok, "--strict gates on that" in str(report)) == (True, True)
    assert severities(conformance.check(divides_first, strict=True, **settings)) == {"imprecise"}


class Changing(Vocab):
    fault = None

    def smoothed(self, hit):
        if self.fault == "dies":
            os._exit(3)
        if self.fault == "raises":
            raise NotImplementedError
        return {"nan": hit * torch.nan, "drops": hit}[self.fault]


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [("nan", "drops"), ("raises", "dies")])
def test_a_new_entry_excuses_only_the_kind_of_failure_that_it_saw(before, after, tmp_path):
    def check(fault, **settings):
        adapter = type("Loss", (Changing,), {"fault": fault}).adapter()
        return conformance.check(adapter, k="fp32-smoothing_underflow", baseline=tmp_path / "b.toml", **TWO, **settings)

    check(before, update_baseline=True)
    assert not check(before).failures
    assert any("but only of the kind" in result.message for result in check(after).failures)
    check(after, update_baseline=True)
    assert not check(after).failures
