"""DeepSpeed's ZeRO. Each rank steps one stretch of a flat fp32 buffer, and the forward uses a copy of the weights.

These are the places that its ``safe_get_full_grad`` and its setters use. Those themselves would send collectives.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..parts import Block, Part
from ..plan import OWN_SCALER, Refusal

MARKS = ("_hp_mapping", "_z3_optimizer")  # the attributes of a trained parameter: in stages 1 and 2, and in stage 3


def read(modules: list[tuple[str, nn.Module]]) -> Iterator[tuple[nn.Parameter, None, list[Part]]]:
    for parameter in modules[0][1].parameters():
        is_ours = hasattr(parameter, "ds_tensor") or hasattr(parameter, "_hp_mapping")
        if is_ours and parameter.dtype == torch.float16 and parameter.requires_grad:
            raise Refusal(OWN_SCALER)
        if is_ours and getattr(parameter, "allreduce", True) is False and dist.get_world_size() > 1:
            raise Refusal("the layout of DeepSpeed's experts on several ranks is not understood")
        if hasattr(parameter, "ds_tensor"):
            yield parameter, None, list(_of_stage_3(parameter))
        elif is_ours:
            yield parameter, None, list(_of_stages_1_and_2(parameter))


def _of_stages_1_and_2(parameter: Any) -> Iterator[Part]:
    block, mapping = Block.all_of(parameter.shape, parameter.requires_grad), parameter._hp_mapping
    yield from block.parts(lambda: parameter, 0, range(parameter.numel()), is_copy=True)
    if mapping is not None:
        own = mapping.lp_fragment_address
        yield from block.parts(lambda: parameter._hp_mapping.hp_fragment, 0, range(own.start, own.start + own.numel))


def _of_stage_3(parameter: Any) -> Iterator[Part]:
    """Each rank has an equal stretch of each parameter. Small ones stay gathered between steps."""
    shard, optimizer = parameter.ds_tensor, getattr(parameter, "_z3_optimizer", None)
    is_nvme = shard.final_location == "nvme" or getattr(optimizer, "swap_optimizer", False)
    if is_nvme or getattr(parameter, "ds_secondary_tensor_group_size", 1) not in (1, None, _ranks(parameter)):
        raise Refusal("the layout of ZeRO-3 with NVMe offloading or with zero_hpz_partition_size is not understood")
    block, first = Block.all_of(parameter.ds_shape, parameter.requires_grad), _rank(parameter) * shard.ds_numel
    own, place = range(first, first + shard.ds_numel), None
    if optimizer is not None and parameter.requires_grad:
        place = optimizer.grad_position.get(optimizer.get_param_id(parameter))
    if place:
        yield from block.parts(lambda: parameter._z3_optimizer.fp32_partitioned_groups_flat[place[0]], place[1], own)
    yield from block.parts(lambda: parameter.ds_tensor, 0, own, is_copy=bool(place))
    yield from block.parts(
        lambda: parameter if parameter.ds_status.name == "AVAILABLE" else None, 0, range(parameter.ds_numel), True
    )


def _rank(parameter: Any) -> int:
    return dist.get_rank(parameter.ds_process_group)


def _ranks(parameter: Any) -> int:
    return dist.get_world_size(parameter.ds_process_group)
