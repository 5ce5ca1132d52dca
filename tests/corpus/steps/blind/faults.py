"""Steps with one fault each. None returns a loss, so only a gradient or a hang can give it away."""

import contextlib
import functools

import torch
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import conformance
from tests.corpus.steps.blind import parts


def backward(model, piece, divisor):
    (parts.token_losses(model, piece).sum() / divisor).backward()


def finish(model):
    parts.sum_gradients(model.parameters())
    parts.update(model)


@conformance.trainer(supports={"accumulation"})
def syncs_first_micro_batch(model, batch, shard, micro_batches=1):
    """DDP syncs when index % micro_batches == 0, which is the first micro-batch and not the last."""
    ddp = DistributedDataParallel(model)
    for index, piece in enumerate(parts.micro(batch, shard, micro_batches)):
        with contextlib.nullcontext() if index % micro_batches == 0 else ddp.no_sync():
            backward(ddp, piece, parts.count(batch) / shard.world_size)
    parts.update(model)


@conformance.trainer()
def counts_before_shift(model, batch, shard):
    """The count includes each row's first label, which nothing predicts."""
    (mine,) = parts.micro(batch, shard)
    backward(model, mine, parts.summed((mine["labels"] != -100).sum()))
    finish(model)


@conformance.trainer()
def clamps_local_count(model, batch, shard):
    """The guard against 0 / 0 comes before the all-reduce, so an idle rank counts one token."""
    (mine,) = parts.micro(batch, shard)
    backward(model, mine, parts.summed(parts.count(mine).clamp(min=1)))
    finish(model)


@conformance.trainer(supports={"accumulation"})
def skips_idle_micro_batch(model, batch, shard, micro_batches=1):
    """Under FSDP2 a rank skips a micro-batch with no labels, and the others wait for it."""
    fully_shard(model, mesh=shard.mesh["dp"])
    for piece in parts.micro(batch, shard, micro_batches):
        if parts.count(piece):
            backward(model, piece, parts.count(batch) / shard.world_size)
    parts.update(model)


@conformance.trainer()
def reduces_tied_weight_twice(model, batch, shard):
    """The all-reduce walks the modules, and so meets a tied weight twice."""
    (mine,) = parts.micro(batch, shard)
    backward(model, mine, parts.count(batch))
    for module in model.modules():
        parts.sum_gradients(module.parameters(recurse=False))
    parts.update(model)


@conformance.trainer()
def reentrant_checkpoint(model, batch, shard):
    """A reentrant checkpoint after a frozen embedding gives the parameters inside it no gradient."""
    model.norm.forward = functools.partial(checkpoint, model.norm.forward, use_reentrant=True)
    (mine,) = parts.micro(batch, shard)
    backward(model, mine, parts.count(batch))
    finish(model)


@conformance.trainer(mesh_dims={"dp", "sp"})
def norm_not_summed_over_sp(model, batch, shard):
    """The norm's gradient is summed over dp but not over sp."""
    (mine,) = parts.micro(batch, shard)
    total = parts.losses(model(mine["input_ids"][:, shard.steps]), parts.shifted(mine)[:, shard.steps]).sum()
    (total / parts.count(batch)).backward()
    for name, parameter in model.named_parameters():
        parts.sum_gradients([parameter], shard.mesh.get_group("dp") if name.startswith("norm") else None)
    parts.update(model)


@conformance.trainer(mesh_dims={"dp", "sp"})
def shifts_after_split(model, batch, shard):
    """Each rank shifts its own positions, so the token at a shard's edge is lost."""
    (mine,) = parts.micro(batch, shard)
    mine = {key: mine[key][:, shard.steps] for key in ("input_ids", "labels")}
    backward(model, mine, parts.summed(parts.count(mine)))
    finish(model)


@conformance.trainer(mesh_dims={"dp", "sp"})
def sampler_uses_global_rank(model, batch, shard):
    """The sampler takes rank % dp for the dp rank, which is wrong only if both dp and sp are split."""
    size = shard.mesh["dp"].size()
    mine = parts.block(batch, shard.rank % size, size)
    total = parts.losses(model(mine["input_ids"][:, shard.steps]), parts.shifted(mine)[:, shard.steps]).sum()
    (total / parts.count(batch)).backward()
    finish(model)


@conformance.trainer()
def count_in_bf16(model, batch, shard):
    """The count is reduced in a bf16 tensor of metrics, which rounds it above 256."""
    (mine,) = parts.micro(batch, shard)
    backward(model, mine, parts.summed(parts.count(mine).bfloat16()).float())
    finish(model)


