"""Training steps on the losses in ``impls``, under PyTorch's own DDP, FSDP2 and tensor parallelism."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import impls
from conformance.adapters.trainers.batches import Batch, count_tokens, mean_over_ranks
from conformance.core.declaration import Shard
from conformance.training.declared.declaration import trainer


@trainer(mesh_dims={"dp", "sp"}, supports={"accumulation"})
def ddp(model: nn.Module, batch: Batch, shard: Shard, micro_batches: int = 1) -> Tensor:
    wrapped = nn.parallel.DistributedDataParallel(model, process_group=shard.group)
    return _step(wrapped, batch, shard, micro_batches, _from_logits, wrapped.no_sync)


@trainer(mesh_dims={"dp", "sp"}, supports={"accumulation"})
def fused_ddp(model: nn.Module, batch: Batch, shard: Shard, micro_batches: int = 1) -> Tensor:
    def fused(wrapped: nn.Module, ids: Tensor, labels: Tensor, **options: Any) -> Tensor:
        head: Any = model.head
        return impls.linear_next_token_cross_entropy(wrapped(ids, hidden=True), head.weight, labels, **options)

    wrapped = nn.parallel.DistributedDataParallel(model, process_group=shard.group)
    return _step(wrapped, batch, shard, micro_batches, fused, wrapped.no_sync)


@trainer(mesh_dims={"dp"}, supports={"accumulation"})
def fsdp2(model: nn.Module, batch: Batch, shard: Shard, micro_batches: int = 1) -> Tensor:
    assert shard.mesh is not None
    fully_shard(model.get_submodule("up"), mesh=shard.mesh["dp"])
    fully_shard(model, mesh=shard.mesh["dp"])
    return _step(model, batch, shard, micro_batches, _from_logits)


@trainer(mesh_dims={"dp", "sp", "tp"}, supports={"accumulation"})
def fsdp2_tp_cp(model: Any, batch: Batch, shard: Shard, micro_batches: int = 1) -> Tensor:
    """Run FSDP2 over the data- and sequence-parallel ranks, with a tensor-parallel MLP, embedding and head."""
    mesh, is_tied = _data_and_tensor_mesh(shard), model.head.weight is model.embed.weight
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel(), "head": ColwiseParallel()}
    parallelize_module(model, mesh["tp"], plan | {"embed": RowwiseParallel(input_layouts=Replicate())})
    if is_tied:  # sharding has made two parameters of it
        model.head.weight = model.embed.weight
    fully_shard(model, mesh=mesh["data"])
    return _step(model, batch, shard, micro_batches, _from_logits)


_meshes: dict[DeviceMesh, DeviceMesh] = {}


def _data_and_tensor_mesh(shard: Shard) -> DeviceMesh:
    """Return the shard's mesh with dp and sp as one dimension. It is cached, as each new mesh makes process groups."""
    assert shard.mesh is not None
    if shard.mesh not in _meshes:
        ranks = shard.mesh.mesh.flatten(0, 1)
        _meshes[shard.mesh] = DeviceMesh(shard.device.type, ranks, mesh_dim_names=("data", "tp"))
    return _meshes[shard.mesh]


def _from_logits(model: nn.Module, ids: Tensor, labels: Tensor, **options: Any) -> Tensor:
    return impls.next_token_cross_entropy(model(ids), labels, **options)


def _step(
    model: nn.Module,
    batch: Batch,
    shard: Shard,
    micro_batches: int,
    loss_of: Callable[..., Tensor],
    no_sync: Callable[[], Any] = contextlib.nullcontext,
) -> Tensor:
    """Run one SGD step over this rank's micro-batches, and return the loss averaged over the ranks.

    The loss is divided by the global token count, and scaled for DDP or FSDP, which average the gradients.
    """
    assert shard.mesh is not None
    dp, sp, tp = (shard.mesh[dim] for dim in ("dp", "sp", "tp"))
    ids, labels = (batch[key].chunk(dp.size())[dp.get_local_rank()][:, shard.steps] for key in ("input_ids", "labels"))
    options = {"group": tp.get_group(), "sp_group": sp.get_group(), "dp_group": dp.get_group(), "combine": "mean"}
    options |= {"num_tokens": count_tokens(batch), "vocab_start": shard.start}
    optimizer, logged = torch.optim.SGD(model.parameters(), lr=0.1), torch.zeros((), device=shard.device)
    for index, rows in enumerate(zip(ids.chunk(micro_batches), labels.chunk(micro_batches), strict=True)):
        with no_sync() if index < micro_batches - 1 else contextlib.nullcontext():
            loss = loss_of(model, *rows, **options)
            loss.backward()
        logged += loss.detach()
    optimizer.step()
    return mean_over_ranks(logged, shard)
