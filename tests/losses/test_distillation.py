"""The reference for distillation against figures worked by hand, and the causes that a failure names."""

import math
from dataclasses import replace

import pytest
import torch

import conformance
from conformance.core.ids import Grouping
from conformance.losses import operations, planning
from conformance.losses.cases.choices import Teacher
from conformance.losses.cases.problem import Problem
from conformance.losses.cases.tensors import Inputs
from conformance.losses.operations.base import Judging
from tests.corpus.losses.distilling import EVERY_CONVENTION
from tests.corpus.losses.faulty import FAULTS
from tests.corpus.losses.reference.distillation import Distillation, Fused, TopK
from tests.marks import slow

STUDENT, TEACHER = torch.tensor([[[0.0, 1, 2, 3]]]), torch.tensor([[[3.0, 1, 0, 2]]])


def value(operation, tensors, options, k=2, **conventions):
    adapter = conformance.adapter(operation=operation, supports=options, conventions=conventions)(lambda *a, **k: None)
    problem = replace(
        Problem("worked", grouping=Grouping(2, 2), tokens=(1, 1), width=2), options=options, teacher=Teacher(k=k)
    )
    case = planning.fit(problem, adapter)
    inputs = Inputs(
        {"student": STUDENT, **tensors}, options, {"loss": torch.ones(1, 1)}, torch.ones(1, 1, dtype=torch.bool)
    )
    return operations.of(case).expect(case, inputs, Judging())["loss"].value.item()


@pytest.mark.parametrize(
    ("divergence", "right"),
    [("forward_kl", 1.630743), ("reverse_kl", 1.021504), ("jsd", 0.262705), ("soft_cross_entropy", 2.578280)],
)
@pytest.mark.parametrize("form", ["logits", "log_probs", "probs"])
def test_each_divergence(divergence, right, form):
    teacher = {"logits": TEACHER, "log_probs": TEACHER.log_softmax(-1), "probs": TEACHER.softmax(-1)}[form]
    assert value("distillation", {"teacher": teacher}, {}, divergence=divergence, teacher=form) == pytest.approx(
        right, abs=1e-6
    )


@pytest.mark.parametrize(("cut", "right"), [("raw", 1.694860), ("renormalised", 1.659560), ("tail", 1.575657)])
def test_each_top_k(cut, right):
    log_probs, ids = TEACHER.log_softmax(-1).topk(2)
    sparse = {"teacher_log_probs": log_probs, "teacher_ids": ids}
    assert value("distillation", {"teacher": TEACHER}, {"top_k": 2}, top_k=cut) == pytest.approx(right, abs=1e-6)
    assert value("top_k_distillation", sparse, {}, top_k=cut) == pytest.approx(right, abs=1e-6)


def test_what_rounding_leaves_of_a_teacher_is_no_tail():
    log_probs, ids = TEACHER.log_softmax(-1).topk(4)
    sparse = {"teacher_log_probs": log_probs - 5e-8, "teacher_ids": ids}
    assert sparse["teacher_log_probs"].double().exp().sum() < 1
    assert value("top_k_distillation", sparse, {}, k=4, top_k="tail") == pytest.approx(1.630743, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "k", "words"),
    [
        ("kl_in_the_other_direction", "unit_scale", "declare conventions={'divergence': 'reverse_kl'}"),
        ("kl_returns_its_own_classes_terms", "unit_scale", "each rank returns the partial loss"),
        ("kl_teacher_has_no_temperature", "temperature", "'teacher_temperature': 'done'"),
        ("jsd_beta_weighs_the_student", "beta_low", "it takes beta for the student's weight"),
        ("top_k_is_not_renormalised", "top_k_5", "its top k follow the convention 'raw'"),
    ],
)
def test_another_convention_is_named(name, k, words):
    assert words in str(conformance.check(FAULTS[name][0], level="quick", world_sizes=[2], k=f"fp32-{k}"))


@pytest.mark.slow
@pytest.mark.parametrize("adapter", EVERY_CONVENTION[::11], ids=lambda adapter: adapter.name)
def test_a_correct_loss_passes_in_other_conventions(adapter):
    report = conformance.check(adapter, level="quick", world_sizes=[2], k="top_k or teacher or masked or beta")
    assert report.ok, str(report)


def test_a_top_k_of_all_classes_has_no_tail(command):
    change = '{"dtype":"fp64","tokens":[1,10],"width":3,"teacher.rows":"trained","teacher.k":20}'
    assert command("replay", "impls-top-k", "vocab-w2-fp32-fuzz", "--change", change)[0] == 0


@pytest.mark.parametrize("kind", [TopK, Distillation, Fused])
@pytest.mark.parametrize("floor", [0, 1e-8, slow(1e-20)])
def test_a_students_tail_may_not_be_floored(kind, floor):
    class Floored(kind):
        def students_rest(self, others):
            return super().students_rest(others).clamp(min=math.log(floor) if floor else -math.inf)

    adapter = Floored.adapter(conventions={"top_k": "tail"})
    report = conformance.check(adapter, level="quick", world_sizes=2, k="w2-fp32-top_k_small_tail")
    assert {each.severity for each in report.failures if each.check == "loss"} == ({"wrong"} if floor else set())
    assert report.exit_code == bool(floor)
