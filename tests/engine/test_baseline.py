import os
import random
import re
import shutil
import tomllib
from pathlib import Path

import pytest
import torch

import conformance
from conformance.engine.baseline import document, patterns, update
from conformance.engine.subject import Subject
from conformance.losses.checks import CHECKS
from conformance.training.declared.model import TinyModel
from tests.corpus.losses.faulty import FAULTS
from tests.corpus.losses.gathered import gathered
from tests.corpus.losses.reference.vocab import Vocab
from tests.corpus.steps.correct import Step, declared

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[1] / "released" / "fixtures"
SOME = "unit_scale or smoothing or classic or fp32-reuse"


def version(*faults, **declaration):
    """One loss, with these of its faults."""

    class Loss(Vocab):
        def smoothed(self, hit):
            classes = max(hit.shape[-1], 1) if "smoothing" in faults else self.classes
            return hit * (1 - self.eps) + self.eps / classes

        def forward(self, logits):
            if "dies" in faults and logits.dtype == torch.float32:
                os._exit(1)
            result = super().forward(logits)
            if "mutation" in faults:
                logits.data.float().neg_()
            return result

        def backward(self, *given):
            return super().backward(*given) * (-1 if "sign" in faults else 1 + 1e-5 * ("drift" in faults))

        def hit(self):
            return super().hit() & torch.ones(
                1, dtype=torch.bool, device=None if "host" in faults else self.shard.device
            )

    return Loss.adapter(**{"name": "my_loss"} | declaration)


def run(adapter, path, **keywords):
    return conformance.check(adapter, baseline=path, **{"level": "quick", "world_sizes": [2], "k": SOME} | keywords)


@pytest.fixture
def small_table(monkeypatch):
    """For runs with no selection: they leave out the probes that take most of the time."""
    every = Subject.problems
    monkeypatch.setattr(
        Subject, "problems", lambda *given: [p for p in every(*given) if p.probe not in ("compiled", "training")]
    )


def statuses(report):
    return {result.status for result in report.results}


def test_a_baselines_life(tmp_path, small_table):
    path = tmp_path / "known.toml"
    assert run(version("smoothing", "mutation"), path, update_baseline=True, k=None).ok
    entries = tomllib.loads(path.read_text())["known"]
    assert len(entries) <= 8
    assert all(entry["reason"].startswith("rank ") for entry in entries)
    assert any(entry["cases"] == "vocab-{w1of2,w2}-fp32-*" for entry in entries)

    edited_by_hand = path.read_text().replace("[[known]]", "# Ask the kernels team.\n[[known]]")
    edited_by_hand = edited_by_hand.replace(entries[-1]["reason"], "It saves memory")
    path.write_text(edited_by_hand)
    assert "xfailed" in statuses(run(version("smoothing", "mutation"), path, update_baseline=True))
    assert path.read_text() == edited_by_hand

    fixed = version("mutation") if entries[-1]["check"] == "non_mutation" else version("smoothing")
    stale = run(fixed, path)
    assert (stale.exit_code, "xpassed" in statuses(stale)) == (1, True)
    assert run(fixed, path, update_baseline=True, k=None).ok
    assert path.read_text().count("# Ask the kernels team.") == len(entries)
    assert "It saves memory" in path.read_text()
    assert len(tomllib.loads(path.read_text())["known"]) < len(entries)
    assert "failed" in statuses(run(version("smoothing", "mutation"), path))


def test_an_update_leaves_alone_what_it_did_not_run(tmp_path):
    path = tmp_path / "known.toml"
    run(FAULTS["no_log_sum"][0], path, update_baseline=True)
    run(version("mutation"), path, update_baseline=True, world_sizes=[1, 2])
    assert run(version(), path, update_baseline=True, world_sizes=[1], k="unit_scale").ok
    assert run(version("mutation"), path).ok
    assert run(version("mutation"), path, world_sizes=[1], k="classic").ok
    assert run(FAULTS["no_log_sum"][0], path).ok


@pytest.mark.parametrize("narrower", [{"supports": ()}, {"dtypes": ["fp32", "fp16", "fp64"]}, {"world_sizes": [2]}])
def test_a_check_that_used_to_run_may_not_turn_unsupported(tmp_path, narrower):
    path = tmp_path / "known.toml"
    assert run(version(), path, update_baseline=True).ok
    assert "used to run" in run(version(**narrower), path).failures[0].message
    assert run(version(**narrower), path, update_baseline=True).ok
    assert run(version(**narrower), path).ok


