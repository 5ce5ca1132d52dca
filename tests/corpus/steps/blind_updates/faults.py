"""Training steps with one fault each. A docstring gives the true cause."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_

import conformance
from tests.corpus.steps.blind_updates import parts


@conformance.trainer(**parts.DP)
def count_from_attention_mask(model, batch, shard, micro_batches=1):
    """The divisor counts the attention mask's tokens, prompts included, instead of the shifted labels."""
    parts.fsdp(model, shard)
    optimizer = parts.adamw(model)
    for ids, labels in parts.split(batch, shard, micro_batches):
        (parts.token_sum(model(ids), labels) / batch["attention_mask"].sum() * shard.world_size).backward()
    optimizer.step()


@conformance.trainer(**parts.DP, max_norm=parts.MAX_NORM)
def count_per_rank(model, batch, shard, micro_batches=1):
    """Each rank divides by its own token count, so DDP takes a mean of the ranks' means."""
    ddp, optimizer = DistributedDataParallel(model), parts.adamw(model)
    count = parts.count({"labels": parts.rows(batch["labels"], shard)})
    for ids, labels in parts.split(batch, shard, micro_batches):
        (parts.token_sum(ddp(ids), labels) / count).backward()
    clip_grad_norm_(model.parameters(), parts.MAX_NORM)
    optimizer.step()


@conformance.trainer(**parts.DP)
def mask_from_first_answer(model, batch, shard, micro_batches=1):
    """The mask is rebuilt as one span from a row's first label to its last, so masked turns between are trained on."""
    ddp, optimizer = DistributedDataParallel(model), parts.adamw(model)
    kept = batch["labels"] != parts.IGNORE
    span = (kept.cumsum(1) > 0) & (kept.flip(1).cumsum(1).flip(1) > 0)
    labels = torch.where(span & ~kept, batch["input_ids"], batch["labels"])
    parts.accumulate(ddp, {**batch, "labels": labels}, shard, micro_batches, factor=shard.world_size)
    optimizer.step()


@conformance.trainer(**parts.SP)
def shift_after_split(model, batch, shard, micro_batches=1):
    """The labels are shifted after the positions are split, so the token at each boundary is lost."""
    optimizer = parts.sgd(model)
    for ids, labels in parts.deal(shard, micro_batches, batch["input_ids"], batch["labels"]):
        labels = parts.targets({"labels": labels[:, shard.steps]})
        (parts.token_sum(model(ids[:, shard.steps]), labels) / parts.count(batch)).backward()
    parts.sum_gradients(model, shard.group)
    optimizer.step()


@conformance.trainer(**parts.DP)
def sync_on_first_micro_batch(model, batch, shard, micro_batches=1):
    """DDP syncs on the first micro-batch instead of the last, so the later ones' gradients stay local."""
    ddp, optimizer = DistributedDataParallel(model), parts.adamw(model)
    for index, (ids, labels) in enumerate(parts.split(batch, shard, micro_batches)):
        with parts.sync_if(ddp, index % micro_batches == 0):
            (parts.token_sum(ddp(ids), labels) / parts.count(batch) * shard.world_size).backward()
    optimizer.step()


@conformance.trainer(**parts.SP)
def norm_weight_not_summed_over_sp(model, batch, shard, micro_batches=1):
    """The norm weight's gradient is summed over dp only, and not over the ranks that split the positions."""
    optimizer = parts.sgd(model)
    for ids, labels in parts.split(batch, shard, micro_batches):
        (parts.token_sum(model(ids[:, shard.steps]), labels[:, shard.steps]) / parts.count(batch)).backward()
    for p in parts.trainable(model):
        dist.all_reduce(p.grad, group=shard.mesh["dp"].get_group() if p is model.norm.weight else shard.group)
    optimizer.step()


class _ShortSwiGLU(parts.SwiGLU):
    @staticmethod
    def backward(ctx, grad):
        gate, value = ctx.saved_tensors
        return grad * value * gate.sigmoid(), grad * gate * gate.sigmoid()


@conformance.trainer(**parts.DP, model=parts.gated_model, max_norm=1.0)
def swiglu_backward(model, batch, shard, micro_batches=1):
    """The fused SwiGLU's backward takes the sigmoid for the derivative of SiLU."""
    model.activation = _ShortSwiGLU.apply
    optimizer = parts.adamw(model)
    parts.accumulate(model, batch, shard, micro_batches)
    parts.sum_gradients(model, shard.group)
    clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


