"""Correct training steps, in ten styles."""

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_

import conformance
from tests.corpus.steps.blind_updates import parts


@conformance.trainer(**parts.DP, max_norm=parts.MAX_NORM)
def ddp_with_warmup(model, batch, shard, micro_batches=1):
    ddp, optimizer = DistributedDataParallel(model), parts.adamw(model)
    scheduler = parts.warmup(optimizer)
    for _ in range(3):
        for index, (ids, labels) in enumerate(parts.split(batch, shard, micro_batches)):
            with parts.sync_if(ddp, index == micro_batches - 1):
                (parts.token_sum(ddp(ids), labels) / parts.count(batch) * shard.world_size).backward()
        clip_grad_norm_(model.parameters(), parts.MAX_NORM)
        parts.advance(optimizer)
        scheduler.step()


@conformance.trainer(**parts.DP, max_norm=parts.MAX_NORM)
def fsdp_with_clipping(model, batch, shard, micro_batches=1):
    parts.fsdp(model, shard)
    optimizer = parts.adamw(model)
    for _ in range(2):
        parts.accumulate(model, batch, shard, micro_batches, factor=shard.world_size)
        clip_grad_norm_(model.parameters(), parts.MAX_NORM)
        parts.advance(optimizer)


@conformance.trainer(**parts.TP, max_norm=parts.MAX_NORM)
def tensor_parallel_mlp(model, batch, shard, micro_batches=1):
    sharded, replicated = parts.split_mlp(model, shard)
    optimizer = parts.separate_adamw(sharded, replicated)
    loss = parts.accumulate(model, batch, shard, micro_batches)
    squares = parts.summed(parts.squares(sharded), shard.group) + parts.squares(replicated)
    parts.clip_by(sharded + replicated, squares.sqrt())
    optimizer.step()
    return loss


@conformance.trainer(**parts.PP, max_norm=parts.MAX_NORM)
def gpipe(model, batch, shard, micro_batches=1):
    pipeline = parts.Pipeline(model, batch, shard, micro_batches)
    optimizer = parts.sgd(pipeline.module)
    for _ in range(2):
        pipeline.run()
        pipeline.sum_shared()
        parts.clip_by(parts.trainable(pipeline.module), pipeline.norm())
        parts.advance(optimizer)


@conformance.trainer(**parts.SP, max_norm=parts.MAX_NORM)
def sequence_parallel_with_scaler(model, batch, shard, micro_batches=1):
    optimizer, scaler = parts.sgd(model), torch.amp.GradScaler(torch.device(shard.device).type, init_scale=1024.0)
    total = 0
    for ids, labels in parts.split(batch, shard, micro_batches):
        loss = parts.token_sum(model(ids[:, shard.steps]), labels[:, shard.steps]) / parts.count(batch)
        scaler.scale(loss).backward()
        total = total + loss.detach()
    parts.sum_gradients(model, shard.group)
    scaler.unscale_(optimizer)
    clip_grad_norm_(model.parameters(), parts.MAX_NORM)
    scaler.step(optimizer)
    scaler.update()
    return parts.summed(total, shard.group)


@conformance.trainer(**parts.DP)
def zero_redundancy(model, batch, shard, micro_batches=1):
    ddp, optimizer = DistributedDataParallel(model), parts.zero_adamw(parts.decay_groups(model))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=5)
    for _ in range(3):
        parts.accumulate(ddp, batch, shard, micro_batches, factor=shard.world_size)
        parts.advance(optimizer)
        scheduler.step()


@conformance.trainer(**parts.DP)
def muon_on_fsdp(model, batch, shard, micro_batches=1):
    parts.fsdp(model, shard)
    optimizers = parts.muon_and_adamw(model)
    for _ in range(2):
        parts.accumulate(model, batch, shard, micro_batches, factor=shard.world_size)
        parts.advance(*optimizers)


@conformance.trainer(**parts.DP, reference="self")
def actor_and_critic(model, batch, shard, micro_batches=1):
    critic = parts.new_critic(model, shard)
    optimizers = parts.sgd(critic), parts.adamw(model)
    for _ in range(3):
        parts.actor_critic_backward(model, critic, batch, shard, micro_batches)
        parts.sum_gradients(critic, shard.group)
        parts.sum_gradients(model, shard.group)
        parts.advance(*optimizers)


@conformance.trainer(**parts.DP, model=parts.gated_model, max_norm=1.0)
def own_model_from_scratch(model, batch, shard, micro_batches=1):
    parts.initialize(model, std=0.6)
    model.activation = parts.SwiGLU.apply
    optimizer = parts.adamw(model)
    for _ in range(2):
        parts.accumulate(model, batch, shard, micro_batches)
        parts.sum_gradients(model, shard.group)
        clip_grad_norm_(model.parameters(), 1.0)
        parts.advance(optimizer)


@conformance.trainer(**parts.DP, reference=parts.policy_reference)
def policy_gradient_with_muon(model, batch, shard, micro_batches=1):
    ddp, size = DistributedDataParallel(model), len(batch["labels"]) // shard.world_size
    muon = torch.optim.Muon([model.up.weight, model.down.weight], lr=0.01)
    others = [p for name, p in model.named_parameters() if name not in ("up.weight", "down.weight")]
    optimizer = torch.optim.AdamW(others, lr=3e-3)
    columns, total = (batch["input_ids"], parts.targets(batch), batch["advantages"]), 0
    for ids, labels, advantages in parts.deal(shard, micro_batches, *columns):
        loss = parts.policy_sum(ddp(ids), labels, advantages) / size
        loss.backward()
        total = total + loss.detach()
    parts.advance(muon, optimizer)
    return parts.summed(total, shard.group) / shard.world_size