def test_known_crashes_do_not_excuse_the_cases_that_were_then_not_run(tmp_path):
    report = run(
        version("dies"), tmp_path / "known.toml", update_baseline=True, k="bf16-unit_scale or fp32", world_sizes=[1]
    )
    assert (report.exit_code, "not run" in report.problems[0]) == (2, True)


def test_patterns_match_all_that_is_wanted_and_nothing_avoided():
    rng = random.Random(0)
    ids = [f"vocab-w{w}-{d}-case_{n}" for w in (1, 2, 3) for d in ("fp32", "bf16") for n in range(12)]
    for _ in range(100):
        share, some = rng.random(), rng.sample(ids, 50)
        wanted = {case for case in some if rng.random() < share} | {some[0]}
        included, excepted = patterns.describe(wanted, set(some) - wanted, rng.random() < 0.5)
        assert {
            case for case in some if patterns.matches(included, case) and not patterns.matches(excepted, case)
        } == wanted


ENTRY = (
    'format = 1\n\n[[known]]\nimplementation = "my_loss"\ncheck = "non_mutation"\ncases = "*-fp32-*"\nreason = "Why"\n'
)


@pytest.mark.parametrize(
    "data",
    [
        ENTRY.encode("utf-8-sig"),
        ENTRY.replace(" =", "\N{NO-BREAK SPACE}=").encode(),
        ENTRY.replace("\n", " \r\n").encode(),
        ENTRY.upper().replace("WHY", "Why").encode(),
        ENTRY.replace('= "', '=   " ').replace("non_mutation", "Non-Mutation").encode(),
    ],
)
def test_the_file_works_as_people_save_it(tmp_path, data):
    (tmp_path / "known.toml").write_bytes(data)
    (entry,) = document.read(tmp_path / "known.toml", CHECKS).known
    assert entry == document.Known("my_loss", "non_mutation", ("*-fp32-*",), (), "Why", 3)
    assert run(
        version("mutation", "smoothing"), tmp_path / "known.toml", update_baseline=True, k="fp32-smoothing_ignored"
    ).ok
    assert (b"\r\n" in data) == (b"\r\n" in (tmp_path / "known.toml").read_bytes())


@pytest.mark.parametrize(("encoding", "line"), [("utf-16", 1), ("utf-16-le", 1), ("cp1252", 7)])
def test_another_encoding_is_refused_by_name_and_the_file_is_kept(tmp_path, encoding, line):
    data = ENTRY.replace("Why", "Café" if encoding == "cp1252" else "Why").encode(encoding)
    (tmp_path / "known.toml").write_bytes(data)
    with pytest.raises(conformance.UsageError, match=f"line {line}: this is not UTF-8"):
        run(version(), tmp_path / "known.toml", update_baseline=True)
    assert (tmp_path / "known.toml").read_bytes() == data


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("non_mutation", "non_mutaton", "line 5: unknown check 'non_mutaton'; did you mean 'non_mutation'"),
        ("reason", "reson", "line 7: unknown key 'reson'; did you mean 'reason'"),
        ("*-fp32-*", "*-clasic", "line 6: .* did you mean 'classic'"),
        ('"Why"', "Why", "line 7: this is not valid TOML"),
        ('"Why"', '""', "line 7: reason must be some text"),
        ('reason = "Why"', "", "line 3: this entry has no reason"),
        ("[[known]]", "[known]", "line 3: .* double brackets"),
        ("[[known]]", "[[knwon]]", "line 3: .* did you mean 'known'"),
        ("format = 1", "format = 2", "line 1: format 2"),
        ("format = 1", "", "needs the line format = 1"),
    ],
)
def test_a_typo_gets_its_line_and_the_file_is_kept(tmp_path, old, new, words):
    (tmp_path / "known.toml").write_text(ENTRY.replace(old, new))
    with pytest.raises(conformance.UsageError, match=words):
        run(version(), tmp_path / "known.toml", update_baseline=True)
    assert (tmp_path / "known.toml").read_text() == ENTRY.replace(old, new)


def test_a_baseline_that_records_only_other_names_is_refused(tmp_path):
    (tmp_path / "known.toml").write_text(ENTRY.replace("my_loss", "my_los"))
    with pytest.raises(conformance.UsageError, match="records nothing of 'my_loss'; did you mean 'my_los'"):
        run(version(), tmp_path / "known.toml")


def test_names_that_differ_only_in_case_cannot_share_a_baseline(tmp_path):
    with pytest.raises(conformance.UsageError, match="cannot tell 'my_loss' from 'My_Loss'"):
        run([version(), version(name="My_Loss")], tmp_path / "known.toml", update_baseline=True)