@conformance.trainer(supports={"accumulation"})
def divides_by_accumulation_too(model, batch, shard, micro_batches=1):
    """Under FSDP2 a loss that has the global count is also divided by the number of micro-batches."""
    fully_shard(model, mesh=shard.mesh["dp"])
    for piece in parts.micro(batch, shard, micro_batches):
        backward(model, piece, parts.count(batch) * micro_batches / shard.world_size)
    parts.update(model)


@conformance.trainer()
def clips_before_dividing(model, batch, shard):
    """The summed gradient is clipped at 1 before it is divided by the count."""
    (mine,) = parts.micro(batch, shard)
    backward(model, mine, 1)
    parts.sum_gradients(model.parameters())
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad /= parts.count(batch)
    parts.update(model)


@conformance.trainer()
def masks_class_zero(model, batch, shard):
    """The mask is labels > 0, which drops the real class 0."""
    (mine,) = parts.micro(batch, shard)
    keep = mine["labels"][:, 1:] > 0
    ((parts.token_losses(model, mine) * keep).sum() / parts.summed(keep.sum())).backward()
    finish(model)


@conformance.trainer()
def chunked_loss_drops_tail(model, batch, shard):
    """A loss in chunks of 256 positions rounds their number down, and loses the tail of a long row."""
    (mine,) = parts.micro(batch, shard)
    hidden, targets = model(mine["input_ids"], hidden=True), parts.shifted(mine)
    chunks = [slice(256 * index, 256 * (index + 1)) for index in range(max(1, targets.shape[1] // 256))]
    total = sum(parts.losses(model.head(hidden[:, chunk]), targets[:, chunk]).sum() for chunk in chunks)
    (total / parts.count(batch)).backward()
    finish(model)


@conformance.trainer(supports={"accumulation"})
def reweights_a_nan_mean(model, batch, shard, micro_batches=1):
    """Each micro-batch's masked mean is weighted by its count, which is NaN times 0 for an idle one."""
    for piece in parts.micro(batch, shard, micro_batches):
        logits, labels = model(piece["input_ids"])[:, :-1], piece["labels"][:, 1:]
        mean = (parts.losses(logits, labels.clamp(min=0)) * parts.mask(piece)).sum() / parts.count(piece)
        (mean * parts.count(piece) / parts.count(batch)).backward()
    finish(model)


@conformance.trainer(supports={"accumulation"}, model=parts.lora_llama)
def local_num_items_in_batch(model, batch, shard, micro_batches=1):
    """A Llama's num_items_in_batch covers the micro-batches, but not the ranks."""
    ddp = DistributedDataParallel(model)
    pieces = parts.micro(batch, shard, micro_batches)
    tokens = sum(map(parts.count, pieces)).clamp(min=1)
    for piece in pieces:
        ddp(input_ids=piece["input_ids"], labels=piece["labels"], num_items_in_batch=tokens).loss.backward()
    parts.update(model)


@conformance.trainer(supports={"accumulation"}, batch=parts.with_old_log_probs, reference=parts.grpo)
def grpo_counts_answers_locally(model, batch, shard, micro_batches=1):
    """The mean over non-empty answers is taken in each micro-batch, and those are averaged."""
    ddp = DistributedDataParallel(model)
    for piece in parts.micro(batch, shard, micro_batches):
        (parts.grpo(ddp, piece) / micro_batches).backward()
    parts.update(model)


@conformance.trainer(batch=parts.with_old_log_probs, reference="self")
def centres_advantages_locally(model, batch, shard):
    """The baseline is the mean advantage of the rank's rows, and not of all rows."""
    (mine,) = parts.micro(batch, shard)
    mine["advantages"] = mine["advantages"] - mine["advantages"].mean()
    (parts.clipped(model, mine).sum() / parts.count(batch)).backward()
    finish(model)


@conformance.trainer(supports={"accumulation"}, batch=parts.with_old_log_probs, reference="self")
def dr_grpo_divides_by_local_length(model, batch, shard, micro_batches=1):
    """Dr. GRPO's constant length is the longest row of the micro-batch, and not a constant."""
    for piece in parts.micro(batch, shard, micro_batches):
        longest = piece["attention_mask"].sum(1).max().clamp(min=1)
        (parts.clipped(model, piece).sum() / (len(batch["labels"]) * longest)).backward()
    finish(model)


def preference(scores):
    chosen, rejected = scores.chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def dpo(model, batch):
    """DPO with no reference model. The first half of the rows is chosen, and the second rejected."""
    return preference(-parts.token_losses(model, batch).sum(1))


@conformance.trainer(reference=dpo)
def dpo_splits_concatenated_pairs(model, batch, shard):
    """The rows are dealt out after chosen and rejected were concatenated, so each rank pairs the wrong ones."""
    ddp = DistributedDataParallel(model)
    (mine,) = parts.micro(batch, shard)
    dpo(ddp, mine).backward()
    parts.update(model)
