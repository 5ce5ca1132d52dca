"""A declared step's clip, updates, later steps and pipelines. Its faulty steps are run by ``test_declared_steps``."""

import re

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import conformance
from conformance.training.recorder import precision
from tests.conftest import ROOT
from tests.corpus.steps import correct, pipelines, updates
from tests.corpus.steps.correct import Step, declared
from tests.corpus.steps.faulty import SHOWN
from tests.marks import slow, slow_but

UPDATES, PIPELINES = "tests/corpus/steps/updates.py", "tests/corpus/steps/pipelines.py"
TWO = {"level": "quick", "world_sizes": 2}
ONE_CASE = TWO | {"k": "fp32-dp2_prompts and not nonzero"}


def trainers(module):
    return [name for name, each in vars(module).items() if isinstance(each, conformance.Trainer) and name not in SHOWN]


def verdict(report):
    return str(report).splitlines()[-1]


@pytest.mark.parametrize("name", slow_but(trainers(updates), ["takes_two_steps"]))
def test_a_correct_twin_conforms(name):
    report = conformance.check(f"{UPDATES}:{name}", k="fp32 and p2_micro2_prompts and not sp2 and not nonzero", **TWO)
    assert report.ok, str(report)
    assert {"gradient", "update", "agreement"} <= {each.check for each in report.results if each.status == "passed"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranks", "mesh"),
    [
        *((name, 2, "pp2") for name in trainers(pipelines)),
        *((name, 4, "pp2_dp2") for name in ("gpipe", "one_forward_one_backward")),
    ],
)
def test_a_pipeline_conforms(name, ranks, mesh):
    k = f"fp32-{mesh}_prompts and not nonzero"
    report = conformance.check(f"{PIPELINES}:{name}", level="quick", world_sizes=ranks, k=k)
    assert report.ok, str(report)
    assert ("clipping of 1 step" if name == "needs_two_stages" else "updates and clipping of 2 steps") in verdict(
        report
    )


class OfOneOfTwoStages(pipelines.NormOfOneStage, pipelines.NeedsTwoStages):
    pass


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        slow(pipelines.NormOfOneStage, "its parts are scaled by different factors"),
        slow(OfOneOfTwoStages, "take one norm over them all"),
        slow(pipelines.LosesALayer, "no optimizer steps layers.3"),
    ],
)
def test_a_faulty_pipeline_fails(kind, words):
    report = conformance.check(pipelines.declared(kind), k="fp32-pp2_prompts and not nonzero", **TWO)
    assert [(each.check, words in each.message) for each in report.failures] == [("gradient", True)], str(report)


class AtARateOf0(Step):
    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), lr=0)


class NeedsTwoRanks(Step):
    def own(self, whole):
        return whole.chunk(2)[self.shard.rank]


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (updates.clips_low, "Clips: judged the gradients, updates and clipping of 1 step."),
        slow(updates.takes_two_steps, "gradients and updates of 2 steps, and not the clipping (it does not clip"),
        slow(correct.with_flat_parameters, "gradients of 1 step, and not the updates (it returns its gradients)"),
        slow(correct.with_no_optimizer, "not the updates (no torch optimizer steps)"),
        slow(declared(AtARateOf0), "not the updates (no step changes a weight"),
        slow(declared(NeedsTwoRanks), "judged the gradients and updates"),
        slow(updates.skips_a_spike, "not the clipping (it throws a large gradient away)"),
        slow(declared(updates.RoundsAtRandom, reference="self"), "not the updates (its optimizer is random"),
    ],
)
def test_the_verdict_says_what_was_judged(step, words):
    report = conformance.check(step, **ONE_CASE)
    assert (report.ok, words in verdict(report)) == (True, True), str(report)


class ReducesInFp16(updates.Clips):
    def wrap(self):
        wrapped = super().wrap()
        if self.ranks > 1:
            wrapped.register_comm_hook(None, default_hooks.fp16_compress_hook)
        return wrapped


@pytest.mark.slow
@pytest.mark.parametrize("reference", ["next_token", "self"])
def test_a_gradient_that_would_underflow_in_fp16_is_judged_at_a_larger_size(reference):
    step = declared(ReducesInFp16, reference=reference, dtypes={"bf16"}, max_norm=0.1)
    report = conformance.check(step, k="bf16-dp2_prompts", **TWO)
    assert report.ok, str(report)


