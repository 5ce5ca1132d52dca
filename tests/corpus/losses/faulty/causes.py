"""Which likely causes are true of which faulty losses. The labels are model-labelled, from each loss's source.

Any other cause that the suite names for a loss counts as false.
"""

_EDGE, _MEANS, _FACTOR = "at each edge between shards is lost", "mean of means over (ranks|dp|sp)", "a constant factor"
# A count that is clamped to 1 also makes the mean of no tokens 0.
_CLAMPED = "mean over no tokens follows the other convention"
TRUE_CAUSES = {
    "batch_labels_are_not_shifted": "not shifted",
    "batch_labels_are_shifted_twice": "shifted twice",
    "batch_shifts_what_was_shifted": "were shifted already",
    "batch_last_step_predicts_the_first_token": "predicts its first token",
    "batch_boundary_token_is_lost": _EDGE,
    "batch_documents_predict_each_other": "the next one's first token",
    "batch_mean_of_means": f"{_MEANS}|{_CLAMPED}",
    "batch_counts_over_dp_only": "mean of means over (ranks|sp)",
    "batch_counts_tp_copies": "divided by the size of tp",
    "batch_counts_before_the_shift": "counted before the shift",
    "batch_clamps_each_ranks_count": f"{_CLAMPED}|{_FACTOR}",
    "batch_ignores_num_tokens": "sum of means over micro-batches",
    "batch_sums_num_tokens_again": "divided by the size of dp",
    "batch_does_not_undo_the_averaging": "divided by the size of dp times sp",
    "batch_undoes_the_averaging_over_dp_only": "divided by the size of sp",
    "batch_backward_sums_the_upstream_gradient": "multiplied by the size of sp",
    "batch_returns_its_share_for_the_whole": "their sum is right",
    "batch_mean_of_micro_batch_means": f"mean of means over micro-batches|{_CLAMPED}",
    "batch_gradient_is_doubled_by_its_all_reduce": "multiplied by the size of dp",
    "gradient_times_the_world_size": "gradient is scaled by the world size.* multiplied",
    "fused_batch_leaves_the_hidden_gradient_partial": "hidden gradient follows",
    "fused_batch_sums_the_weight_gradient_that_the_trainer_sums_again": "multiplied by the size of sp",
    "fused_batch_suits_only_the_hidden_gradient_to_ddp": "divided by the size of dp times sp",
    "fused_batch_loses_the_boundary_token": _EDGE,
    "fused_batch_takes_a_mean_of_means": f"{_MEANS}|{_CLAMPED}",
    "distilled_batch_takes_a_mean_of_means": _MEANS,
    "distilled_batch_ignores_num_tokens": "sum of means over micro-batches",
    "distilled_batch_counts_masked_tokens": "masked ones too",
    "fused_distilled_batch_leaves_the_hidden_gradient_partial": "hidden gradient follows",
    "kl_in_the_other_direction": "'reverse_kl'",
    "kl_leaves_out_the_teachers_entropy": "'soft_cross_entropy'",
    "kl_teacher_has_no_temperature": "temperature is applied as in the convention 'done'",
    "kl_is_not_scaled_by_the_temperature": _FACTOR,
    "kl_gradient_has_no_temperature": _FACTOR,
    "kl_backward_sums_the_upstream_gradient": "gradient is scaled by the world size.* multiplied",
    "kl_returns_its_own_classes_terms": "the partial loss",
    "kl_mean_counts_masked_tokens": "masked ones too",
    "jsd_beta_weighs_the_student": "beta for the student's weight",
    "top_k_is_not_renormalised": "'raw'",
    "fused_kl_hidden_gradient_is_not_summed": "hidden gradient follows",
    "linear_hidden_gradient_not_summed": "hidden gradient follows",
    "mesh_sum_counts_tp_copies": "scaled by the world size",
    "mesh_sum_counts_replicas": "scaled by the world size",
    "smoothing_by_the_other_convention": "smooths by the other convention",
    "temperature_left_out_of_backward": _FACTOR,
    "mean_counts_ignored_tokens": "ignored ones too",
    "mean_ignores_class_weights": "not their class weights",
    "mean_of_nothing_is_zero": _CLAMPED,
    "fp64_computed_in_fp32": "only fp32 accuracy",
    "sequence_gradient_summed_over_ranks": "gradient is scaled by the world size.* multiplied",
    "local_class_ids": "local class ids",
    "candidates_are_ignored": "over the whole vocabulary",
    "candidates_padding_is_clamped": "taken for class 0",
    "candidates_padding_wraps_round": "taken for the last class",
    "ahead_is_ignored": "shifted by 1, whatever",
    "ahead_has_the_first_heads_count": "first head's count",
    "ahead_crosses_into_the_next_document": "only the last position has no loss|the next one's tokens",
    "sequence_length_is_that_of_one_shard": "taken from one shard",
    "sequence_mean_is_over_tokens": "the mean over tokens",
    "sequence_mean_counts_empty_sequences": "sequences that have no loss",
    "sequence_mean_ignores_packing": "packed row for one sequence",
}

# The faulty losses whose gravest failure is rightly not `wrong`, though it is in the check `loss` or `gradient`.
NOT_WRONG = {"kl_teacher_gets_a_gradient": "side_effect", "sum_in_the_input_dtype": "imprecise"}
# These are right on finite input, and hide a NaN or an infinity.
NOT_WRONG |= dict.fromkeys(
    (
        *("nan_becomes_a_mask", "nan_is_lost_on_the_last_rank", "infinity_is_clamped", "mean_skips_nan"),
        *("masked_target_gives_a_finite_loss", "gradient_is_cleaned_of_nan", "upstream_is_cleaned"),
        *("linear_weight_gradient_is_cleaned_of_nan", "kl_swallows_a_nan_teacher"),
    ),
    "unguarded",
)