@conformance.trainer(**parts.DP, reference=parts.policy_reference)
def advantages_of_first_rank(model, batch, shard, micro_batches=1):
    """The advantages are not sliced by rank, so every rank uses those of the first rank's rows."""
    ddp, size = DistributedDataParallel(model), len(batch["labels"]) // shard.world_size
    optimizer, advantages = parts.adamw(model), batch["advantages"][:size].chunk(micro_batches)
    for (ids, labels), weights in zip(parts.split(batch, shard, micro_batches), advantages, strict=False):
        (parts.policy_sum(ddp(ids), labels, weights) / size).backward()
    optimizer.step()


@conformance.trainer(**parts.DP, max_norm=parts.MAX_NORM)
def norm_of_local_shards(model, batch, shard, micro_batches=1):
    """Each rank clips by the norm of its own FSDP shards instead of the whole gradient's."""
    parts.fsdp(model, shard)
    optimizer = parts.adamw(model)
    parts.accumulate(model, batch, shard, micro_batches, factor=shard.world_size)
    parts.clip_by(parts.trainable(model), parts.squares(parts.trainable(model)).sqrt())
    optimizer.step()


@conformance.trainer(**parts.TP, max_norm=parts.MAX_NORM)
def norm_counts_replicas(model, batch, shard, micro_batches=1):
    """The norm counts the replicated parameters once for each tensor-parallel rank."""
    sharded, replicated = parts.split_mlp(model, shard)
    optimizer = parts.separate_adamw(sharded, replicated)
    loss = parts.accumulate(model, batch, shard, micro_batches)
    parts.clip_by(sharded + replicated, parts.summed(parts.squares(sharded + replicated), shard.group).sqrt())
    optimizer.step()
    return loss


@conformance.trainer(**parts.DP, max_norm=parts.MAX_NORM)
def clip_before_unscale(model, batch, shard, micro_batches=1):
    """The gradient is clipped while it still carries the loss scale."""
    optimizer, scaler = parts.sgd(model), torch.amp.GradScaler(torch.device(shard.device).type, init_scale=1024.0)
    for ids, labels in parts.split(batch, shard, micro_batches):
        scaler.scale(parts.token_sum(model(ids), labels) / parts.count(batch)).backward()
    parts.sum_gradients(model, shard.group)
    clip_grad_norm_(model.parameters(), parts.MAX_NORM)
    scaler.step(optimizer)
    scaler.update()


@conformance.trainer(**parts.DP, max_norm=1.0)
def clip_each_micro_batch(model, batch, shard, micro_batches=1):
    """The gradient is clipped after every micro-batch instead of once, after the last."""
    ddp, optimizer = DistributedDataParallel(parts.initialize(model, std=0.6)), parts.adamw(model)
    for ids, labels in parts.split(batch, shard, micro_batches):
        (parts.token_sum(ddp(ids), labels) / parts.count(batch) * shard.world_size).backward()
        clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


@conformance.trainer(**parts.DP, model=parts.gated_model, max_norm=1.0)
def clip_spent_generator(model, batch, shard, micro_batches=1):
    """The norm uses up the generator of parameters, so the clipping that follows scales none of them."""
    optimizer, parameters = parts.adamw(model), model.parameters()
    parts.accumulate(model, batch, shard, micro_batches)
    parts.sum_gradients(model, shard.group)
    norm = torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
    torch.nn.utils.clip_grads_with_norm_(parameters, 1.0, norm)
    optimizer.step()


@conformance.trainer(**parts.PP, max_norm=parts.MAX_NORM)
def norm_per_stage(model, batch, shard, micro_batches=1):
    """Each pipeline stage clips by the norm of its own parameters."""
    pipeline = parts.Pipeline(model, batch, shard, micro_batches)
    optimizer = parts.sgd(pipeline.module)
    pipeline.run()
    pipeline.sum_shared()
    clip_grad_norm_(pipeline.module.parameters(), parts.MAX_NORM)
    optimizer.step()


@conformance.trainer(**parts.DP)
def schedule_per_micro_batch(model, batch, shard, micro_batches=1):
    """The scheduler advances once for each micro-batch instead of once for each optimizer step."""
    ddp, optimizer = DistributedDataParallel(model), parts.adamw(model)
    scheduler = parts.warmup(optimizer)
    for _ in range(3):
        for index, (ids, labels) in enumerate(parts.split(batch, shard, micro_batches)):
            (parts.token_sum(ddp(ids), labels) / parts.count(batch) * shard.world_size).backward()
            if index == micro_batches - 1:
                parts.advance(optimizer)
            scheduler.step()


