"""One call of an adapter on one rank: its arguments, its forward and backward, and what they did."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from conformance import torch_internals
from conformance.cases import layouts
from conformance.cases.case import Case
from conformance.cases.inputs import Inputs
from conformance.declaration import Adapter, Shard
from conformance.observation import Call, Mutation
from conformance.runner import dtensors
from conformance.runner.devices import DeviceWatch
from conformance.runner.memory import Placed
from conformance.runner.tracer import Tracer


class _Malformed(Exception):
    pass


class Invocation:
    def __init__(
        self, adapter: Adapter, case: Case, inputs: Inputs, shard: Shard, tracer: Tracer, watch: DeviceWatch | None
    ) -> None:
        self._watch = watch
        self._adapter, self._case, self._inputs, self._shard, self._tracer = (
            adapter,
            case,
            inputs,
            shard,
            tracer,
        )
        self._holding = layouts.holding(case, shard.rank)
        self._dim = int(case.options.get("dim", -1))
        self._watched: dict[str, Placed] = {}
        self._mutations: dict[str, Mutation] = {}
        self._returned: dict[str, Tensor] = {}
        self._outputs: dict[str, Tensor] | None = None
        self._gradients: dict[str, Tensor | None] | None = None
        self._malformed: str | None = None

        self._arguments = {}
        for name, whole in inputs.tensors.items():
            form = "plain" if name == "bias" else "leaf" if case.copies > 1 else case.memory
            self._arguments[name] = self._place(name, name, whole, form, case.mode not in ("frozen", f"frozen_{name}"))
        kind = "soft_labels" if case.targets == "soft" else "target"
        self._arguments["target"] = self._place("target", kind, inputs.target, case.target_memory)
        self._options = {
            name: self._place(name, name, value, case.target_memory) if isinstance(value, Tensor) else value
            for name, value in inputs.options.items()
        }
        if "bias" in self._arguments:
            self._options["bias"] = self._arguments.pop("bias")

    def watched(self, phase: str) -> contextlib.AbstractContextManager[None]:
        tensors = [tensor for placed in self._watched.values() for tensor in (placed.leaf, placed.tensor)]
        return self._watch.watching(phase, tensors) if self._watch else contextlib.nullcontext()

    def forward(self) -> None:
        case = self._case
        with contextlib.ExitStack() as stack:
            stack.callback(self._look_for_changes, "forward")
            if case.mode == "no_grad":
                stack.enter_context(torch.no_grad())
            if case.mode == "autocast":
                narrow = torch.float16 if case.dtype == "fp16" else torch.bfloat16
                stack.enter_context(torch.autocast(self._shard.device.type, narrow))
            with self._tracer.phase("forward"), self.watched("forward"):
                returned = self._adapter.function(*self._arguments.values(), self._shard, **self._options)
        try:
            with self._tracer.phase("suite"):
                self._returned = self._unpack(returned)
        except _Malformed as error:
            self._malformed = str(error)
        self.read_outputs()

    def read_outputs(self) -> None:
        if self._returned:
            self._outputs = {name: self._to_cpu(name, value) for name, value in self._returned.items()}

    def roots(self) -> list[tuple[Tensor, Tensor]]:
        """The returned values to back-propagate through, each with its upstream gradient."""
        roots = []
        for name, whole in self._inputs.upstream.items():
            if name in self._returned and self._returned[name].requires_grad:
                value = self._returned[name]
                upstream = self._place(
                    f"upstream gradient of the {name}", "", whole.to(value.dtype), self._case.upstream_memory
                )
                roots.append((value, upstream))
        return roots

    def after_backward(self) -> None:
        if self._malformed:
            return
        self._look_for_changes("backward")
        self._gradients = {}
        for name in self._inputs.tensors:
            if self._watched[name].leaf.requires_grad:
                if self._watch and (returned := self._watched[name].leaf.grad) is not None:
                    self._watch.expect_on_device(returned, f"the gradient of the {name}")
                gradient = self._watched[name].take_gradient()
                if gradient is None and self._watched[name].tensor.numel() == 0:  # nothing to get wrong
                    gradient = self._watched[name].tensor
                self._gradients[name] = None if gradient is None else self._to_cpu(name, gradient)
        for name, before in (self._outputs or {}).items():
            if not torch.allclose(before, self._to_cpu(name, self._returned[name]), 0, 0, equal_nan=True):
                change = Mutation(f"returned {name}", "backward", "it differs from what forward returned")
                self._mutations.setdefault(change.name, change)

    def seen(self) -> Call:
        return Call(self._outputs, self._gradients, tuple(self._mutations.values()), self._malformed)

    def _place(self, label: str, kind: str, whole: Tensor, form: str, requires_grad: bool = False) -> Tensor:
        """This rank's part of ``whole``, watched from now on; ``kind`` says how the layout splits it."""
        case, local = self._case, whole[self._holding.region(kind)]
        if case.copies > 1 and kind != "class_weight":
            local = local.expand(case.copies, *local.shape[1:])
        if kind in ("logits", "soft_labels"):
            local, whole = local.movedim(-1, self._dim), whole.movedim(-1, self._dim)
        placed = self._watched[label] = Placed(local, form, self._shard.device, requires_grad)
        if self._shard.mesh is None or kind in ("", "class_weight"):
            return placed.tensor
        class_axis = self._dim % whole.ndim if kind in ("logits", "soft_labels") else None
        return dtensors.wrap(placed.tensor, whole.shape, self._shard.mesh, case.mesh_shards, class_axis)

    def _look_for_changes(self, phase: str) -> None:
        for name, watch in self._watched.items():
            if name not in self._mutations and (change := watch.change()):
                self._mutations[name] = Mutation(name, phase, change)

    def _unpack(self, returned: Any) -> dict[str, Tensor]:
        names = self._case.returns
        if len(names) > 1 and not (isinstance(returned, tuple | list) and len(returned) == len(names)):
            raise _Malformed(f"returned {_kind(returned)}, but its adapter declares the tuple ({', '.join(names)})")
        values = dict(zip(names, returned if len(names) > 1 else [returned], strict=True))
        on_mesh = self._shard.mesh is not None
        for name, value in values.items():
            if not isinstance(value, Tensor) or isinstance(value, DTensor) != on_mesh:
                wanted = "a DTensor" if on_mesh else "a plain tensor"
                raise _Malformed(f"returned {_kind(value)} as the {name}, which must be {wanted}")
            if self._watch:
                self._watch.expect_on_device(value, f"the returned {name}")
            if not value.is_floating_point() or value.device.type != self._shard.device.type:
                raise _Malformed(f"returned the {name} as {value.dtype} on {value.device}")
            if tuple(value.shape) != (shape := self._shape(name)):
                why = f" with reduction {self._case.reduction!r}" if name == "loss" else ""
                if name == "loss" and self._case.reduction == "none":
                    why += ", which is what the suite means when it passes no reduction"
                raise _Malformed(f"returned the {name} with shape {list(value.shape)}, expected {list(shape)}{why}")
        return {name: value.full_tensor() if isinstance(value, DTensor) else value for name, value in values.items()}

    def _shape(self, name: str) -> tuple[int, ...]:
        case = self._case
        tokens = (case.copies, *case.tokens[1:]) if case.copies > 1 else case.tokens
        if name != "softmax":
            return () if name == "loss" and case.reduction != "none" else tokens
        if "logits" in self._arguments:
            return tuple(self._arguments["logits"].shape)
        return (*tokens, self._shard.stop - self._shard.start)

    def _to_cpu(self, name: str, tensor: Tensor) -> Tensor:
        tensor = torch_internals.finished(tensor.detach())
        if name in ("logits", "softmax"):
            tensor = tensor.movedim(self._dim, -1)
        if self._case.copies > 1:  # all copies are right if the least and the greatest are
            tensor = torch.stack([tensor.amin(0), tensor.amax(0)])
        return tensor.to("cpu", copy=True)


def _kind(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return "None" if value is None else f"a {type(value).__name__}"