@pytest.mark.parametrize("name", ["my\N{NO-BREAK SPACE}loss", "my\nloss", 'my "loss"'])
def test_an_odd_name_matches_its_own_entries(tmp_path, name):
    assert run(version("mutation", name=name), tmp_path / "known.toml", update_baseline=True, k="fp32-unit_scale").ok
    assert run(version("mutation", name=name), tmp_path / "known.toml", k="fp32-unit_scale").ok


def test_a_known_failure_may_not_grow_past_its_ceiling(tmp_path):
    path, k = tmp_path / "known.toml", "fp32-unit_scale"
    assert "xfailed" in statuses(run(version("drift"), path, update_baseline=True, k=k))
    assert "knows of a failure here, but only up to" in run(version("sign"), path, k=k).failures[0].message
    updated = run(version("sign"), path, update_baseline=True, k=k)
    assert updated.ok
    assert [": ceiling " in change for change in updated.baseline_changes] == [True]


def test_failures_of_different_sizes_are_each_held_to_their_own_ceiling(tmp_path):
    @conformance.adapter(name="my_loss")
    def biased(logits, target, shard):
        return gathered(logits, target, shard) + 1e-4

    path, k = tmp_path / "known.toml", "fp32 and not (compiled or training or reuse or bad_target)"
    assert run(biased, path, update_baseline=True, k=k, world_sizes=[1]).ok
    assert len(tomllib.loads(path.read_text())["known"]) > 1


def test_a_known_leak_does_not_excuse_a_wrong_value(tmp_path):
    def leaky(stale):
        kept = []

        @conformance.adapter(name="my_loss")
        def loss(logits, target, shard):
            kept.append((target, target.clone()))
            return gathered(logits, next(old for seen, old in kept if seen is target) if stale else target, shard)

        return loss

    path, there = tmp_path / "known.toml", {"k": "bf16-training_options", "world_sizes": [1]}
    assert run(leaky(False), path, update_baseline=True, **there).ok
    assert [(entry["check"], entry["ceiling"]) for entry in tomllib.loads(path.read_text())["known"]] == [
        ("training", 0)
    ]
    assert (
        "knows of a failure here, but only one with no wrong value"
        in run(leaky(True), path, **there).failures[0].message
    )


def test_known_crashes_that_leave_nothing_to_judge_are_named_as_the_reason(tmp_path):
    @conformance.adapter(name="my_loss", dtypes=[torch.float32])
    def raises(logits, target, shard):
        raise RuntimeError

    report = run(raises, tmp_path / "known.toml", update_baseline=True, k="unit_scale", world_sizes=[1])
    assert report.exit_code == 2
    assert "fail, as the baseline expects" in report.problems[0]


def test_an_entry_with_no_ceiling_covers_any_error(tmp_path):
    (tmp_path / "known.toml").write_text(ENTRY.replace("non_mutation", "gradient"))
    assert run(version("sign"), tmp_path / "known.toml", k="fp32-unit_scale").ok


def test_a_newer_check_gates_only_once_an_update_has_taken_it_in(tmp_path, small_table):
    path = Path(shutil.copy(FIXTURES / "baseline-1.toml", tmp_path))
    report = run(version("smoothing", "mutation", "host"), path, device="cpu")
    assert report.ok
    assert "NEW IN EDITION 2, NOT YET GATING: device" in str(report)
    assert re.search(r"failed in a newer edition than the baseline's \([^)]*device", str(report).splitlines()[-1])

    run(version("smoothing", "mutation"), path, update_baseline=True)
    assert "edition" not in tomllib.loads(path.read_text())  # a selection has not seen all that is new
    run(version(name="other"), path, update_baseline=True, k=None, world_sizes=[1])
    assert run(version("smoothing", "mutation", "host"), path, device="cpu").ok
    assert run(version("smoothing", "mutation"), path, update_baseline=True, k=None).ok
    assert path.read_text().count("edition") == 1
    assert {f.check for f in run(version("smoothing", "mutation", "host"), path, device="cpu").failures} == {"device"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("format = 1\nknown = " + "[" * 5000 + "]" * 5000, "nested (too deeply|more than 100 levels)"),
        (ENTRY.replace("*-fp32-*", "{a,*}" * 24), "line 6: a pattern's braces make more than"),
        ("format = 1\nedition = 99", "line 2: edition 99 is not one that this release has"),
        (ENTRY + 'ceiling = "5"', "line 8: ceiling must be a positive number"),
        ("format = 1\n[ran.my_loss]\n[ran.My_Loss]", "line 3: 'My_Loss' is there in two spellings"),
    ],
    ids=["nesting", "braces", "edition", "ceiling", "spellings"],
)
def test_what_is_past_a_limit_is_refused(tmp_path, text, words):
    (tmp_path / "known.toml").write_text(text)
    with pytest.raises(conformance.UsageError, match=words):
        document.read(tmp_path / "known.toml", CHECKS)


