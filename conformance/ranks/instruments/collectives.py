"""Reading a c10d op as a collective, and judging it by the rules of ``ProcessGroupNCCL``."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from conformance.core import torch_internals
from conformance.core.torch_internals import Arguments
from conformance.ranks.instruments import frames
from conformance.ranks.instruments.observation import Collective, Violation


@dataclass(frozen=True)
class Form:
    """How to read one c10d op: its public name, and which of its arguments play which role.

    ``sent`` names the argument that gives the dtype and size of the data, and ``written`` the one that gets the result.
    """

    name: str
    sent: str | None = None
    written: str | None = None
    checked: tuple[str, ...] = ()  # NCCL raises unless these are contiguous
    assumed: tuple[str, ...] = ()  # NCCL takes these as contiguous without looking
    dense: tuple[str, ...] = ()  # NCCL takes these in any order of axes, but with no gaps or overlaps
    lacking: bool = False  # whether NCCL lacks the op altogether


def _in_place(name: str) -> Form:
    return Form(name, "tensors", "tensors", checked=("tensors",))


def _between(name: str, sent: str, written: str, *, checks: bool) -> Form:
    both = (sent, written)
    return Form(name, sent, written, checked=both) if checks else Form(name, sent, written, assumed=both)


FORMS = {
    "allreduce_": _in_place("all_reduce"),
    "allreduce_coalesced_": Form("all_reduce", "tensors", "tensors", dense=("tensors",)),
    "broadcast_": _in_place("broadcast"),
    "reduce_": _in_place("reduce"),
    "allgather_": Form("all_gather", "input_tensors", "output_tensors", checked=("input_tensors",)),
    "allgather_coalesced_": Form("all_gather_coalesced", "input_list", "output_lists", lacking=True),
    "_allgather_base_": _between("all_gather_into_tensor", "input_tensor", "output_tensor", checks=True),
    "allgather_into_tensor_coalesced_": _between("all_gather_into_tensor", "inputs", "outputs", checks=False),
    "reduce_scatter_": Form("reduce_scatter", "input_tensors", "output_tensors", checked=("output_tensors",)),
    "_reduce_scatter_base_": _between("reduce_scatter_tensor", "input_tensor", "output_tensor", checks=False),
    "reduce_scatter_tensor_coalesced_": _between("reduce_scatter_tensor", "inputs", "outputs", checks=False),
    "gather_": Form("gather", "input_tensors", "output_tensors", checked=("input_tensors",)),
    "gather_into_tensor_": Form("gather_into_tensor", "input_tensor", "output_tensor", checked=("input_tensor",)),
    "scatter_": Form("scatter", "output_tensors", "output_tensors", checked=("output_tensors",)),
    "alltoall_": _between("all_to_all", "input_tensors", "output_tensors", checks=True),
    "alltoall_base_": _between("all_to_all_single", "input", "output", checks=True),
    "barrier": Form("barrier"),
    "monitored_barrier_": Form("monitored_barrier", lacking=True),
    "send": Form("send", "tensors", dense=("tensors",)),
    "recv_": Form("recv", None, "tensors", dense=("tensors",)),
    "recv_any_source_": Form("recv with no source", None, "tensors", lacking=True),
}
POINT_TO_POINT = ("send", "recv_", "recv_any_source_")


def tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors in a value, which may be a tensor or nested lists and tuples, as a flat list."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def payload(op: str, arguments: Arguments) -> list[Tensor]:
    """Return the tensors that the op sends or receives. A barrier's dummy tensor is not among them."""
    return tensors_in([arguments[name] for name in {FORMS[op].sent, FORMS[op].written} if name])


def describe(op: str, arguments: Arguments, reduction: str | None, phase: str, objection: str | None) -> Collective:
    """Describe a call of a c10d op, for comparison with the other ranks' calls, with any rule of NCCL that it breaks.

    ``objection`` is a reason for NCCL to refuse the call that the caller has already found, or None.
    """
    form, group = FORMS[op], torch_internals.group_of(arguments["process_group"])
    members = tuple(dist.get_process_group_ranks(group))
    sent = tensors_in(arguments.get(form.sent or ""))
    signature = {"op": form.name}
    if reduction is not None:
        signature["reduction"] = reduction
    if "root_rank" in arguments:
        signature["root"] = str(arguments["root_rank"])
    if sent:
        signature["dtype"] = str(sent[0].dtype).removeprefix("torch.")
    # Ranks may send different amounts where they name all the amounts, or exchange them pair by pair.
    sized = tensors_in(arguments["output_tensors"]) if op == "allgather_" else sent
    if sized and not (op == "alltoall_" or arguments.get("input_split_sizes") or arguments.get("output_split_sizes")):
        signature["size"] = "+".join(str(tensor.numel()) for tensor in sized)
    if op == "allreduce_coalesced_":  # NCCL adds elements in memory order, whatever the strides
        orders = ("contiguous" if tensor.is_contiguous() else str(_axis_order(tensor)) for tensor in sent)
        signature["memory order"] = "+".join(orders)
    if op in POINT_TO_POINT:
        members = (dist.get_rank(), *(members[arguments[key]] for key in ("dst", "src") if key in arguments))

    violation = None
    if refusal := objection or _refusal(op, arguments, reduction, group):
        violation = Violation(
            f"NCCL refuses a collective: {refusal}",
            f"which NCCL refuses: {refusal}",
            2 if objection or form.dense else 1,
            is_refused=True,
        )
    elif not all(tensor.is_contiguous() for name in form.assumed for tensor in tensors_in(arguments[name])):
        why = "a tensor is not contiguous"
        violation = Violation(f"NCCL misorders a collective: {why}", f"which NCCL silently misorders: {why}")
    return Collective(
        group=group.group_name,
        members=members,
        signature=tuple(signature.items()),
        bytes=sum(tensor.numel() * tensor.element_size() for tensor in sent),
        phase=phase,
        where=frames.caller(),
        violation=violation,
        paired=op in POINT_TO_POINT,
    )


def _refusal(op: str, arguments: Arguments, reduction: str | None, group: dist.ProcessGroup) -> str | None:
    """Return why NCCL would raise on this call, or None if it would not."""
    form = FORMS[op]
    sent = tensors_in(arguments.get(form.sent or ""))
    if not all(_contiguous(tensor) for name in form.checked for tensor in tensors_in(arguments[name])):
        return "a tensor is not contiguous"
    if not all(_dense(tensor) for name in form.dense for tensor in tensors_in(arguments[name])):
        return "a tensor has gaps or overlaps in memory"
    if any(tensor.dtype == torch.int16 for tensor in sent):
        return "it has no int16"
    if reduction in ("BAND", "BOR", "BXOR"):
        return "it has no bitwise reductions"
    if op == "allgather_" and arguments["output_tensors"][0][group.rank()].numel() != sent[0].numel():
        return "the input differs in size from its place in the output"
    return None


def _contiguous(tensor: Tensor) -> bool:
    """Apply NCCL's test of contiguity, which channels-last tensors pass too."""
    channels_last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.ndim, torch.contiguous_format)
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=channels_last)


def _axis_order(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])


def _dense(tensor: Tensor) -> bool:
    """Return whether the tensor is contiguous in some order of its axes, and so has no gaps or overlaps."""
    return tensor.permute(_axis_order(tensor)).is_contiguous()
