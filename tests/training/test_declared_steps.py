"""``conformance.trainer``: right steps pass, faulty ones fail with their cause, and nothing unchecked is a pass."""

import json
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import conformance
from conformance.core.settings import Settings
from conformance.report.report import load
from conformance.training.declared import batches
from conformance.training.declared.model import TinyModel
from tests.corpus.steps import correct, faulty, updates
from tests.corpus.steps.correct import Step, declared
from tests.marks import slow, slow_but
from tests.subjects import planned

CORRECT, FAULTY = "tests/corpus/steps/correct.py", "tests/corpus/steps/faulty.py"
ONE_CASE = {"level": "quick", "world_sizes": 2, "k": "fp32-dp2_prompts"}
ALWAYS = ("forgets_that_ddp_averages", "takes_a_mean_of_micro_batch_means", "leaves_when_it_has_nothing_to_learn")


@pytest.mark.parametrize(
    "name",
    slow_but([name for name, each in vars(correct).items() if isinstance(each, conformance.Trainer)], ["plain"]),
)
def test_a_correct_step_conforms(name):
    every = name in ("plain", "against_itself", "on_one_rank")
    k = None if every else "dp2_last_row or dp2_micro2_prompts or dp2_tied or dp2_frozen"
    report = conformance.check(f"{CORRECT}:{name}", level="quick", world_sizes=1 if name == "on_one_rank" else 2, k=k)
    assert report.ok, str(report)


@pytest.mark.parametrize("name", slow_but(faulty.SHOWN, ALWAYS))
def test_a_faulty_step_fails_and_is_described(name, command, tmp_path):
    shown, file = faulty.SHOWN[name], updates.__file__ if name in vars(updates) else FAULTY
    code, output = command("replay", f"{file}:{name}", shown.case, "--json", tmp_path / "report.json")
    assert code == 1, output
    (result,) = (each for each in load(tmp_path / "report.json").failures if each.check == shown.check)
    assert shown.words in result.message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranks", "k"),
    [
        ("ddp", 4, "dp2_sp2 and (prompts or idle)"),
        ("fused-ddp", 2, "prompts or tied or frozen"),
        ("fsdp2", 3, None),
        ("fsdp2-tp-cp", 8, "dp2_sp2_tp2 and (micro2_prompts or tied or first_rank_idle)"),
    ],
)
def test_our_steps_conform(name, ranks, k):
    report = conformance.check(f"impls-step-{name}", level="quick", world_sizes=ranks, k=k)
    assert report.ok, str(report)


class Dropping(TinyModel):
    def forward(self, ids):
        return F.dropout(super().forward(ids), 0.1)


class Noisy(TinyModel):
    def forward(self, ids):
        return super().forward(ids) * torch.rand(*ids.shape, 1)


class Sampling(Step):
    def own_labels(self):
        return super().own_labels().masked_fill(torch.rand(self.own(self.batch["labels"]).shape) < 0.5, -100)


class PlainShards(Step):
    def wrap(self):
        self.model.head.weight = nn.Parameter(self.model.head.weight.detach().repeat(2, 1))
        return super().wrap()


class MasterWeights(Step):
    def update(self):
        masters = [each.detach().clone().requires_grad_() for each in self.model.parameters()]
        for master, each in zip(masters, self.model.parameters(), strict=True):
            master.grad = each.grad
        torch.optim.SGD(masters, lr=0.1).step()


def detached(model, batch):
    return model(batch["input_ids"]).mean().detach()


def with_a_collective(model, batch):
    torch.distributed.barrier()


def unseeded(vocab_size):
    torch.seed()
    return TinyModel(vocab_size)


UNCHECKABLE = {
    "the reference differs between two equal runs": declared(Step, model=Noisy),
    "with one micro-batch, differs between two equal runs": declared(Sampling, reference="self"),
    "shard must be a DTensor": declared(PlainShards),
    "such as master weights": declared(MasterWeights),
    "before any backward or detach": declared(Step, reference=detached),
    "its reference issues a collective": declared(Step, reference=with_a_collective),
    "its batch function raised KeyError": declared(Step, batch=lambda batch: batch["nothing"]),
    "not a torch.nn.Module": declared(Step, model=lambda vocab_size: None),
    "gives other weights at each call": declared(Step, model=unseeded),
    "must give logits": declared(Step, model=lambda size: nn.Sequential(TinyModel(size), nn.Flatten(0, 1))),
    "gives a gradient of 0": declared(Step, reference=lambda model, batch: 0 * model(batch["input_ids"]).sum()),
}


@pytest.mark.parametrize("words", slow_but(UNCHECKABLE, ["with one micro-batch, differs between two equal runs"]))
def test_what_cannot_be_judged_exits_2_and_does_not_blame_the_split(words):
    report = conformance.check(UNCHECKABLE[words], **ONE_CASE)
    assert report.exit_code == 2, str(report)
    assert words in "\n".join(report.problems)