@pytest.mark.slow
def test_the_loss_of_a_later_step_is_no_false_alarm_on_one_rank():
    class Learns(updates.TwoSteps):
        def run(self):
            return [super(Learns, self).run() for _ in range(2)][-1]

    assert conformance.check(declared(Learns), level="quick", world_sizes=1, k="fp32 and even").ok


@pytest.mark.slow
def test_a_long_sum_in_another_order_is_no_fault():
    report = conformance.check(f"{UPDATES}:has_a_critic", k="fp32-dp2_long_rows", seed=4, **TWO)
    assert report.ok, str(report)


@pytest.mark.slow
def test_a_fault_in_one_layer_is_located_and_the_html_folds_no_layer(tmp_path):
    report = conformance.check(f"{UPDATES}:halves_the_gradient_in_one_layer", **ONE_CASE)
    assert [each.module for each in report.failures] == ["layers.2.mlp"]
    report.write(tmp_path / "report.html", "html")
    rows = re.findall(r"<th>(layers\.\d)[^<]*</th>(.*?)</tr>", (tmp_path / "report.html").read_text(), re.DOTALL)
    assert [(layer, 'class="far"' in marks) for layer, marks in rows[:4]] == [(f"layers.{i}", i < 3) for i in range(4)]


class OffInSomeRows(Step):
    def update(self):
        self.model.up.weight.grad[::2] *= 1.02
        super().update()


@pytest.mark.slow
@pytest.mark.parametrize("step", [declared(OffInSomeRows), updates.counts_replicas_in_its_norm])
def test_no_advice_is_given_that_the_numbers_do_not_prove(step):
    report = conformance.check(step, k="fp32-dp2_prompts or fp32-tp2_prompts", **TWO)
    assert report.exit_code == 1
    assert not re.search("bf16|a mean|a count", "".join(each.message for each in report.failures))


class RoundsItsProducts(Step):
    """As a device with TF32 does."""

    def run(self):
        self.model.up.register_forward_pre_hook(
            lambda module, inputs: inputs[0] + (inputs[0].half() - inputs[0]).detach()
        )
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(precision, "_of_cpu_products", lambda setting: setting.replace("ieee", "fp32"))
            torch.set_float32_matmul_precision(self.setting)
            return super().run()


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "code"), [("high", 0), ("highest", 1)])
def test_tf32_has_its_own_tolerance_where_the_step_switches_it_on(setting, code):
    report = conformance.check(declared(type("Rounds", (RoundsItsProducts,), {"setting": setting})), **ONE_CASE)
    assert report.exit_code == code, str(report)


class CachesItsCount(Step):
    """It divides by the count of its last call on as many ranks, so a second call on one batch is right."""

    counts = {}  # noqa: RUF012

    def count(self, labels):
        count, self.counts[self.ranks] = self.counts.get(self.ranks, 1), super().count(labels)
        return count


@pytest.mark.slow
def test_a_second_call_does_not_excuse_the_first():
    assert conformance.check(declared(CachesItsCount), **ONE_CASE).exit_code == 1


@pytest.mark.slow
def test_a_baseline_of_the_last_release_gates_as_it_did(tmp_path):
    (path := tmp_path / "known.toml").write_text((ROOT / "tests/released/fixtures/baseline-3-trainer.toml").read_text())
    codes = {}
    for name in ("never_syncs", "divides_by_a_count_of_0", "takes_a_mean_of_rank_means"):
        step = f"tests/corpus/steps/faulty.py:{name}"
        codes[name] = conformance.check(step, baseline=path, k="dp2_prompts or dp2_first_rank_idle", **TWO).exit_code
    for kind in (Step, updates.Sums, updates.ByHand):  # mended, wrong in the loss too, and as recorded
        report = conformance.check(declared(kind, name="never_syncs"), baseline=path, **ONE_CASE)
        codes[kind.__name__] = report.exit_code
    assert [name for name, code in codes.items() if code] == ["Step", "Sums"]


def test_nothing_tells_a_user_to_turn_clipping_off():
    texts = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("conformance/**/*.py")]
    advice = re.compile(
        r"clipping is off|no clipping|(turn|switch)\w* (the )?clip\w* off|clip\w*[^.]*so turn it off", re.I
    )
    assert [str(path) for path in texts if advice.search(path.read_text())] == []
