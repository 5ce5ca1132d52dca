"""A check of a training step is one file, and shows wherever the built-in ones do."""

import importlib
import json
import sys
import tomllib
from xml.etree import ElementTree

import pytest

import conformance
from conformance.report.report import FORMS
from conformance.training.declared.checks import CHECKS
from tests.corpus.steps.correct import Step, declared

ONE_CASE = {"level": "quick", "world_sizes": 2, "k": "fp32-dp2_prompts"}


@pytest.fixture(autouse=True)
def toy_check():
    importlib.import_module("tests.toys.logs_its_loss")
    yield
    del CHECKS["logs_its_loss"], sys.modules["tests.toys.logs_its_loss"]


class Silent(Step):
    def log(self, loss):
        return None


def test_it_shows_in_every_report(tmp_path):
    report = conformance.check(declared(Silent), **ONE_CASE)
    assert [(result.check, result.cause) for result in report.failures] == [("logs_its_loss", "it returns no loss")]
    for form in FORMS:
        report.write(tmp_path / form, form)
    text = {form: (tmp_path / form).read_text() for form in FORMS}
    assert "FAILED logs_its_loss  Silent  trainer-w2-fp32-dp2_prompts" in str(report)
    assert {row["check"]: row["status"] for row in json.loads(text["json"])["results"]}["logs_its_loss"] == "failed"
    assert ElementTree.fromstring(text["junit"]).find(".//failure").get("message").startswith("logs_its_loss: ")
    assert "| `logs_its_loss` | **1 of 1 failed** |" in text["markdown"]
    assert "<th>logs_its_loss</th>" in text["html"]
    assert 'title="logs_its_loss failed in trainer-w2-fp32-dp2_prompts"' in text["html"]


@pytest.mark.slow
def test_a_baseline_records_it_and_gates_on_it(tmp_path):
    path, silent, mended = tmp_path / "known.toml", declared(Silent, name="step"), declared(Step, name="step")
    assert conformance.check(silent, baseline=path, update_baseline=True, **ONE_CASE).ok
    written = tomllib.loads(path.read_text())
    assert [entry["check"] for entry in written["known"]] == ["logs_its_loss"]
    assert "logs_its_loss" in written["ran"]["step"]["checks"]
    assert conformance.check(silent, baseline=path, **ONE_CASE).ok
    stale = conformance.check(mended, baseline=path, **ONE_CASE)
    assert [(result.check, result.status) for result in stale.failures] == [("logs_its_loss", "xpassed")]


def test_a_baseline_of_an_older_edition_does_not_gate_on_it(tmp_path):
    (tmp_path / "known.toml").write_text("format = 1\nedition = 3\n")
    report = conformance.check(declared(Silent), baseline=tmp_path / "known.toml", **ONE_CASE)
    assert (report.ok, "NOT YET GATING: logs_its_loss" in str(report)) == (True, True)
