"""Bridges: emulations of the collectives that NCCL accepts and gloo lacks, built from those that gloo has."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformance.core import torch_internals
from conformance.core.torch_internals import Arguments, map_leaves
from conformance.ranks.instruments import collectives

Delivery = Callable[[], None]  # writes a collective's results, once its work has been waited for


@dataclass(frozen=True)
class Bridge:
    """One emulation. ``run(op, arguments)`` returns the op's result, and a ``Delivery`` if it is unfinished."""

    label: str
    run: Callable[[Any, Arguments], tuple[Any, Delivery | None]]


def find(op: str, arguments: Arguments) -> Bridge | None:
    """Return the bridge that gloo needs for this call of a c10d op, or None if it needs none."""
    if any(map(needs_staging, collectives.payload(op, arguments))):
        return Bridge("a collective of CUDA tensors", _through_the_host)
    if "reduce_op" not in arguments and any(map(_is_fp8, collectives.payload(op, arguments))):
        return Bridge("a collective of fp8 tensors", _as_bytes)
    if op in ("_allgather_base_", "_reduce_scatter_base_"):
        pair = arguments["output_tensor"], arguments["input_tensor"]
        if all(t.is_contiguous() for t in pair) and not _concatenated(*pair):
            return Bridge(f"{collectives.FORMS[op].name} with a stacked or reshaped tensor", _flattened)
    if op == "allgather_":
        shapes = {tensor.shape for tensor in (*arguments["output_tensors"][0], *arguments["input_tensors"])}
        if len(shapes) > 1:
            return Bridge("all_gather of different sizes", _padded_gather)
    if op == "alltoall_":
        # Always, since one rank cannot tell from its own tensors whether another's sizes differ.
        return Bridge("all_to_all of lists", _split_all_to_all)
    return None


def needs_staging(tensor: Tensor) -> bool:
    """Return whether the tensor must be copied to the host for gloo.

    gloo takes CUDA tensors in only a few ops. In the others it raises, or reads device pointers on the host.
    """
    return tensor.is_cuda


def premultiplied(terms: Any, factor: float | Tensor, in_place: bool) -> Any:
    """Multiply a tensor, or nested lists of them, by ``factor``, so that a SUM of them equals the PREMUL_SUM."""
    return map_leaves(lambda term: term.data.mul_(factor) if in_place else term.detach() * factor, terms)


def _through_the_host(op: Any, arguments: Arguments) -> tuple[Any, Delivery | None]:
    def on_host(value: Any) -> Any:
        return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value

    def deliver() -> None:
        pairs = (collectives.tensors_in(side.get(written or "")) for side in (arguments, staged))
        for tensor, copy in zip(*pairs, strict=True):
            tensor.data.copy_(copy)

    name, staged = torch_internals.op_name(op), map_leaves(on_host, arguments)
    written, result = collectives.FORMS[name].written, op(**staged)
    if name in collectives.POINT_TO_POINT:  # waiting here would deadlock a ring
        return result, deliver
    torch_internals.work_of(result).wait()
    deliver()
    return result, None


def _is_fp8(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.element_size() == 1


def _as_bytes(op: Any, arguments: Arguments) -> tuple[Any, Delivery | None]:
    as_bytes = map_leaves(lambda value: value.detach().view(torch.uint8) if _is_fp8(value) else value, arguments)
    return op(**as_bytes), None  # this call is intercepted too, and bridged again if needed


def _concatenated(a: Tensor, b: Tensor) -> bool:
    """Return whether the shapes differ at most along axis 0, which is the only form that gloo accepts."""
    return a.ndim == b.ndim > 0 and a.shape[1:] == b.shape[1:]


def _flattened(op: Any, arguments: Arguments) -> tuple[Any, None]:
    flat = {name: arguments[name].detach().view(-1) for name in ("output_tensor", "input_tensor")}
    return (arguments["output_tensor"], op(**arguments | flat)[1]), None


def _padded_gather(op: Any, arguments: Arguments) -> tuple[Any, None]:
    (outputs,), (mine,) = arguments["output_tensors"], arguments["input_tensors"]
    padded = mine.new_zeros(max(tensor.numel() for tensor in (*outputs, mine)))
    padded[: mine.numel()] = mine.detach().reshape(-1)
    gathered = [torch.empty_like(padded) for _ in outputs]
    work = op(**arguments | {"output_tensors": [gathered], "input_tensors": [padded]})[1]
    work.wait()
    for output, received in zip(outputs, gathered, strict=True):
        output.detach().copy_(received[: output.numel()].view(output.shape))
    return ([outputs], work), None


def _split_all_to_all(op: Any, arguments: Arguments) -> tuple[Any, None]:
    outputs, inputs = arguments["output_tensors"], arguments["input_tensors"]
    sizes = [[tensor.numel() for tensor in tensors] for tensors in (outputs, inputs)]
    sent = torch.cat([tensor.detach().reshape(-1) for tensor in inputs])
    received = sent.new_empty(sum(sizes[0]))
    work = torch.ops.c10d.alltoall_base_(received, sent, arguments["process_group"], *sizes)
    work.wait()
    for output, part in zip(outputs, received.split(sizes[0]), strict=True):
        output.detach().copy_(part.view(output.shape))
    return (outputs, work), None
