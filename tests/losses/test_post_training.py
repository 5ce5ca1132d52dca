"""Candidates, ``ahead`` and means over sequences: what the suite hands over, and the causes that it names."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import conformance
from conformance.core.errors import DeclarationError
from conformance.core.settings import Settings
from conformance.engine.problems import Unsupported
from conformance.losses import operations, planning
from tests.corpus.losses.faulty import FAULTS
from tests.corpus.losses.post_training import looking_ahead, sampled
from tests.marks import slow_after
from tests.subjects import planned


def drawn(adapter, k):
    for problem in planned(adapter).problems(Settings("quick", (2,), select=k)):
        with contextlib.suppress(Unsupported):
            case = planning.fit(problem, adapter)
            yield case, operations.of(case).make(case, 0)


def test_candidates_are_distinct_padded_last_and_hold_each_kept_target():
    seen = list(drawn(sampled, "candidates"))
    assert len(seen) > 40
    for case, inputs in seen:
        ids = inputs.tensors["candidates"]
        ordered = ids.sort().values
        assert (ids.dtype, ids.shape[:-1]) == (torch.int64, case.tokens)
        assert ((ids >= -1) & (ids < case.partition.classes)).all()
        assert not ((ordered.diff() == 0) & (ordered[..., 1:] >= 0)).any()
        assert ((ids >= 0).int().diff() <= 0).all()
        assert (ids == inputs.ids[..., None]).any(-1)[inputs.kept].all()
    assert any((inputs.tensors["candidates"] == -1).all(-1).any() for _, inputs in seen)


def test_each_label_lies_ahead_within_its_document():
    seen = list(drawn(looking_ahead, "ahead"))
    assert any(
        inputs.options["ahead"] > case.partition.token_sizes[1][0] and inputs.kept.any() for case, inputs in seen
    )
    for case, inputs in seen:
        ahead, ends = inputs.options["ahead"], case.partition.documents
        for row, step in inputs.kept.nonzero().tolist():
            assert inputs.tensors["target"][row, step + ahead] == inputs.ids[row, step]
            assert not any(step < end <= step + ahead for end in ends)


@pytest.mark.parametrize(
    ("name", "k", "words"),
    slow_after(
        2,
        [
            ("candidates_are_ignored", "fp32-candidates_top", "the softmax is over the whole vocabulary"),
            ("candidates_padding_is_clamped", "fp32-candidates_top_p", "is taken for class 0"),
            ("candidates_need_not_hold_the_target", "no_candidate", "which is not among its candidates"),
            ("ahead_is_ignored", "dp1_sp2_tp1_ahead_3", "shifted by 1, whatever ahead is"),
            ("ahead_has_the_first_heads_count", "dp1_sp2_tp1_ahead_3", "the first head's count"),
            ("sequence_length_is_that_of_one_shard", "dp1_sp2_tp1_empty_rows", "length is taken from one shard"),
            ("sequence_mean_is_over_tokens", "dp2_sp1_tp1_empty_rows", "conventions={'mean_over': 'tokens'}"),
            (
                "sequence_mean_counts_empty_sequences",
                "dp2_sp1_tp1_empty_rows",
                "counts the sequences that have no loss",
            ),
            ("sequence_mean_ignores_packing", "dp1_sp2_tp1_long_documents", "a packed row for one sequence"),
        ],
    ),
)
def test_a_cause_is_named(name, k, words):
    assert words in str(conformance.check(FAULTS[name][0], level="quick", world_sizes=[2], k=k))


@pytest.mark.parametrize(
    ("declaration", "words"),
    [
        ({"layout": "batch", "supports": {"ahead"}}, "needs conventions={'shift': 'here'}"),
        ({"conventions": {"mean_over": "sequences"}, "reductions": {"mean"}}, "needs the batch layout"),
        ({"layout": "batch", "conventions": {"mean_over": "sequences"}}, "not in reductions"),
        ({"operation": "distillation", "supports": {"candidates"}}, "unknown value 'candidates'"),
    ],
)
def test_a_declaration_that_means_nothing_is_refused(declaration, words):
    with pytest.raises(DeclarationError, match=words):
        conformance.adapter(**declaration)(lambda *given, **options: None)


@pytest.mark.slow
def test_the_grpo_example_conforms():
    pytest.importorskip("transformers")
    report = conformance.check("examples/grpo_with_top_p.py", level="quick", world_sizes=4, k="dp2_tp2")
    assert report.ok, str(report)


@conformance.adapter(world_sizes={1}, supports={"ignore_index"}, dtypes={"fp32"})
def classes_second(logits, target, shard, ignore_index=-100):
    return F.cross_entropy(logits.movedim(-1, 1), target, ignore_index=ignore_index, reduction="none")


def test_pytorchs_loss_conforms_with_the_classes_second_unless_strict():
    keywords = {"level": "quick", "world_sizes": [1], "k": "wide_ids or wide_tail"}
    assert conformance.check(classes_second, **keywords).ok
    assert not conformance.check(classes_second, strict=True, **keywords).ok


@pytest.mark.slow
def test_shrinking_keeps_the_cause(command):
    code, said = command(
        "replay",
        "tests.corpus.losses.faulty:candidates_padding_is_clamped",
        "vocab-w2-fp32-candidates_top_p",
        "--shrink",
    )
    assert (code, "taken for class 0" in said, "whole vocabulary" in said) == (1, True, False)


def test_a_nan_bias_need_not_reach_the_positions_with_no_loss():
    report = conformance.check("impls-linear-next-token", world_sizes=[1], k="fp32-nan_bias")
    assert report.ok, str(report)
