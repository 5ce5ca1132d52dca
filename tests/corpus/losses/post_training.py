"""Correct losses over candidates, for a head that looks further ahead, and with a mean over sequences."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

import conformance
from tests.corpus.losses.reference.rl import Ahead, DistilledSequenceMean, Sampled, SequenceMean


@conformance.adapter(
    "batch",
    mesh_dims={"dp"},
    supports={"ignore_index", "num_tokens"},
    reductions={"mean"},
    conventions={"mean_over": "sequences", "combine": "mean", "all_ignored": "zero"},
)
def narrow_sequence_mean(logits, target, shard, reduction="mean", ignore_index=-100, num_tokens=None):
    """Every op is PyTorch's, in the input's dtype."""
    losses = F.cross_entropy(logits.flatten(0, 1), target.flatten().long(), ignore_index=ignore_index, reduction="none")
    lengths = (target != ignore_index).sum(1)
    if num_tokens is None:
        dist.all_reduce(num_tokens := torch.count_nonzero(lengths), group=shard.group)
    means = losses.view(target.shape).sum(1) / lengths.clamp(min=1)
    return means.sum() / num_tokens.clamp(min=1) * shard.world_size


sampled = Sampled.adapter("sampled")
looking_ahead = Ahead.adapter("looking_ahead", {"order": "zigzag", "result": "whole"})
sequence_mean = SequenceMean.adapter("sequence_mean", {"combine": "sum"})
distilled_sequence_mean = DistilledSequenceMean.adapter("distilled_sequence_mean", {"order": "zigzag"})
POST_TRAINING = [sampled, looking_ahead, sequence_mean, distilled_sequence_mean, narrow_sequence_mean]
