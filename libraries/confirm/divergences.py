"""Each library's distillation loss called directly, and the right one."""

import types

import loading
import plain
import torch
import torch.distributed as dist
from plain import LIBRARY
from torch import Tensor


def loss(student: Tensor, teacher: Tensor, k: int | None = None, mask: list[bool] | None = None) -> Tensor:
    """The mean over the tokens, of this rank's logits ``[1, tokens, width]``. ``k`` is all classes unless given."""
    group, ranks = dist.group.WORLD, dist.get_world_size()
    k, kept = k or ranks * student.shape[-1], torch.tensor([mask or [True] * student.shape[1]])
    if LIBRARY == "automodel":
        function = loading.whole("nemo_automodel.components.loss.kd_loss").KDLoss(tp_group=group)
        return function(student, teacher, torch.where(kept, 0, -100))
    if LIBRARY in ("skyrl-soft", "skyrl-soft-top-k"):
        library = loading.alone("skyrl.backends.skyrl_train.mtp.soft_ce")
        if LIBRARY == "skyrl-soft":
            return library.draft_soft_ce(student, teacher.detach(), kept, vocab_parallel_group=group)
        return library.draft_soft_ce_topk(student, teacher.detach(), kept, k, vocab_parallel_group=group)
    if LIBRARY == "trl-jsd":
        function = loading.whole("trl.experimental.gkd").GKDTrainer.generalized_jsd_loss
        return function(student, teacher, torch.where(kept, 0, -100))
    if LIBRARY == "liger-linear-jsd":
        function = loading.whole("liger_kernel.transformers.functional").liger_fused_linear_jsd
        identity = torch.eye(student.shape[-1], dtype=student.dtype)
        return function(student[0], identity, teacher[0], identity, torch.where(kept[0], 0, -100))
    if LIBRARY == "swift-kl":
        library = loading.swift()
        return library.vocab_parallel_kl_div(*map(library.vocab_parallel_log_softmax, (student, teacher))).mean()
    if LIBRARY.startswith("modelopt"):
        library, config = loading.modelopt(), types.SimpleNamespace(tensor_model_parallel_size=ranks)
        if LIBRARY == "modelopt-top-k":
            function = library.TopKLogitsKLLoss(config, top_k=k)
        else:
            function = library.LogitsKLLoss(config, reverse=LIBRARY == "modelopt-reverse")
        losses, partial, _ = function(student, teacher)
        return _added(losses.mean()) if partial else losses.mean()
    if LIBRARY.startswith("megatron-top-k"):
        parts = [torch.empty_like(teacher) for _ in range(ranks)]
        dist.all_gather(parts, teacher.detach())
        parts[dist.get_rank()] = teacher
        return from_top_k(student, *torch.cat(parts, -1).log_softmax(-1).topk(k))
    raise SystemExit(f"unknown library {LIBRARY!r}")


def from_top_k(student: Tensor, log_probs: Tensor, ids: Tensor) -> Tensor:
    """Megatron's."""
    place = dist.get_world_size(), dist.get_rank(), dist.group.WORLD
    function = loading.megatron_distillation().topk_kl_div
    return _added(function(student, log_probs, ids, *place, add_ghost_token=LIBRARY.endswith("tail")).mean())


def _added(part: Tensor) -> Tensor:
    """Over the ranks, outside autograd, as Megatron's training loop does."""
    total = part.detach().clone()
    dist.all_reduce(total)
    return total + (part - part.detach()).nan_to_num()


def right(student: Tensor, teacher: Tensor) -> Tensor:
    """The library's divergence over all of these classes, from whole logits."""
    q, p = student.log_softmax(-1), teacher.detach().log_softmax(-1)
    if LIBRARY.endswith("jsd"):
        mixture = ((p.exp() + q.exp()) / 2).log()
        return sum((x.exp() * (x - mixture)).masked_fill(x == -torch.inf, 0).sum(-1).mean() for x in (p, q)) / 2
    p, q = (q, p) if LIBRARY == "modelopt-reverse" else (p, q)
    terms = p.exp() * (-q if LIBRARY.startswith("skyrl") else p - q)
    return terms.masked_fill(p == -torch.inf, 0).sum(-1).mean()


def right_gradient(student: Tensor, teacher: Tensor) -> Tensor:
    """This rank's part of it."""
    return plain.own_part(torch.autograd.grad(right(student, teacher), student)[0])
