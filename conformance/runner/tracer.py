"""Seeing each collective of a rank before it is sent.

Every collective passes the dispatcher as a ``c10d`` op, and every op passes the BackendSelect key, which
these ops don't use. A kernel there sees calls from custom ops, other threads and compiled code, all of
which a ``TorchDispatchMode`` would miss, and it leaves ``torch.compile`` on.
"""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from conformance.runner import bridges, frames
from conformance.runner.wire import Collective

# By c10d op: the collective's name, the argument that it sends, and those that NCCL needs contiguous.
_OPS = {
    "allreduce_": ("all_reduce", "tensors", ["tensors"]),
    "allreduce_coalesced_": ("all_reduce", "tensors", ["tensors"]),
    "broadcast_": ("broadcast", "tensors", ["tensors"]),
    "reduce_": ("reduce", "tensors", ["tensors"]),
    "allgather_": ("all_gather", "input_tensors", ["input_tensors"]),
    "allgather_coalesced_": ("all_gather_coalesced", "input_list", []),
    "_allgather_base_": ("all_gather_into_tensor", "input_tensor", ["input_tensor", "output_tensor"]),
    "allgather_into_tensor_coalesced_": ("all_gather_into_tensor", "inputs", ["inputs", "outputs"]),
    "reduce_scatter_": ("reduce_scatter", "input_tensors", ["output_tensors"]),
    "_reduce_scatter_base_": ("reduce_scatter_tensor", "input_tensor", ["input_tensor", "output_tensor"]),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter_tensor", "inputs", ["inputs", "outputs"]),
    "gather_": ("gather", "input_tensors", ["input_tensors"]),
    "scatter_": ("scatter", "output_tensors", ["output_tensors"]),
    "alltoall_": ("all_to_all", "input_tensors", ["input_tensors", "output_tensors"]),
    "alltoall_base_": ("all_to_all_single", "input", ["input", "output"]),
    "barrier": ("barrier", None, []),
    "send": ("send", "tensors", []),
    "recv_": ("recv", None, []),
}
_REDUCE_OPS = {value.value: name for name, value in dist.ReduceOp.RedOpType.__members__.items()}


class Stranded(RuntimeError):
    """Raised in place of a collective that could never finish."""


class Tracer:
    def __init__(self, ask: Callable[[Collective], bool], bridging: bool) -> None:
        self.stranded: Stranded | None = None
        self.bridges: set[str] = set()
        self._ask, self._bridging = ask, bridging
        self._phase: str | None = None
        self._lock = threading.RLock()
        self._library = self._install()
        if bridging:
            bridges.patch_premul_sum(self.bridges.add)

    @contextlib.contextmanager
    def phase(self, name: str | None) -> Iterator[None]:
        """Trace what happens inside as "forward", "backward" or the "suite"'s own; None traces nothing."""
        before, self._phase = self._phase, name
        try:
            yield
        finally:
            self._phase = before

    @contextlib.contextmanager
    def removed(self) -> Iterator[None]:
        """For timing: even untraced, a collective would pay for the kernel."""
        self._library._destroy()
        try:
            yield
        finally:
            self._library = self._install()

    def _install(self) -> torch.library.Library:
        library = torch.library.Library("c10d", "IMPL")
        for name in _OPS:
            op = getattr(torch.ops.c10d, name).default
            library.impl(name, functools.partial(self._intercept, name, op), "BackendSelect", with_keyset=True)
        return library

    def _intercept(self, name: str, op: Any, keys: Any, *values: Any, **keywords: Any) -> Any:
        arguments = dict(zip((a.name for a in op._schema.arguments), values, strict=False)) | keywords
        keys = keys.remove(torch._C.DispatchKey.BackendSelect)
        real = not any(tensor.is_meta for value in arguments.values() for tensor in _tensors(value))
        with self._lock:
            if self._phase is not None and real:
                if self.stranded or not self._ask(_describe(name, arguments, self._phase)):
                    self.stranded = Stranded("stopped by the suite: this collective could never finish")
                    raise self.stranded
                bridge = bridges.find(name, arguments) if self._bridging else None
                if bridge is not None:
                    self.bridges.add(bridge.label)
                    with self.phase(None):
                        return bridge.run(op, arguments)
        return op.redispatch(keys, *values, **keywords)


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _describe(op: str, arguments: dict[str, Any], phase: str) -> Collective:
    name, sent_name, contiguous = _OPS[op]
    group = dist.ProcessGroup.unbox(arguments["process_group"])
    members = tuple(dist.get_process_group_ranks(group))
    sent = _tensors(arguments.get(sent_name or ""))
    signature = [("op", name)]
    if "reduce_op" in arguments:
        signature.append(("reduction", _REDUCE_OPS[arguments["reduce_op"].op()]))
    if "root_rank" in arguments:
        signature.append(("root", str(arguments["root_rank"])))
    if sent:
        signature.append(("dtype", str(sent[0].dtype).removeprefix("torch.")))
    # Ranks may send different amounts where they name all the amounts, or exchange them pair by pair.
    sized = _tensors(arguments["output_tensors"]) if op == "allgather_" else sent
    if sized and not (op == "alltoall_" or arguments.get("input_split_sizes") or arguments.get("output_split_sizes")):
        signature.append(("size", "+".join(str(tensor.numel()) for tensor in sized)))

    refusal = None
    if not all(_dense(tensor) for argument in contiguous for tensor in _tensors(arguments[argument])):
        refusal = "a tensor is not contiguous"
    elif any(tensor.dtype == torch.int16 for tensor in sent):
        refusal = "it has no int16"
    elif dict(signature).get("reduction") in ("BAND", "BOR", "BXOR"):
        refusal = "it has no bitwise reductions"
    elif op == "allgather_" and sized[group.rank()].numel() != sent[0].numel():
        refusal = "the input differs in size from its place in the output"

    if peer := [arguments[key] for key in ("dst", "src") if key in arguments]:
        members = (dist.get_rank(), members[peer[0]])
    return Collective(
        group=group.group_name,
        members=members,
        signature=tuple(signature),
        bytes=sum(tensor.numel() * tensor.element_size() for tensor in sent),
        phase=phase,
        where=_caller(),
        refusal=refusal,
        paired=bool(peer),
    )


def _dense(tensor: Tensor) -> bool:
    """NCCL's test, which channels-last tensors pass too."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return tensor.is_contiguous() or tensor.is_contiguous(
        memory_format=formats.get(tensor.ndim, torch.contiguous_format)
    )


def _caller() -> str:
    frame: Any = sys._getframe()
    while frame is not None:
        path = frame.f_code.co_filename
        if not frames.is_plumbing(path):
            return f"{os.path.basename(path)}:{frame.f_lineno}"
        frame = frame.f_back
    return "a step of autograd"
