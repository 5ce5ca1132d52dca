"""Forms of collectives that NCCL accepts and gloo lacks, made from ones that gloo has."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Bridge:
    label: str
    run: Callable[[Any, Arguments], Any]


def find(op: str, arguments: Arguments) -> Bridge | None:
    if op in ("_allgather_base_", "_reduce_scatter_base_"):
        pair = arguments["output_tensor"], arguments["input_tensor"]
        if all(t.is_contiguous() for t in pair) and not _concatenated(*pair):
            name = "all_gather_into_tensor" if op == "_allgather_base_" else "reduce_scatter_tensor"
            return Bridge(f"{name} with a stacked or reshaped tensor", _flattened)
    if op == "allgather_":
        shapes = {tensor.shape for tensor in (*arguments["output_tensors"][0], *arguments["input_tensors"])}
        if len(shapes) > 1:
            return Bridge("all_gather of different sizes", _padded_gather)
    if op == "alltoall_":
        # Always, since one rank cannot tell from its own tensors whether another's sizes differ.
        return Bridge("all_to_all of lists", _split_all_to_all)
    return None


def patch_premul_sum(note: Callable[[str], None]) -> None:
    """Bridged above the dispatcher, where the factor can still be read."""
    original = dist.ProcessGroup.allreduce

    def allreduce(group: Any, tensors: Any, *rest: Any, **keywords: Any) -> Any:
        options: Any = rest[0] if rest else None
        if hasattr(options, "reduceOp") and options.reduceOp == dist.ReduceOp.PREMUL_SUM:
            note("all_reduce with PREMUL_SUM")
            for tensor in tensors:
                tensor.data.mul_(options.reduceOp.factor)
            options.reduceOp = dist.ReduceOp.SUM
        return original(group, tensors, *rest, **keywords)

    dist.ProcessGroup.allreduce = allreduce  # type: ignore[method-assign,assignment]


def _concatenated(a: Tensor, b: Tensor) -> bool:
    return a.ndim == b.ndim > 0 and a.shape[1:] == b.shape[1:]


def _flattened(op: Any, arguments: Arguments) -> Any:
    flat = {name: arguments[name].detach().view(-1) for name in ("output_tensor", "input_tensor")}
    return arguments["output_tensor"], op(**arguments | flat)[1]


def _padded_gather(op: Any, arguments: Arguments) -> Any:
    (outputs,), (mine,) = arguments["output_tensors"], arguments["input_tensors"]
    padded = mine.new_zeros(max(tensor.numel() for tensor in (*outputs, mine)))
    padded[: mine.numel()] = mine.detach().reshape(-1)
    gathered = [torch.empty_like(padded) for _ in outputs]
    work = op(**arguments | {"output_tensors": [gathered], "input_tensors": [padded]})[1]
    work.wait()
    for output, received in zip(outputs, gathered, strict=True):
        output.detach().copy_(received[: output.numel()].view(output.shape))
    return [outputs], work


def _split_all_to_all(op: Any, arguments: Arguments) -> Any:
    outputs, inputs = arguments["output_tensors"], arguments["input_tensors"]
    sizes = [[tensor.numel() for tensor in tensors] for tensors in (outputs, inputs)]
    sent = torch.cat([tensor.detach().reshape(-1) for tensor in inputs])
    received = sent.new_empty(sum(sizes[0]))
    work = torch.ops.c10d.alltoall_base_(received, sent, arguments["process_group"], *sizes)
    work.wait()
    for output, part in zip(outputs, received.split(sizes[0]), strict=True):
        output.detach().copy_(part.view(output.shape))
    return outputs, work