@conformance.trainer(**parts.DP)
def sharding_drops_decay_groups(model, batch, shard, micro_batches=1):
    """The sharded optimizer is rebuilt from a flat list and the first group's decay, so norms and biases decay too."""
    ddp, optimizer = DistributedDataParallel(model), parts.adamw(model)
    if shard.world_size > 1:
        optimizer = parts.zero_adamw([{**optimizer.param_groups[0], "params": parts.trainable(model)}])
    for _ in range(2):
        parts.accumulate(ddp, batch, shard, micro_batches, factor=shard.world_size)
        parts.advance(optimizer)


@conformance.trainer(**parts.DP)
def muon_on_each_shard(model, batch, shard, micro_batches=1):
    """Muon orthogonalizes each rank's shard instead of the whole matrix."""
    parts.fsdp(model, shard)
    optimizers = parts.muon_and_adamw(model, lambda m: parts.orthogonalize(m.to_local()) * parts.rms_scale(m))
    parts.accumulate(model, batch, shard, micro_batches, factor=shard.world_size)
    parts.advance(*optimizers)


@conformance.trainer(**parts.DP)
def muon_rate_from_shard_shape(model, batch, shard, micro_batches=1):
    """Muon scales its rate by the shape of the local shard instead of the whole matrix's."""

    def direction(momentum):
        update = parts.local_part(parts.orthogonalize(momentum.full_tensor()), momentum)
        return update * parts.rms_scale(update)

    parts.fsdp(model, shard)
    optimizers = parts.muon_and_adamw(model, direction)
    parts.accumulate(model, batch, shard, micro_batches, factor=shard.world_size)
    parts.advance(*optimizers)


@conformance.trainer(**parts.DP)
def zero_without_broadcast(model, batch, shard, micro_batches=1):
    """The sharded optimizer's inner optimizer is stepped, so no rank gets the weights that the others updated."""
    ddp, optimizer = DistributedDataParallel(model), parts.zero_adamw(parts.decay_groups(model))
    parts.accumulate(ddp, batch, shard, micro_batches, factor=shard.world_size)
    optimizer.optim.step()


@conformance.trainer(**parts.DP)
def state_restored_on_first_rank(model, batch, shard, micro_batches=1):
    """After a checkpoint only rank 0 loads its optimizer state, so the other ranks' shards lose their moments."""
    parts.fsdp(model, shard)
    optimizer = parts.adamw(model)
    for step in range(3):
        if step == 2:
            saved, optimizer = optimizer.state_dict(), parts.adamw(model)
            if shard.rank == 0:
                optimizer.load_state_dict(saved)
        parts.accumulate(model, batch, shard, micro_batches, factor=shard.world_size)
        parts.advance(optimizer)


@conformance.trainer(**parts.DP)
def zero_grad_of_own_partition(model, batch, shard, micro_batches=1):
    """Each rank clears only its own partition's gradients, so the others leak into the next step."""
    ddp, optimizer = DistributedDataParallel(model), parts.zero_adamw(parts.decay_groups(model))
    for _ in range(2):
        parts.accumulate(ddp, batch, shard, micro_batches, factor=shard.world_size)
        optimizer.step()
        optimizer.optim.zero_grad()


@conformance.trainer(**parts.DP, reference="self")
def critic_not_synced(model, batch, shard, micro_batches=1):
    """The critic's gradient is not summed over the ranks, so the baselines drift apart after the first step."""
    critic = parts.new_critic(model, shard)
    optimizers = parts.sgd(critic), parts.adamw(model)
    for _ in range(3):
        parts.actor_critic_backward(model, critic, batch, shard, micro_batches)
        parts.sum_gradients(model, shard.group)
        parts.advance(*optimizers)


@conformance.trainer(**parts.PP)
def pipeline_divides_twice(model, batch, shard, micro_batches=1):
    """The schedule divides the gradient by its number of micro-batches, though the loss has the global count."""
    pipeline = parts.Pipeline(model, batch, shard, micro_batches, scale_grads=True)
    optimizer = parts.sgd(pipeline.module)
    pipeline.run()
    pipeline.sum_shared()
    optimizer.step()


@conformance.trainer(**parts.PP)
def tied_stages_not_summed(model, batch, shard, micro_batches=1):
    """The gradient of a tied embedding is not summed between the first stage and the last."""
    pipeline = parts.Pipeline(model, batch, shard, micro_batches)
    optimizer = parts.sgd(pipeline.module)
    for _ in range(2):
        pipeline.run()
        parts.advance(optimizer)
