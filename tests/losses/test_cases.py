import itertools
import math
from dataclasses import replace

import pytest
import torch

from conformance.adapters import ours
from conformance.core.errors import UsageError
from conformance.core.selection import compile_expression
from conformance.core.settings import Settings
from conformance.engine.execution import Engine
from conformance.engine.problems import Unsupported
from conformance.losses import layouts, operations, planning
from conformance.losses.cases.covering import pairwise
from conformance.losses.cases.tensors import PER_LOGIT, Spec
from conformance.losses.judge.compare import compare
from conformance.losses.operations.base import Judging
from conformance.losses.tolerances.expected import Expected
from conformance.ranks.processes import placement
from tests.corpus.losses.faulty import FAULTS
from tests.marks import slow
from tests.subjects import loaded, planned

ADAPTERS = [ours.vocab, ours.sequence, ours.mesh, ours.linear, ours.ppo]


def fitted(adapter, **settings):
    for case in planned(adapter).problems(Settings(**settings)):
        try:
            yield planning.fit(case, adapter)
        except Unsupported:
            continue


@pytest.mark.parametrize("adapter", [ADAPTERS[0], *map(slow, ADAPTERS[1:])], ids=lambda adapter: adapter.name)
def test_ids_are_unique_and_lead_back_to_their_case(adapter):
    cases = planned(adapter).problems(Settings(level="full"))
    assert len({case.id for case in cases}) == len(cases)
    assert all(planned(adapter).find(str(case.id)) == case for case in cases[::17])
    by_level = [
        {case.id for case in planned(adapter).problems(Settings(level=level))}
        for level in ("quick", "standard", "full")
    ]
    assert by_level[0] < by_level[1] < by_level[2]


def test_the_covering_design_has_every_allowed_pair():
    factors = {name: list(range(size)) for name, size in zip("abcde", (5, 4, 3, 2, 2), strict=True)}
    rows = pairwise(factors, lambda row: not (row["a"] == row["b"] == 0))
    for first, second in itertools.combinations(factors, 2):
        wanted = len(factors[first]) * len(factors[second]) - ((first, second) == ("a", "b"))
        assert len({(row[first], row[second]) for row in rows}) == wanted
    assert len(rows) < 30


@pytest.mark.parametrize("adapter", ADAPTERS[:4], ids=lambda adapter: adapter.name)
def test_the_ranks_hold_each_logit_once_or_once_for_each_copy(adapter):
    for case in fitted(adapter, level="quick", world_sizes=(3, 8), select="fp32 and not rising and not blocks"):
        held = torch.zeros(*case.tokens, case.partition.columns, dtype=torch.int8)
        for rank in range(case.grouping.size):
            held[layouts.of(case).region(case, Spec("logits", PER_LOGIT), rank)] += 1
        copies = (case.partition.mesh[dim] for dim in (case.problem.mesh.replicated, case.problem.mesh.partial) if dim)
        assert (held == math.prod(copies)).all(), case.problem.id


def test_the_classic_case_is_the_classic_one_whatever_the_seed():
    (case,) = fitted(ours.vocab, world_sizes=(2,), select="w2-fp32-classic")
    torch.manual_seed(1234)
    assert torch.equal(operations.of(case).make(case, seed=5).tensors["logits"], torch.randn(13, 17, 22) * 1000)
    assert case.problem.reduction == "mean"


def test_seeds_and_groups_get_values_of_their_own():
    (case,) = fitted(ours.vocab, world_sizes=(2,), select="w2-fp32-unit_scale")
    made = [operations.of(case).make(case, *key).tensors["logits"] for key in [(0, 0), (0, 0), (1, 0), (0, 1)]]
    assert [torch.equal(made[0], other) for other in made[1:]] == [True, False, False]


@pytest.mark.slow
def test_no_bound_accepts_nan_or_a_result_of_the_wrong_sign():
    # Left out: cases whose right gradient is 0, as it is under a saturated soft cap.
    for case in fitted(
        ours.vocab,
        level="quick",
        world_sizes=(2,),
        select="not (nan or inf or overflow or ignored_all or no_tokens or softcap_far_down or padded_softcap)",
    ):
        operation = operations.of(case)
        for name, expected in operation.expect(case, operation.make(case, 0), Judging()).items():
            assert expected.value.isfinite().all(), case.problem.id
            for wrong in (expected.value * torch.nan, -expected.value):
                found = compare(case, operation.specs(case)[name], 0, 0, (), [wrong.float()], expected)
                assert found.share > 1, (case.problem.id, name)


@pytest.mark.parametrize(
    ("got", "tolerance", "right"),
    [(-torch.inf, 6000, True), (-torch.inf, 100, False), (torch.inf, 6000, False), (torch.inf, 200_000, True)],
)
def test_an_infinity_is_right_only_if_the_tolerance_reaches_past_the_dtype_on_its_side(got, tolerance, right):
    (case,) = fitted(ours.vocab, level="quick", world_sizes=(2,), select="fp16-unit_scale")
    spec = operations.of(case).specs(case)["loss"]
    expected = Expected(*torch.tensor([[-60_000], [tolerance]], dtype=torch.float64))
    assert (compare(case, spec, 0, 0, (), [torch.tensor([got]).half()], expected).share <= 1) == right


@pytest.mark.parametrize(("name", "failed"), [(None, set()), ("only_2048_tokens_get_a_gradient", {"gradient"})])
def test_a_case_of_many_copies_judges_every_copy(name, failed):
    subject = loaded(FAULTS[name][0] if name else "impls-vocab")
    case = replace(subject.find("vocab-w2-bf16-past_2_31"), width=8, copies=300)
    with Engine(Settings()) as runner:
        results = runner.run(subject, case).results
    assert {result.check for result in results if result.status != "passed"} == failed


@pytest.mark.parametrize(
    ("gpus", "world", "backend", "placed"),
    [
        (2, 2, "auto", ("nccl", 2)),
        (1, 2, "auto", ("gloo", 0)),
        (8, 1, "gloo", ("gloo", 0)),
    ],
)
def test_nccl_takes_the_world_sizes_that_the_gpus_can_hold(gpus, world, backend, placed, monkeypatch):
    monkeypatch.setattr(placement, "gpu_count", lambda: gpus)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    where = placement.place(world, ours.vocab.devices, Settings(backend=backend))
    assert (where.backend, where.gpus) == placed


def test_selection_reads_like_pytests():
    chosen = compile_expression("W2-bf16 and not (mean or 1000)")
    assert [chosen(f"vocab-w2-bf16-{name}") for name in ("flat", "mean", "scale_1000")] == [True, False, False]
    for unreadable in ("a b", "a and", "(a", "()"):
        with pytest.raises(UsageError, match="cannot read -k"):
            compile_expression(unreadable)
