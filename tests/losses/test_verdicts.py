"""The suite on losses of known quality. ``python -m tests.measure`` is the long form of this file."""

import pytest
import torch

import conformance
from tests.corpus.losses.blind import BASES, ROUNDS
from tests.corpus.losses.correct import CORRECT
from tests.corpus.losses.faulty import FAULTS
from tests.corpus.losses.gathered import gathered
from tests.corpus.losses.reference.vocab import Vocab
from tests.marks import slow_after
from tests.measure.mutants import EXPLAINED, mutants
from tests.measure.running import first_failure, twins

# A sample of the faults, each with a case that was designed for its kind.
SAMPLE = {
    "no_maximum": "classic",
    "log_of_softmax": "classic",
    "epsilon_in_the_log": "edge_peak",
    "small_gradients_dropped": "scale_30",
    "bf16_gradient_has_no_softmax": "width_1023",
    "masked_shard_gives_nan": "masked_shard",
    "masked_block_gives_nan": "masked_blocks",
    "tile_padding_joins_the_sum": "width_129",
    "first_column_missed": "edge_targets",
    "global_rank_for_the_offset": "per_token",
    "smoothing_over_the_local_shard": "smoothing",
    "smoothing_takes_the_log_of_an_underflow": "smoothing_underflow",
    "soft_cap_makes_padding_finite": "padded_softcap",
    "z_loss_acts_when_off": "options_off",
    "mean_counts_ignored_tokens": "ignored_mean",
    "upstream_taken_as_a_scalar": "unit_scale",
    "upstream_read_as_contiguous": "transposed_upstream",
    "logits_read_as_contiguous": "transposed",
    "no_gradient": "unit_scale",
    "wrong_under_no_grad": "no_grad",
    "sum_by_matmul_under_autocast": "autocast",
    "fp32_logits_overwritten": "unit_scale",
    "logits_restored_in_backward": "unit_scale",
    "writes_before_a_view": "sliced",
    "upstream_overwritten": "unit_scale",
    "ranks_differ_in_the_last_bit": "unit_scale",
    "default_group": "classic",
    "all_reduce_of_a_strided_tensor": "unit_scale",
    "rank_without_targets_skips_a_collective": "first_rank_targets",
    "saved_in_a_global": "reuse",
    "saved_on_a_stack": "reuse",
    "result_buffer_reused": "reuse",
    "gradient_buffer_reused": "reuse",
    "second_backward_differs": "reuse",
    "bad_ids_pass": "bad_target_at_the_end",
    "only_the_last_rank_raises": "bad_target_negative",
    "sequence_mean_of_means": "ignored_mean",
    "sequence_takes_the_first_slice": "unit_scale",
    "sequence_rank_with_no_kept_token_gives_nan": "ignored_half",
    "sequence_chunks_differ_in_number": "uneven",
    "sequence_bad_id_is_nan_on_its_rank_only": "bad_target_negative",
    "mesh_mean_of_means": "dp1_sp2_tp1_mean",
    "mesh_sum_leaves_out_sp": "dp1_sp2_tp1_mean",
    "mesh_sum_counts_tp_copies": "sum",
    "mesh_collective_hidden_from_autograd": "unit_scale",
    "mesh_class_axis_swapped_not_moved": "classes_first",
    "linear_hidden_gradient_not_summed": "unit_scale",
    "linear_entropy_gradient_needs_the_other": "entropy_alone",
    "linear_weight_gradient_summed_in_16_bits": "accumulation",
    "linear_bias_added_twice": "bias",
    "linear_frozen_weight_stops_the_gradient": "frozen_weight",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLE)
def test_a_faulty_loss_fails_the_check_that_names_its_fault(name):
    adapter, check = FAULTS[name]
    assert first_failure(adapter, check, "quick", worlds=(2,), wanted=lambda case: case.name == SAMPLE[name])


