"""gloo in place of NCCL, in process groups, device meshes and the wrappers that take a device."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d
from torch.utils._pytree import tree_map

from .. import imports, patching
from .common import change_arguments, for_scripts, note, nothing, on_cpu


def stand_in() -> None:
    for_scripts(dist, "is_nccl_available", lambda: True, "gloo")
    for owner in (dist, distributed_c10d):
        for name in ("init_process_group", "new_group"):
            change_arguments(owner, name, backend=_gloo, pg_options=nothing, device_id=nothing)
        change_arguments(owner, "all_to_all_single", output_split_sizes=_listed, input_split_sizes=_listed)
        change_arguments(owner, "barrier", device_ids=nothing)
        for name in ("broadcast_object_list", "send_object_list", "recv_object_list"):
            change_arguments(owner, name, device=on_cpu)
    for name in ("_allgather_base", "all_gather_single", "_reduce_scatter_base", "reduce_scatter_single"):
        if hasattr(dist.ProcessGroup, name):
            patching.replace(dist.ProcessGroup, name, _flattened)
    for name in dir(dist.ProcessGroup):
        if name.lstrip("_").startswith(("allreduce", "reduce_scatter")):
            patching.replace(dist.ProcessGroup, name, _premultiplied)
    patching.replace(dist.ProcessGroup, "allgather", _all_gather)
    patching.replace(dist.ProcessGroup, "alltoall", _all_to_all)
    change_arguments(dist.DeviceMesh, "__init__", device_type=on_cpu)
    change_arguments(torch.nn.parallel.DistributedDataParallel, "__init__", device_ids=nothing, output_device=nothing)
    imports.after("torch.distributed.fsdp.fully_sharded_data_parallel", _fsdp1)
    imports.after("torch.distributed.pipelining.stage", _pipeline_stages)


def _gloo(backend: Any) -> Any:
    if backend is None or "nccl" not in backend.lower():
        return backend
    note("gloo")
    return "gloo"


def _listed(sizes: Any) -> Any:
    """Megatron turns its tensors of sizes into lists only as it copies them from a GPU."""
    return sizes.tolist() if isinstance(sizes, Tensor) else sizes


def _flattened(original: Any, group: Any, output: Tensor, given: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """NCCL takes the ranks' tensors in any shape, and in autograd. gloo wants them detached, and joined by rows."""
    output, given = output.detach(), given.detach()
    is_joined = output.ndim == given.ndim > 0 and output.shape[1:] == given.shape[1:]
    if not is_joined and output.is_contiguous() and given.is_contiguous():
        note("collectives")
        output, given = output.view(-1), given.view(-1)
    return original(group, output, given, *args, **kwargs)


def _premultiplied(original: Any, group: Any, /, *args: Any, **kwargs: Any) -> Any:
    """gloo has no PREMUL_SUM, with which FSDP2 divides by a factor of the script's."""
    *tensors, options = args or (None,)
    if getattr(options, "reduceOp", None) is None or options.reduceOp != dist.ReduceOp.PREMUL_SUM:
        return original(group, *args, **kwargs)
    note("collectives")
    factor, options.reduceOp = options.reduceOp.__getstate__()[1], dist.ReduceOp.SUM
    is_in_place = len(tensors) == 1
    terms = tree_map(lambda term: term.data.mul_(factor) if is_in_place else term.detach() * factor, tensors[-1])
    return original(group, *tensors[:-1], terms, options, **kwargs)


def _all_gather(original: Any, group: Any, outputs: Any, inputs: Any, /, *args: Any, **kwargs: Any) -> Any:
    """gloo gathers tensors of one size only. With several, each rank sends its own to all."""
    if isinstance(inputs, Tensor) or len({tensor.shape for tensor in outputs[0]}) == 1:
        return original(group, outputs, inputs, *args, **kwargs)
    return group.alltoall(outputs[0], inputs * group.size())


def _all_to_all(original: Any, group: Any, outputs: list[Tensor], inputs: list[Tensor], /, *options: Any) -> Any:
    """gloo takes lists only if all their tensors have one size."""
    note("collectives")
    sizes = [[tensor.numel() for tensor in tensors] for tensors in (outputs, inputs)]
    sent = torch.cat([tensor.detach().reshape(-1) for tensor in inputs])
    received = sent.new_empty(sum(sizes[0]))
    work = group.alltoall_base(received, sent, *sizes, *options)
    work.wait()
    for output, part in zip(outputs, received.split(sizes[0]), strict=True):
        output.detach().copy_(part.view(output.shape))
    return work


def _fsdp1(module: Any) -> None:
    change_arguments(module.FullyShardedDataParallel, "__init__", device_id=_the_cpu)
    imports.after("torch.distributed.fsdp._flat_param", _flat_parameters)
    imports.after("torch.distributed.fsdp._init_utils", _first_broadcast)


def _the_cpu(device: Any) -> torch.device:
    note("fsdp1")
    return torch.device("cpu")


def _first_broadcast(module: Any) -> None:
    """FSDP1 refuses to send rank 0's weights from a CPU, which gloo can do."""
    module._check_module_states_for_sync_module_states = nothing


def _flat_parameters(module: Any) -> None:
    """A move between devices is a copy, and FSDP1 frees the source, as when it saves a whole model."""
    patching.replace(module.FlatParamHandle, "flat_param_to", lambda move, *a, **k: move(*a, **k, copy=True))


def _pipeline_stages(module: Any) -> None:
    change_arguments(module._PipelineStageBase, "__init__", device=on_cpu)
