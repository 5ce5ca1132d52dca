"""CUDA's rules for ATen ops: which operands may stay on the host, and when the host has to wait for the GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from conformance.core import torch_internals
from conformance.core.torch_internals import Arguments
from conformance.ranks.instruments.collectives import tensors_in

_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index", "_unsafe_index_put")
_ANY_DEVICES = ("copy_", "copy", "_to_copy", "set_", "is_same_size", "_has_compatible_shallow_copy_type")
# Ops that make the host wait, since it needs their result's value or size, each with its name in reports.
_WAITING = {
    **dict.fromkeys(("_local_scalar_dense", "is_nonzero"), ".item()"),
    **dict.fromkeys(("_unique", "_unique2", "unique_dim", "unique_consecutive"), "unique"),
    **{name: name for name in ("nonzero", "masked_select", "bincount", "equal", "allclose")},
}


def host_operands_refused(op: Any, arguments: Arguments, on_host: Callable[[Tensor], bool]) -> list[Tensor]:
    """Return the operands on the host that CUDA refuses, given that another is on the GPU.

    Torch compares the devices of all positional and ``out`` operands before it calls a CUDA kernel, unless the op is
    declared with ``device_check: NoCheck``. Such an op takes a 0-d host tensor as a number, if it only reads it.
    """
    name, written, refused = torch_internals.op_name(op), torch_internals.written_arguments(op), []
    for argument, value in arguments.items():
        if name in _ANY_DEVICES or (name in _INDEXING and argument == "indices"):
            continue
        is_only_read = argument not in written and not (name in _INDEXING and argument == "self")
        for tensor in filter(on_host, tensors_in(value)):
            if tensor.ndim or not is_only_read or argument in torch_internals.device_checked_arguments(op):
                refused.append(tensor)
    return refused


def lacks(op: str, arguments: Arguments) -> str | None:
    """Return a message if CUDA is known to have no kernel for this call, as for an integer matrix product."""
    if op in ("mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot"):
        dtype = arguments["self"].dtype
        return None if dtype.is_floating_point or dtype.is_complex else f"CUDA has no {op} of {dtype}"
    return None


def copied_indices(op: str, arguments: Arguments) -> list[Tensor]:
    """Return the index tensors of an indexing op, which torch first copies to the indexed tensor's device."""
    return tensors_in(arguments["indices"]) if op in _INDEXING else []


def waits_for(op: str, arguments: Arguments) -> tuple[str, list[Tensor]] | None:
    """Return ``(name, tensors)`` if the op makes a host sync when any of ``tensors`` is on a GPU; else None."""
    if op in _WAITING:
        return _WAITING[op], tensors_in(list(arguments.values()))
    if op in _INDEXING:
        masks = [index for index in tensors_in(arguments["indices"]) if index.dtype in (torch.bool, torch.uint8)]
        # `x[mask] = number` becomes a masked_fill.
        fills = "values" in arguments and arguments["values"].numel() == 1 and not arguments.get("accumulate")
        return None if fills and len(tensors_in(arguments["indices"])) == 1 else ("a boolean mask", masks)
    if op == "repeat_interleave" and arguments.get("output_size") is None:
        return op, tensors_in(arguments.get("repeats"))
    if op in ("masked_fill", "masked_fill_", "index_fill", "index_fill_"):
        return f"{op.rstrip('_')} with a tensor as the value", tensors_in(arguments.get("value"))
    return None
