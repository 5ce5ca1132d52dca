"""The reader's own library, as the docs' snippets imagine it."""

import impls


def cross_entropy(logits, target, group, label_smoothing=0.0):
    return impls.vocab_parallel_cross_entropy(logits, target, group=group, label_smoothing=label_smoothing)


def reverse_kl(student, teacher, group):
    return impls.vocab_parallel_distillation(student, teacher, group=group, divergence="reverse_kl")


def log_probs(logits, target, group, candidates, ignore_index):
    options = {"candidates": candidates, "ignore_index": ignore_index}
    return impls.vocab_parallel_log_probs(logits, target, group=group, return_entropy=True, **options)


def sequence_mean(losses, mask, sp_group, dp_group):
    groups = {"sp_group": sp_group, "dp_group": dp_group}
    return impls.reduce_tokens(losses, mask, **groups, mean_over="sequences", combine="mean")


def step_loss(logits, labels, sp_group, dp_group, ignore_index):
    groups = {"group": None, "sp_group": sp_group, "dp_group": dp_group}
    return impls.next_token_cross_entropy(logits, labels, **groups, combine="mean", ignore_index=ignore_index)