# What the blind rounds got past the suite, each with the ranks, the check and the cases that now catch it.
ONCE_MISSED = {
    "vocab_tiny_upstream_rows_skipped": ("round_1", 2, "gradient", "upstream_minute_none"),
    "sequence_eval_reuses_gather_buffer": ("round_1", 2, "reuse", "reuse_no_grad_none"),
    "linear_chunk_size_from_local_vocab": ("round_1", 2, "collectives", "long_wide_and_uneven"),
    "linear_leaks_matmul_precision": ("round_1", 2, "training", "training_switches"),
    "mesh_partial_avg_taken_as_sum": ("round_1", 2, "loss", "dp1_sp1_tp2_tp_averaged"),
    "mesh_groups_cached_by_shape": ("round_1", 4, "loss", "dp2_sp1_tp2_mean dp2_sp1_tp2_column_major_mean"),
    "linear_matmul_precision_restored_lossily": ("round_2", 2, "training", "training_switches"),
    "top_k_length_from_first_token": ("round_4", 2, "loss", "ragged_ids"),
    "backward_skipped_on_zero_sum": ("round_4", 2, "gradient", "upstream_centred_quick"),
    "scoring_path_keeps_padding": ("round_4", 2, "loss", "no_grad_on_awkward_shards"),
    "edge_label_in_logits_dtype": ("round_4", 2, "loss", "dp1_sp2_tp1_wide_labels"),
    "prompt_shard_skips_edge_label": ("round_4", 2, "loss", "dp1_sp2_tp1_long_prompts"),
    "document_ends_use_default_ignore": ("round_4", 2, "loss", "dp1_sp2_tp1_documents_ignore_index"),
    "unmasked_mean_ignores_count": ("round_4", 2, "loss", "dp2_sp1_tp1_micro_batches_unmasked"),
    "full_mask_shortcuts_count": ("round_4", 2, "loss", "dp2_sp1_tp1_one_token_ignored"),
    "teacher_cached_by_buffer": ("round_5", 2, "training", "training_quick"),
    "jsd_endpoint_shortcut": ("round_5", 2, "loss", "beta_nearly_1"),
    "top_k_cut_to_shortest_list": ("round_5", 2, "loss", "ragged_ids"),
    "halo_in_sixteen_bits": ("round_5", 2, "loss", "dp1_sp2_tp1_wide_labels"),
    "WidthOfFirstToken": ("round_6", 2, "loss", "ragged_ids"),
    "heads_share_shifted_labels": ("round_7", 2, "reuse", "reuse_other_options"),
    "nonzero_loss_means_present": ("round_7", 2, "loss", "certain_mean"),
    "greedy_tokens_unchecked": ("round_8", 2, "bad_target", "bad_target_one_candidate"),
    "hidden_tail_dropped": ("round_5", 2, "loss", "hidden_1000_quick"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ONCE_MISSED)
def test_a_fault_that_was_written_blind_fails_where_its_correct_twin_passes(name):
    title, world, check, cases = ONCE_MISSED[name]
    there = {"worlds": (world,), "wanted": lambda case: case.name in cases.split()}
    fault = ROUNDS[title][name]
    assert first_failure(fault, check, "standard", **there)
    assert not any(first_failure(twin, None, "standard", **there) for twin in twins(fault, BASES[title].values()))


@pytest.mark.slow
@pytest.mark.parametrize(
    "adapter", [each for each in CORRECT if "compiled" not in each.name][::6], ids=lambda adapter: adapter.name
)
def test_a_correct_loss_passes(adapter):
    """A sample, and without what compiles, which takes longer than all the rest."""
    report = conformance.check(adapter, level="quick", world_sizes=[2], seed=1, k="not compiled")
    assert report.ok, str(report)
    assert sum(result.check == "gradient" and result.status == "passed" for result in report.results) > 30


@pytest.mark.slow
def test_every_explained_survivor_is_still_a_mutant():
    assert set(EXPLAINED) < set(mutants())


def statuses(adapter, k, **keywords):
    report = conformance.check(adapter, level="quick", world_sizes=[2], k=k, **keywords)
    return {result.check: result.status for result in report.results}


def test_overwriting_the_input_fails_only_non_mutation():
    found = statuses(FAULTS["gradient_written_over_the_logits"][0], "fp32-unit_scale")
    assert {check for check, status in found.items() if status != "passed"} == {"non_mutation"}


@pytest.mark.parametrize(
    ("ranks", "k", "status"),
    [((0, 1), "int32", "unsupported"), ((1,), "int32", "failed"), ((0, 1), "fp32-unit_scale", "failed")],
)
def test_only_an_exotic_input_may_be_refused_and_only_by_every_rank(ranks, k, status):
    @conformance.adapter()
    def refuses(logits, target, shard):
        assert shard.rank not in ranks
        return gathered(logits, target, shard)

    assert statuses(refuses, k)["completes"] == status


def test_a_wrong_answer_stands_though_backward_then_refuses():
    class WrongThenRefuses(Vocab):
        def reduce(self, losses):
            return losses + 1

        def backward(self, *given):
            raise TypeError

    adapter = WrongThenRefuses.adapter()
    assert statuses(adapter, "int32")["loss"] == "failed"


def test_strict_takes_away_the_allowance_for_pytorchs_own_error():
    assert [statuses(gathered, "bf16-unit_scale", strict=strict)["gradient"] for strict in (False, True)] == [
        "passed",
        "failed",
    ]


def test_a_loss_of_one_dtype_and_one_reduction_still_meets_the_classic_case():
    narrow = conformance.adapter(dtypes=[torch.bfloat16], reductions=["sum"])(gathered)
    report = conformance.check(narrow, level="quick", world_sizes=[4], k="classic")
    judged = {result.case for result in report.results if result.status == "passed"}
    assert judged == {f"vocab-{group}-bf16-classic" for group in ("w4", "w2of4", "w2of4s", "w1of4")}


@pytest.mark.parametrize(
    ("returned", "words"),
    slow_after(
        1,
        [
            (lambda loss: None, "returned None as the loss"),
            (lambda loss: (loss, loss), "returned a tuple of 2 as the loss"),
            (lambda loss: loss.sum().item(), "returned a float"),
            (lambda loss: loss.long(), "as torch.int64"),
            (lambda loss: loss.flatten(), "shape [35], expected [5, 7]"),
        ],
    ),
)
def test_a_wrong_type_or_shape_is_named(returned, words):
    adapter = conformance.adapter()(lambda logits, target, shard: returned(gathered(logits, target, shard)))
    (failure,) = conformance.check(adapter, level="quick", world_sizes=[1], k="fp32-unit_scale").failures
    assert failure.check == "loss"
    assert words in failure.message


def test_the_callers_torch_settings_do_not_reach_the_oracle():
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        report = conformance.check("impls-linear", level="quick", world_sizes=[1], k="every_option")
    assert report.ok, str(report)
