"""What CUDA makes of an ATen op: which operands may stay on the host, and when the host has to wait."""

import torch
from torch import Tensor

from conformance.runner.collectives import tensors_in
from conformance.torch_internals import Arguments

_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index", "_unsafe_index_put")
_ANY_DEVICES = ("copy_", "copy", "_to_copy", "set_", "is_same_size", "_has_compatible_shallow_copy_type")
_NO_SCALARS = ("cat", "stack", "gather", "index_select", "take")
# Their result's value or size is needed on the host.
_WAITING = {
    **dict.fromkeys(("_local_scalar_dense", "is_nonzero"), ".item()"),
    **dict.fromkeys(("_unique", "_unique2", "unique_dim", "unique_consecutive"), "unique"),
    **{name: name for name in ("nonzero", "masked_select", "bincount", "equal", "allclose")},
}


def must_share_a_device(op: str, arguments: Arguments, written: list[str]) -> list[tuple[Tensor, bool]]:
    """The operands that CUDA compares, each with whether it may be on the host even if the others are not."""
    if op in _ANY_DEVICES:
        return []
    operands = []
    for name, value in arguments.items():
        for tensor in tensors_in(value):
            is_index = op in _INDEXING and name == "indices"
            is_indexed = op in _INDEXING and name == "self"
            is_scalar = tensor.ndim == 0 and name not in written and op not in _NO_SCALARS and not is_indexed
            operands.append((tensor, is_index or is_scalar))
    return operands


def lacks(op: str, arguments: Arguments) -> str | None:
    """Why CUDA has no kernel for it, if that is known."""
    if op in ("mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot"):
        dtype = arguments["self"].dtype
        return None if dtype.is_floating_point or dtype.is_complex else f"CUDA has no {op} of {dtype}"
    return None


def copied_indices(op: str, arguments: Arguments) -> list[Tensor]:
    """Those that go to the indexed tensor's device first."""
    return tensors_in(arguments["indices"]) if op in _INDEXING else []


def waits_for(op: str, arguments: Arguments) -> tuple[str, list[Tensor]] | None:
    """A name for the host sync that this op makes if any of these tensors is on a GPU."""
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


def wide_product(op: str, arguments: Arguments) -> Tensor | None:
    """A product of 16-bit factors with ``out_dtype``, which only CUDA has, as CUDA computes it."""
    if op not in ("mm", "bmm", "addmm", "baddbmm") or (dtype := arguments.get("out_dtype")) is None:
        return None
    factors = [value.to(dtype) for name, value in arguments.items() if isinstance(value, Tensor) and name != "out"]
    result = getattr(torch, op)(*factors, **{name: arguments[name] for name in ("alpha", "beta") if name in arguments})
    return arguments["out"].copy_(result) if "out" in arguments else result
