"""Following where each tensor would be if the inputs were on a GPU, while all of them are on the CPU.

A storage's place is the GPU, the host, or unknown; only the first two conflict. A ``TorchFunctionMode`` sees which
device the code asks for, and a ``TorchDispatchMode`` sees which tensors an op mixes. On a real GPU, places are real.
"""

import contextlib
import enum
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from conformance.core import torch_internals
from conformance.core.torch_internals import Arguments, TorchDispatchMode
from conformance.ranks.instruments import branches, collectives, cuda_rules, frames
from conformance.ranks.instruments.collectives import tensors_in
from conformance.ranks.instruments.observation import DeviceFault, DeviceUse, Sync


class Place(enum.Enum):
    HOST = enum.auto()
    DEVICE = enum.auto()


# What a host tensor gives as its device, so that `a.device != b.device` holds as it would on a GPU.
_HOST_DEVICE = torch.device("cpu", 1)
_NAMES_THE_CPU = re.compile(r"""["']cpu["']""")
_CHOOSES_A_DEVICE = re.compile(r"is_available\(|device_count\(|accelerator|is_cuda")
_FROM_DATA = ("tensor", "as_tensor", "asarray", "new_tensor")
_BUILT_IN = ("aten", "prim", "prims", "c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "profiler")


class DeviceWatch:
    """A tracker of each tensor's place (host or GPU), which records host syncs and whatever CUDA would refuse."""

    def __init__(self, device: torch.device, is_for_the_host: Callable[[dist.ProcessGroup], bool]) -> None:
        self._real = device.type != "cpu"
        self._is_for_the_host = is_for_the_host
        self._places: weakref.WeakKeyDictionary[Any, tuple[Place, str]] = weakref.WeakKeyDictionary()
        self._named_hosts: list[torch.device] = []
        self._modes = _Functions(self._on_function), _Ops(self._on_op)
        self._inside: str | None = None  # the torch function that is running
        self._active = False
        self._strays: list[DeviceFault] = []
        self._syncs: list[Sync] = []
        self._phase = ""

    @contextlib.contextmanager
    def watching(self, phase: str, on_device: Sequence[Tensor] = ()) -> Iterator[None]:
        """Track all torch calls in the block, with the tensors in ``on_device`` taken to be on the GPU.

        Compiled code runs eagerly in the block, since the function and dispatch modes cannot see into it.
        """
        for tensor in on_device:
            self._mark(tensor, Place.DEVICE)
        self._phase, self._active = phase, True
        try:
            with (
                torch.compiler.set_stance("force_eager"),
                torch_internals.kept_in_backward(self._modes[0]),
                torch_internals.replaced(DTensor, "from_local", self._moving_to_the_mesh),
                self._modes[0],
                self._modes[1],
            ):
                yield
        finally:
            self._active = False

    def take(self) -> DeviceUse:
        """Return the device errors and host syncs recorded since the last call, and clear them."""
        seen, self._strays, self._syncs = DeviceUse(tuple(self._strays), tuple(self._syncs)), [], []
        return seen

    def forget(self) -> None:
        """Discard all known places. Use this when code runs unwatched, since it may move tensors between devices."""
        self._places.clear()

    def expect_on_device(self, tensor: Tensor, what: str) -> None:
        """Record a device error if ``tensor`` is on the host. ``what`` names the tensor in the message."""
        if self._place(tensor) is Place.HOST:
            self._stray(f"{what} is on the host", tensor)

    @contextlib.contextmanager
    def launch(self, kernel: str, arguments: list[Any]) -> Iterator[None]:
        """Check that an interpreted Triton kernel's arguments are on the GPU, and hide the interpreter's own copies."""
        for tensor in tensors_in(arguments) if self._active else ():
            self.expect_on_device(tensor, f"an argument of the kernel {kernel}")
        with torch_internals.unobserved():
            yield

    def _place(self, tensor: Tensor) -> Place | None:
        storage = torch_internals.storage_of(tensor)
        if storage is not None and self._real:
            return Place.HOST if storage.device.type == "cpu" else Place.DEVICE
        return None if storage is None else self._places.get(storage, (None, ""))[0]

    def _origin(self, tensor: Tensor) -> str:
        """Return the file and line that put the tensor on the host, or "" if unknown."""
        storage = torch_internals.storage_of(tensor)
        return "" if storage is None else self._places.get(storage, (None, ""))[1]

    def _mark(self, tensor: Tensor, place: Place | None, origin: str = "") -> None:
        storage = torch_internals.storage_of(tensor)
        if storage is not None and place is None:
            self._places.pop(storage, None)
        elif storage is not None and place is not None:
            self._places[storage] = place, origin or (frames.caller() if place is Place.HOST else "")

    def _inherit(self, operands: list[Tensor], results: list[Tensor]) -> None:
        """Put new results of unknown place on the GPU if any operand is there, or on the host if all operands are."""
        places = {self._place(operand) for operand in operands}
        if not results or not (Place.DEVICE in places or places == {Place.HOST}):
            return
        storages = [torch_internals.storage_of(operand) for operand in operands]
        for result in results:
            if self._place(result) is None and torch_internals.storage_of(result) not in storages:
                if Place.DEVICE in places:
                    self._mark(result, Place.DEVICE)
                else:
                    self._mark(result, Place.HOST, self._origin(operands[0]))

    def _stray(self, what: str, tensor: Tensor) -> None:
        """Record an error that CUDA would raise, and any caller whose test, such as ``is_cuda``, may avoid it."""
        storage, origin = torch_internals.storage_of(tensor), self._origin(tensor)

        def is_offender(value: object) -> bool:
            if not isinstance(value, Tensor):
                return False
            # A result inherits its operand's very string, which tells apart two tensors that one line made.
            return torch_internals.storage_of(value) is storage or bool(origin and self._origin(value) is origin)

        deciding = (frame for frame in frames.own_frames() if not self._real and branches.decided(frame, is_offender))
        branch = next((frame.f_code.co_name for frame in deciding), None)
        if branch is None and origin and self._phase == "backward":  # which repeats what forward did with the tensor
            branch = next((fault.branch for fault in self._strays if fault.origin == origin), None)
        self._strays.append(DeviceFault(what, frames.caller(), origin, branch))

    def _sync(self, what: str) -> None:
        self._syncs.append(Sync(what, frames.caller(), self._phase))

    # The function mode: which device the code asks for

    def _on_function(self, function: Any, values: tuple[Any, ...], keywords: Arguments) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__get__":
            return self._attribute(function.__self__.__name__, values[0], function(*values))
        operands = tensors_in([*values, *keywords.values()])
        if operands and self._place(operands[0]) is Place.DEVICE:
            if name in ("tolist", "__repr__") or (name == "numpy" and keywords.get("force")):
                self._sync("printing" if name == "__repr__" else f".{name}()")
            elif name in ("numpy", "__array__"):
                self._stray("a tensor on the GPU is read through numpy", operands[0])
        outer, self._inside = self._inside, name
        if name == "one_hot" and keywords.get("num_classes", values[1] if len(values) > 1 else -1) < 0:
            self._sync("one_hot with no num_classes")
        try:
            result = function(*values, **keywords)
        finally:
            self._inside = outer
        if function is torch.device and self._named(values[0] if values else keywords.get("type")) is Place.HOST:
            self._named_hosts.append(result)
        if not isinstance(result, Tensor):
            self._inherit(operands, tensors_in(result))
            return result
        asks, place = self._destination(name, operands, values, keywords)
        if not asks:
            self._inherit(operands, [result])
            return result
        source = operands[0] if operands and not re.match("new_|.*_like", name) else None
        return self._moved(name, source, result, place, bool(keywords.get("non_blocking")))

    def _attribute(self, name: str, tensor: Tensor, value: Any) -> Any:
        """Return a tensor attribute's ``value``, with ``device`` and ``is_cpu`` changed to match the tracked place."""
        if self._real or name not in ("device", "is_cpu"):
            return value
        if name == "is_cpu":
            return value and self._place(tensor) is not Place.DEVICE
        return _HOST_DEVICE if self._place(tensor) is Place.HOST else value

    def _destination(
        self, name: str, operands: list[Tensor], values: tuple[Any, ...], keywords: Arguments
    ) -> tuple[bool, Place | None]:
        """Return whether the call itself decides its result's device, and that place (None if unknown)."""
        if keywords.get("device") is not None:
            return True, self._named(keywords["device"])
        if name == "cpu" or (name == "type" and isinstance(values[-1], type(torch.FloatTensor))):
            return True, Place.HOST
        if name == "type" and isinstance(values[-1], str):  # as in x.type(y.type()), which on a CPU hides y's place
            return True, None
        if name in ("to", "type_as") and len(operands) > 1:
            return True, self._place(operands[1])
        if name == "new_tensor":
            return True, self._place(operands[0])
        if name == "to" and len(values) > 1 and isinstance(values[1], str | torch.device):
            return True, self._named(values[1])
        if keywords.get("out") is not None or (operands and name not in _FROM_DATA and name != "arange"):
            return False, None
        if (context := torch_internals.device_in_context()) is not None:
            return True, self._named(context)
        keeps_its_device = name in _FROM_DATA and values and isinstance(values[0], Tensor)
        return not keeps_its_device, Place.HOST

    def _named(self, device: Any) -> Place | None:
        """Return the place that a ``device`` argument would mean on a GPU machine, or None if that is unknown.

        In a CPU run every device is "cpu", so the answer depends on where the argument came from. An input's device or
        ``shard.device`` means the GPU. A literal "cpu" means the host, unless the source around it chooses a device.
        """
        if self._real:
            return Place.HOST if str(device).startswith("cpu") else Place.DEVICE
        if str(device) == str(_HOST_DEVICE) or any(device is named for named in self._named_hosts):
            return Place.HOST
        frame = frames.direct_caller()
        if frame is None or not str(device).startswith("cpu"):
            return None
        if device is not sys.intern("cpu"):  # taken from a tensor or the shard: only a literal is interned
            return Place.DEVICE
        for text in (frames.source(frame), frames.file_source(frame)):
            if _NAMES_THE_CPU.search(text):
                return Place.DEVICE if _CHOOSES_A_DEVICE.search(text) else Place.HOST
        return Place.HOST if "cpu" in frame.f_code.co_consts else None

    def _moved(
        self, name: str, source: Tensor | None, result: Tensor, place: Place | None, non_blocking: bool
    ) -> Tensor:
        """Mark ``result`` as created on, or moved to, ``place``, and record a host sync if that copy blocks.

        Returns ``result``, cloned if it shares memory with a ``source`` that is in another place.
        """
        before = None if source is None else self._place(source)
        if source is not None and torch_internals.storage_of(source) is torch_internals.storage_of(result):
            if before in (place, None):
                return result
            result = result.clone()  # as a move between devices would make
        from_python = source is None and name in _FROM_DATA
        if (before, place) == (Place.DEVICE, Place.HOST) and not non_blocking:
            self._sync("a copy to the host")
        elif place is Place.DEVICE and not non_blocking and (before is Place.HOST or from_python):
            self._sync("a copy from the host")
        self._mark(result, place)
        return result

    def _moving_to_the_mesh(self, from_local: Any) -> Any:
        """Wrap ``DTensor.from_local`` to move a host tensor to the GPU, as it does for a CUDA mesh."""

        def move_and_wrap(local_tensor: Tensor, *values: Any, **keywords: Any) -> Any:
            if not self._real and self._place(local_tensor) is Place.HOST:
                local_tensor = self._moved("to", local_tensor, local_tensor, Place.DEVICE, False)
            return from_local(local_tensor, *values, **keywords)

        return staticmethod(move_and_wrap)

    # The dispatch mode: which tensors are operands of the same op

    def _on_op(self, op: Any, values: tuple[Any, ...], keywords: Arguments) -> Any:
        name, arguments = torch_internals.op_name(op), torch_internals.named_arguments(op, values, keywords)
        operands = tensors_in(list(arguments.values()))
        if op.namespace not in _BUILT_IN:
            result = self._custom(op, values, keywords)
        elif "c10d" in op.namespace:
            self._check_collective(name, arguments, operands)
            result = op(*values, **keywords)
        else:
            # Whether a composite op accepts a 0-d host tensor depends on the ops that it calls, so watch those.
            look_inside = self._check_op(op, name, arguments) and not self._real and torch_internals.is_composite(op)
            result = self._custom(op, values, keywords) if look_inside else op(*values, **keywords)
        if self._inside is None and isinstance(result, Tensor) and self._made_on_the_host(name, arguments, operands):
            self._mark(result, Place.HOST)
        self._inherit(operands, tensors_in(result))
        return result

    def _custom(self, op: Any, values: tuple[Any, ...], keywords: Arguments) -> Any:
        """Run a custom or composite op so that, in a CPU run, the ops inside it are tracked too."""
        if self._real:
            return op(*values, **keywords)
        outer, self._inside = self._inside, None
        try:
            return torch_internals.run_body(op, self._modes, values, keywords)
        finally:
            self._inside = outer

    def _made_on_the_host(self, name: str, arguments: Arguments, operands: list[Tensor]) -> bool:
        """Return whether the op creates a host tensor in a way that no function mode sees.

        Those ways are ``from_numpy``, constructors such as ``torch.FloatTensor``, and TorchScript.
        """
        if name == "lift_fresh":
            return bool(re.search(r"from_numpy\b|Tensor\(", frames.line()))
        return not operands and (arguments.get("device") is None or bool(re.search(r"\.\w*Tensor\(", frames.line())))

    def _check_op(self, op: Any, name: str, arguments: Arguments) -> bool:
        """Record what CUDA would refuse or wait for. Return whether a 0-d host tensor was allowed beside a GPU one."""
        operands = tensors_in(list(arguments.values()))
        places = [self._place(tensor) for tensor in operands]
        has_host_scalar = False
        if Place.DEVICE in places and Place.HOST in places:
            refused = cuda_rules.host_operands_refused(op, arguments, lambda each: self._place(each) is Place.HOST)
            if refused:
                self._stray(f"a tensor on the host meets one on the GPU in {name.strip('_')}", refused[0])
            has_host_scalar = not refused and any(not t.ndim and self._place(t) is Place.HOST for t in operands)
        if Place.DEVICE in places and (missing := cuda_rules.lacks(name, arguments)):
            self._stray(missing, operands[0])
        indices = cuda_rules.copied_indices(name, arguments)
        if Place.HOST in map(self._place, indices) and self._place(arguments["self"]) is Place.DEVICE:
            self._sync("a copy of an index from the host")
        if name == "copy_" and not arguments.get("non_blocking"):
            ends = self._place(arguments["src"]), self._place(arguments["self"])
            if set(ends) == set(Place):
                self._sync("a copy to the host" if ends[0] is Place.DEVICE else "a copy from the host")
        # On a CPU, one_hot reads the least and greatest id to check them. CUDA leaves that to a device assert.
        waiting = None if self._inside == "one_hot" else cuda_rules.waits_for(name, arguments)
        if waiting and any(self._place(tensor) is Place.DEVICE for tensor in waiting[1]):
            self._sync(waiting[0])
        return has_host_scalar

    def _check_collective(self, name: str, arguments: Arguments, operands: list[Tensor]) -> None:
        if name in collectives.FORMS:
            if not self._is_for_the_host(torch_internals.group_of(arguments["process_group"])):
                for tensor in collectives.payload(name, arguments):
                    self.expect_on_device(tensor, f"a tensor in {collectives.FORMS[name].name}")
        elif (group := arguments.get("group_name")) and not self._is_for_the_host(torch_internals.named_group(group)):
            for tensor in operands:
                self.expect_on_device(tensor, f"a tensor in {name.rstrip('_')}")


class _Functions(TorchFunctionMode):
    def __init__(self, handle: Callable[..., Any]) -> None:
        self._handle = handle

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(function, args, kwargs or {})


class _Ops(TorchDispatchMode):
    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(torch_internals.is_wrapper_type, types)):
            return NotImplemented  # let the subclass unwrap itself; its ops on plain tensors come back here
        return self._handle(op, args, kwargs or {})
