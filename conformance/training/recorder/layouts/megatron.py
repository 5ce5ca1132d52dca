"""Megatron Core. Its checkpoints' description says where each rank's slice lies, and what it is called in any split.

In 16 bits the optimizer steps fp32 master weights. The distributed optimizer steps one stretch of each slice.
"""

import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import imports, patching, shards
from ..names import plain
from ..parts import Block, Part
from ..plan import OWN_SCALER, Refusal

_distributed_optimizers = weakref.WeakSet[Any]()


def watch() -> None:
    """Take note of each distributed optimizer that is made from now on, since no parameter leads to it."""

    def made(original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        _distributed_optimizers.add(optimizer)

    imports.after(
        "megatron.core.optimizer.distrib_optimizer",
        lambda module: patching.replace(module.DistributedOptimizer, "__init__", made),
    )


def read(modules: list[tuple[str, nn.Module]]) -> Iterator[tuple[nn.Parameter, list[str], list[Part]]]:
    if "megatron.core" not in sys.modules:
        return
    described: set[nn.Module] = set()
    for path, module in modules:
        if module not in described and hasattr(type(module), "sharded_state_dict"):
            described.update(module.modules())
            if not any(map(shards.is_dtensor, module.parameters())):
                yield from _of_model(module, f"{path}." if path else "")


def key_in_list(module: nn.Module, key: str) -> str:
    """Return a layer's index in the whole model, where ``key`` is that in its pipeline stage."""
    is_layer = key.isdigit() and type(module).__module__.startswith("megatron.") and "layer_number" in vars(module)
    return str(vars(module)["layer_number"] - 1) if is_layer else key


def _of_model(model: Any, prefix: str) -> Iterator[tuple[nn.Parameter, list[str], list[Part]]]:
    metadata = {"non_homogeneous_layers": True}  # so that each layer has a name of its own
    metadata["dp_cp_group"] = sys.modules["megatron.core.parallel_state"].get_data_parallel_group(True)
    entries = {id(entry.data): entry for entry in model.sharded_state_dict(prefix, metadata=metadata).values()}
    has_masters = any(getattr(one, "main_param", None) is not None for one in model.parameters())
    if has_masters and any(one.dtype == torch.float16 for one in model.parameters()):
        raise Refusal(OWN_SCALER)
    found: list[Part] = []

    def has_stepped() -> bool:
        return any(part.stepped_in for part in found)

    for path, parameter in model.named_parameters():
        entry = entries.get(id(parameter))
        built = entry.build() if hasattr(entry, "build") else [entry]  # type: ignore[union-attr]
        for piece in built if isinstance(built, list) else [None]:
            name, block, first = _described(piece, parameter, path)
            parts = list(_parts(parameter, block, first, has_masters, has_stepped))
            found.extend(parts)
            yield parameter, [name], parts


def _described(piece: Any, parameter: Tensor, path: str) -> tuple[str, Block, int]:
    """Return the name of a checkpoint's piece, its block, and where in the flattened parameter that begins."""
    data = getattr(piece, "data", None)
    first = -1 if data is None else (data.data_ptr() - parameter.data_ptr()) // parameter.element_size()
    if data is None or not (0 <= first < parameter.numel() and data.is_contiguous() and shards.is_readable(parameter)):
        raise Refusal(f"the layout of Megatron's parameter {plain(path)} is not understood")
    stacked = piece.prepend_axis_num  # axes such as that of the experts, along which a checkpoint stacks parameters
    name = ".".join([plain(piece.key), *map(str, piece.global_offset[:stacked])])
    whole, corner = piece.global_shape[stacked:], piece.global_offset[stacked:]
    return name, Block(whole, data.shape, corner, parameter.requires_grad), first


def _parts(
    parameter: Any, block: Block, first: int, has_masters: bool, has_stepped: Callable[[], bool]
) -> Iterator[Part]:
    def stretch(buffer: Callable[[], Tensor | None], at: int, span: range, is_copy: bool) -> Iterator[Part]:
        return block.parts(buffer, at, range(span.start - first, span.stop - first), is_copy)

    own, gathers_late = _own_stretch(parameter)
    master = getattr(parameter, "main_param", None)
    if master is not None:
        yield from stretch(lambda: master, 0, own, False)
    is_copy = has_masters and parameter.requires_grad and parameter.element_size() < 4
    yield from stretch(lambda: parameter, own.start, own, is_copy)
    for other in (range(own.start), range(own.stop, parameter.numel())):
        # With overlap_param_gather the others' stretches arrive during the forward, and the gradient shows if they do.
        yield from stretch(lambda: None if gathers_late and has_stepped() else parameter, other.start, other, True)


def _own_stretch(parameter: Tensor) -> tuple[range, bool]:
    """Return the elements that this rank steps, and whether it gathers the others only in the next forward."""
    for optimizer in _distributed_optimizers:
        if any(parameter in buffer.param_index_map for buffer in getattr(optimizer, "buffers", ())):
            if getattr(optimizer.config, "use_precision_aware_optimizer", False):
                raise Refusal("the layout of Megatron's precision-aware optimizer is not understood")
            is_here = parameter in optimizer.model_param_gbuf_map
            own = optimizer._get_model_param_range_map(parameter)["param"] if is_here else None
            return range(own.start, own.end) if own else range(0), optimizer.ddp_config.overlap_param_gather
    return range(parameter.numel()), False