def test_a_huge_file_is_refused_unread(command, tmp_path):
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(2**31)
    assert "the limit is 16 MiB" in command("check", "--baseline", tmp_path / "huge")[1]
    assert "the limit is 1,024 MiB" in command("compare", tmp_path / "huge", tmp_path / "huge")[1]


def test_the_released_baseline_of_format_1_still_holds(tmp_path):
    path = shutil.copy(FIXTURES / "baseline-1.toml", tmp_path)
    baseline = document.read(path, CHECKS)
    assert (len(baseline.known), baseline.ran["my_loss"].ranks) == (3, ("w2", "w1of2"))
    report = run(version("smoothing", "mutation"), path)
    assert (report.ok, statuses(report)) == (True, {"passed", "xfailed", "unsupported"})
    assert {r.message for r in report.results if r.status == "unsupported"} == {"does not declare candidates"}


@pytest.mark.parametrize("edition", [1, 2, 3])
def test_a_released_baseline_still_gates(edition):
    path, k = FIXTURES / f"baseline-{edition}.toml", "w2-fp32-unit_scale or w2-fp32-smoothing_ignored"
    assert document.read(path, CHECKS).edition_of("my_loss") == edition
    known = run(version("smoothing", "mutation"), path, k=k)
    assert (known.ok, statuses(known)) == (True, {"passed", "xfailed"})
    worse = run(version("smoothing", "mutation", "sign"), path, k=k)
    assert {(each.check, each.status) for each in worse.failures} == {("gradient", "failed")}
    mended = run(version("smoothing"), path, k=k)
    assert {(each.check, each.status) for each in mended.failures} == {("non_mutation", "xpassed")}
    assert "used to run" in run(version("smoothing", "mutation", supports=()), path, k=k).failures[0].message


def test_a_new_entry_is_described_as_new_though_an_older_one_has_its_reason(tmp_path):
    entry = '[[known]]\nimplementation = "a"\ncheck = "loss"\ncases = ["{}"]\nreason = "same"\n'
    old, new = tmp_path / "old.toml", tmp_path / "new.toml"
    old.write_text("format = 1\n" + entry.format("*-fp32-*"))
    new.write_text(old.read_text() + entry.format("*-bf16-*") + "ceiling = 0\n")
    before, after = (document.read(str(path), ["loss"]) for path in (old, new))
    assert update.changes(before, after) == ["line 7, loss of a: new, same"]


def test_a_typed_baseline_excuses_nothing_for_being_newer(tmp_path):
    path, there = tmp_path / "known.toml", {"k": "w2-fp32-unit_scale", "device": "cpu"}
    path.write_text(ENTRY)
    assert [each.check for each in run(version("mutation", "host"), path, **there).failures] == ["device"]
    assert run(version("mutation"), path, update_baseline=True, **there).ok
    assert [each.check for each in run(version("mutation", "host"), path, **there).failures] == ["device"]


@pytest.mark.parametrize(
    "narrower", [{"mesh_dims": {"dp"}}, {"mesh_dims": {"sp"}}, {"model": TinyModel}], ids=["sp", "dp", "model"]
)
def test_a_trainers_case_that_used_to_run_may_not_vanish(tmp_path, narrower):
    path, there = tmp_path / "known.toml", {"k": "fp32-dp2_even or fp32-sp2_even or fp32-dp2_tied"}
    assert run(declared(Step), path, update_baseline=True, **there).ok
    report = run(declared(Step, **narrower), path, fail_on="wrong", **there)
    assert {each.cause for each in report.failures} == {"a check that used to run is unsupported"}
    assert run(declared(Step, **narrower), path, update_baseline=True, **there).ok
    assert run(declared(Step, **narrower), path, update_baseline=True, k="fp32-dp2_prompts or fp32-sp2_prompts").ok
    assert run(declared(Step, **narrower), path, **there).ok


class Silent(Step):
    def log(self, loss):
        return None


def test_a_check_that_used_to_run_may_not_vanish(tmp_path):
    path, k = tmp_path / "known.toml", "w2-fp32-unit_scale or fp32-dp2_even"
    assert run([version(), declared(Step)], path, update_baseline=True, k=k).ok
    assert "device used to run" in run(version(devices={"cpu"}), path, k=k).problems[0]
    assert "no loss was judged" in run(declared(Silent, name="Step"), path, k=k).problems[0]