@pytest.mark.slow
@pytest.mark.parametrize("reference", ["next_token", "self"])
def test_dropout_is_switched_off(reference):
    report = conformance.check(declared(Step, model=Dropping, reference=reference), **ONE_CASE)
    assert report.ok, str(report)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"max_norm": 0}, "max_norm must be a positive number"),
        ({"max_norm": "1.0"}, "max_norm must be a positive number"),
        ({"mesh_dims": {"cp"}}, "mesh_dims has an unknown value 'cp'"),
        ({"reference": "itself"}, "did you mean 'self'"),
        ({"reference": "self", "mesh_dims": set()}, "needs mesh_dims"),
        ({"model": nn.Linear(1, 1)}, "model must be a function model(vocab_size)"),
        ({"supports": {"accumulation"}}, "micro_batches=..."),
        ({"layout": "batch"}, "trainer has no keyword 'layout'"),
        ({"dtypes": {"fp64"}}, "dtypes has an unknown value"),
    ],
)
def test_a_wrong_declaration_is_refused_where_it_is_written(keywords, words):
    with pytest.raises(conformance.DeclarationError, match=re.escape(words)):
        conformance.trainer(**keywords)(lambda model, batch, shard: None)


@pytest.mark.parametrize("seed", [0, slow(1), slow(2)])
def test_every_batch_keeps_its_promises(seed):
    step = declared(Step, mesh_dims={"dp", "sp", "tp"})
    for problem in planned(step).problems(Settings(level="quick", world_sizes=(1, 3, 4))):
        recipe = batches.Recipe.of(planned(step).fit(problem), seed)
        batch, parts = batches.draw(recipe), recipe.dp * recipe.step.micro_batches
        labelled = batch["labels"] != -100
        assert recipe.rows % (2 * parts) == recipe.positions % (2 * recipe.sp) == 0
        assert (batch["labels"] == batch["input_ids"])[labelled].all()
        assert batch["attention_mask"][labelled].all()
        counts = correct.shifted(batch["labels"]).ne(-100).view(parts, -1, recipe.sp, recipe.positions // recipe.sp)
        assert counts.any()
        assert (counts.sum((1, 3)).unique().numel() == 1) >= (recipe.step.mask == "even")
        has_masked_turns = (batches.answers(batch["labels"]) & ~labelled).any()
        assert has_masked_turns >= recipe.step.mask.startswith("turns")


@pytest.mark.slow
def test_reports_baselines_and_scripts_take_a_trainer(command, python, tmp_path):
    name, flags = f"{FAULTY}:reduces_the_head_again", ["--level=quick", "--world-sizes=2", "-k", "fp32-dp2_prompts"]
    baseline, html, report = (tmp_path / each for each in ("baseline.toml", "report.html", "report.json"))
    baseline.write_text("format = 1\nedition = 2\n")
    assert command("check", name, *flags, "--baseline", baseline, "--html", html, "--json", report)[0] == 1

    assert re.search(r'<th>dp 2</th>\s*<td class="failed"', html.read_text())
    assert set(re.findall(r'<i class="far" title="([\w.]+)', html.read_text())) == {"head.weight"}
    assert load(report).to_dict()["cases"] == json.loads(report.read_text())["cases"]

    assert command("check", name, *flags, "--baseline", baseline, "--update-baseline")[0] == 0
    assert command("check", name, *flags, "--baseline", baseline)[0] == 0

    code, output = command(
        "replay", name, "trainer-w4-fp32-dp2_sp2_micro2_prompts", "--shrink", "--script", tmp_path / "bug.py"
    )
    assert (code, "shrunk to 2 rank(s)" in output) == (1, True), output
    assert python(tmp_path / "bug.py").returncode == 1


@pytest.mark.slow
def test_pytest_and_torchrun_take_a_trainer(python):
    name = f"{CORRECT}:against_itself"
    done = python("-m", "pytest", "--pyargs", "conformance.suite", "--xent-impl", name, "-k", "dp2_prompts")
    assert done.returncode == 0, done.stdout
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    done = python(*launcher, "-m", "conformance", "check", name, "-k", "fp32-dp2_micro2_prompts")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("words", [["fuzz"], ["bench"]])
def test_commands_for_losses_refuse_a_trainer(words, command):
    code, output = command(*words, "impls-step-ddp")
    assert (code, "is a training step" in output) == (2, True)


@pytest.mark.slow
def test_the_examples_conform():
    files = ["examples/check_rl_steps.py", "examples/check_pipeline_step.py"]
    report = conformance.check(
        files, level="quick", world_sizes=2, k="fp32 and (2_prompts or last_row) and not nonzero"
    )
    assert (report.ok, report.implementations) == (True, ["grpo", "dpo", "pipeline_step"]), str(report)


@pytest.mark.slow
def test_the_fault_that_the_blind_round_got_past_is_caught():
    report = conformance.check(
        "tests/corpus/steps/blind/faults.py:dr_grpo_divides_by_local_length", k="fp32 and short_rows", world_sizes=2
    )
    assert "gradient" in {each.check for each in report.failures}


def test_long_rows_are_skipped_in_tritons_interpreter():
    report = conformance.check(declared(Step, env={"TRITON_INTERPRET": "1"}), world_sizes=1, k="fp32-long_rows")
    assert {(result.status, result.message) for result in report.results} == {
        ("skipped", "the case is too large for Triton's interpreter")
    }
