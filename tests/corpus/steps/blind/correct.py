"""Steps that are right for every valid batch."""

import contextlib

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import conformance
from tests.corpus.steps.blind import parts


@conformance.trainer(supports={"accumulation"})
def ddp_no_sync(model, batch, shard, micro_batches=1):
    """DDP that syncs in the last micro-batch only."""
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)
    pieces = parts.micro(batch, shard, micro_batches)
    tokens = parts.summed(sum(map(parts.count, pieces))).clamp(min=1)
    logged = 0
    for piece in pieces:
        with contextlib.nullcontext() if piece is pieces[-1] else ddp.no_sync():
            loss = parts.token_losses(ddp, piece).sum() / tokens
            (loss * shard.world_size).backward()
        logged += loss.detach()
    torch.optim.AdamW(ddp.parameters()).step()
    return parts.summed(logged)


@conformance.trainer(supports={"accumulation"})
def strided_flat_all_reduce(model, batch, shard, micro_batches=1):
    """Strided rows, idle micro-batches skipped, a loss scaler, one flat all-reduce, and the division last."""
    mine = {key: value[shard.rank :: shard.world_size] for key, value in batch.items()}
    trained = [p for p in model.parameters() if p.requires_grad]
    scaler = torch.amp.GradScaler(shard.device.type, init_scale=1024.0)
    scaler.scale(torch.zeros((), device=shard.device))  # an idle rank's scaler must be set up too
    for index in range(micro_batches):
        piece = {key: value[index::micro_batches] for key, value in mine.items()}
        if parts.count(piece):
            scaler.scale(parts.token_losses(model, piece).sum()).backward()
    flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in trained])
    flat = parts.summed(flat) / parts.summed(parts.count(mine)).clamp(min=1)
    for parameter, gradient in zip(trained, flat.split([p.numel() for p in trained]), strict=True):
        parameter.grad = gradient.view_as(parameter)
    scaler.step(torch.optim.SGD(trained, lr=0.1))


@conformance.trainer(supports={"accumulation"})
def fsdp2(model, batch, shard, micro_batches=1):
    """FSDP2 with nested units, which reduces in the last micro-batch only."""
    for module in (model.up, model.down, model):
        fully_shard(module, mesh=shard.mesh["dp"])
    logged = 0
    for index, piece in enumerate(parts.micro(batch, shard, micro_batches)):
        model.set_requires_gradient_sync(index == micro_batches - 1)
        loss = parts.token_losses(model, piece).sum() / parts.count(batch).clamp(min=1)
        (loss * shard.world_size).backward()
        logged += loss.detach()
    parts.update(model)
    return parts.summed(logged)


@conformance.trainer(supports={"accumulation"}, dtypes={"bf16"})
def fsdp2_bf16(model, batch, shard, micro_batches=1):
    """FSDP2 that computes and reduces in bf16."""
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.bfloat16)
    fully_shard(model, mesh=shard.mesh["dp"], mp_policy=policy)
    logged = 0
    for piece in parts.micro(batch, shard, micro_batches):
        loss = parts.token_losses(model, piece).sum() / parts.count(batch).clamp(min=1)
        (loss * shard.world_size).backward()
        logged += loss.detach()
    parts.update(model)
    return parts.summed(logged)


@conformance.trainer(mesh_dims={"dp", "tp"}, world_sizes={1, 2, 4})
def tensor_parallel(model, batch, shard):
    """The MLP is split over tp, and the gradients are summed over dp."""
    parallelize_module(model, shard.mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    (mine,) = parts.micro(batch, shard)
    loss = parts.token_losses(model, mine).sum() / parts.count(batch).clamp(min=1)
    loss.backward()
    dp = shard.mesh.get_group("dp")
    with torch.no_grad():
        for gradient in (p.grad for p in model.parameters() if p.grad is not None):
            local = gradient.to_local() if isinstance(gradient, DTensor) else gradient
            local.copy_(parts.summed(local.contiguous(), dp))
    return parts.summed(loss, dp)


@conformance.trainer(mesh_dims={"dp", "sp"})
def zigzag(model, batch, shard):
    """Context parallelism in zigzag order, with the shift before the split, and DDP over all ranks."""
    (mine,) = parts.micro(batch, shard)
    rank, size = shard.mesh.get_local_rank("sp"), shard.mesh["sp"].size()
    pieces = torch.arange(mine["labels"].shape[1], device=shard.device).chunk(2 * size)
    steps = torch.cat([pieces[rank], pieces[-1 - rank]])
    ddp = DistributedDataParallel(model)
    targets = parts.shifted(mine)[:, steps]
    tokens = parts.summed((targets != -100).sum()).clamp(min=1)
    loss = parts.losses(ddp(mine["input_ids"][:, steps]), targets).sum() / tokens
    (loss * shard.world_size).backward()
    parts.update(model)
    return parts.summed(loss)


@conformance.trainer(supports={"accumulation"}, model=parts.lora_llama)
def llama_with_lora(model, batch, shard, micro_batches=1):
    """A Llama with LoRA under DDP, with the model's own loss and a global num_items_in_batch."""
    ddp = DistributedDataParallel(model)
    tokens, logged = parts.count(batch).clamp(min=1), 0
    for piece in parts.micro(batch, shard, micro_batches):
        inputs = {key: piece[key] for key in ("input_ids", "attention_mask", "labels")}
        loss = ddp(**inputs, num_items_in_batch=tokens).loss
        (loss * shard.world_size).backward()
        logged += loss.detach()
    parts.update(model)
    return parts.summed(logged)


@conformance.trainer(supports={"accumulation"}, batch=parts.with_old_log_probs, reference=parts.grpo)
def grpo_with_zero(model, batch, shard, micro_batches=1):
    """Clipped GRPO under DDP, with ZeroRedundancyOptimizer."""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    ddp = DistributedDataParallel(model)
    optimizer = ZeroRedundancyOptimizer([p for p in ddp.parameters() if p.requires_grad], torch.optim.AdamW)
    pieces = parts.micro(batch, shard, micro_batches)
    answers, logged = parts.summed(sum(map(parts.answers, pieces))).clamp(min=1), 0
    for piece in pieces:
        loss = parts.answer_means(ddp, piece).sum() / answers
        (loss * shard.world_size).backward()
        logged += loss.detach()
    optimizer.step()
    return parts.summed(logged)
