"""The batch layout: who holds what, and the causes that a failure names."""

import pytest
import torch

import conformance
from conformance.core.settings import Settings
from conformance.engine.problems import Unsupported
from conformance.losses import layouts, operations, planning
from tests.corpus.losses.faulty import FAULTS
from tests.corpus.losses.stepping import EVERY_CONVENTION, gathered_batch, neighbours
from tests.marks import slow_after
from tests.subjects import planned


def cases(adapter, world):
    for problem in planned(adapter).problems(Settings("standard", (world,), select="fp32-dp")):
        try:
            yield planning.fit(problem, adapter)
        except Unsupported:
            continue


def test_zigzag_splits_each_document_on_its_own():
    case = planning.fit(planned(gathered_batch).find("batch-w2-fp32-dp1_sp2_tp1_documents_ragged"), gathered_batch)
    assert case.partition.documents == (0, 4, 16, 24)
    assert layouts.of(case).holding(case, 0).steps.tolist() == [0, 3, 4, 5, 6, 13, 14, 15, 16, 17, 22, 23]


@pytest.mark.parametrize("adapter", [gathered_batch, neighbours], ids=lambda adapter: adapter.name)
def test_each_token_is_held_once_and_its_label_is_the_next_steps(adapter):
    seen = list(cases(adapter, 4))
    assert len(seen) > 50
    for case in seen:
        held, inputs = torch.zeros(case.tokens), operations.of(case).make(case, 0)
        for rank in range(4):
            held[layouts.of(case).holding(case, rank).tokens] += 1
        assert (held == case.partition.mesh["tp"]).all()
        assert torch.equal(inputs.tensors["target"].roll(-1, 1)[inputs.kept], inputs.ids[inputs.kept])
        assert not inputs.kept[:, torch.tensor(case.partition.documents[1:]) - 1].any()


def test_eight_ranks_split_all_three_dimensions():
    assert {"dp": 2, "sp": 2, "tp": 2} in [case.partition.mesh for case in cases(gathered_batch, 8)]


@pytest.mark.parametrize(
    ("name", "k", "words"),
    slow_after(
        2,
        [
            ("batch_labels_are_not_shifted", "dp1_sp2_tp1_prompts", "the labels are not shifted"),
            ("batch_labels_are_shifted_twice", "dp1_sp2_tp1_prompts", "the labels are shifted twice"),
            ("batch_boundary_token_is_lost", "dp1_sp2_tp1_prompts", "the token at each edge between shards is lost"),
            ("batch_mean_of_means", "dp2_sp1_tp1_prompts", "a mean of means over ranks"),
            ("batch_counts_tp_copies", "dp1_sp1_tp2_prompts", "divided by the size of tp"),
            ("batch_mean_of_micro_batch_means", "dp2_sp1_tp1_long", "a mean of means over micro-batches"),
            ("batch_does_not_undo_the_averaging", "dp2_sp1_tp1_prompts", "dp, which is 2; DDP and FSDP average"),
            ("batch_gradient_is_doubled_by_its_all_reduce", "dp2_sp1_tp1_prompts", "is 2 x the right one"),
            ("batch_returns_its_share_for_the_whole", "dp2_sp1_tp1_prompts", "declare conventions={'combine': 'sum'}"),
        ],
    ),
)
def test_a_cause_is_named(name, k, words):
    assert words in str(conformance.check(FAULTS[name][0], level="quick", world_sizes=[2], k=k))


@pytest.mark.slow
@pytest.mark.parametrize("adapter", EVERY_CONVENTION[::26], ids=lambda adapter: adapter.name)
def test_a_correct_loss_passes_in_other_conventions(adapter):
    report = conformance.check(adapter, level="quick", world_sizes=[4], k="dp2_sp2_tp1 or dp1_sp2_tp2")
    assert report.ok, str(report)
