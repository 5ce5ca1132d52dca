"""Each library's vocab-parallel entropy called directly, and the right one."""

import heads
import loading
import plain
import torch
import torch.distributed as dist
from plain import LIBRARY
from torch import Tensor


def entropy(logits: Tensor) -> Tensor:
    """Summed over the tokens."""
    if LIBRARY == "swift":
        library = loading.swift()
        return library.vocab_parallel_entropy(library.vocab_parallel_log_softmax(logits)).sum()
    target = torch.zeros(logits.shape[:-1], dtype=torch.long)
    if LIBRARY == "trl-chunked":
        return heads.trl(logits, target)[1].sum()
    if LIBRARY == "rlinf":
        return loading.rlinf().vocab_parallel_entropy_and_log_probs(logits, target)[0].sum()
    if LIBRARY == "skyrl-support":
        return plain.skyrl_support(logits, target).entropy.sum()
    if LIBRARY == "areal":
        return loading.areal().gather_logprobs_entropy(logits, target, tp_group=dist.group.WORLD)[1].sum()
    loading.megatron_groups()
    if LIBRARY == "verl-entropy":
        return loading.whole("verl.utils.megatron.tensor_parallel").vocab_parallel_entropy(logits).sum()
    if LIBRARY == "skyrl-entropy":
        return loading.skyrl().vocab_parallel_entropy(logits).sum()
    raise SystemExit(f"unknown library {LIBRARY!r}")


def right(whole: Tensor) -> Tensor:
    return torch.distributions.Categorical(logits=whole).entropy().sum()
