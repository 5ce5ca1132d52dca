"""Stand-ins on a CPU for what only a machine with CUDA has, so that a loss written for a GPU is still judged."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from conformance.core import torch_internals
from conformance.core.torch_internals import Arguments
from conformance.ranks.instruments.observation import Outcome

_PRODUCTS = [f"{op}.{overload}" for op in ("mm", "bmm", "addmm", "baddbmm") for overload in ("dtype", "dtype_out")]
# What torch says, by release and by build, when it cannot pin memory.
_NO_PINNED_MEMORY = re.compile(
    r"pin_memory|pinned memory|Cannot access accelerator device|Found no NVIDIA driver|No CUDA GPUs are available"
)


def wide_products(note: Callable[[str], None]) -> contextlib.AbstractContextManager[None]:
    """Let matrix products on the CPU take ``out_dtype``, as on CUDA: 16-bit inputs are multiplied and added in fp32.

    ``note`` is called with a line for the report each time that this emulation is used.
    """

    def product(op: Any, arguments: Arguments, proceed: Callable[[], Tensor]) -> Tensor:
        *added, left, right = (
            value for name, value in arguments.items() if isinstance(value, Tensor) and name != "out"
        )
        dtype, name = arguments["out_dtype"], torch_internals.op_name(op)
        if left.device.type != "cpu":
            return proceed()
        widens = dtype == torch.float32 and left.dtype in (torch.float16, torch.bfloat16)
        if left.dtype != right.dtype or not (widens or dtype == left.dtype):
            raise RuntimeError(f"CUDA has no {name} of {left.dtype} and {right.dtype} with out_dtype={dtype}")
        note(f"bridge: {name} with out_dtype, which only CUDA has")
        keywords = {key: arguments[key] for key in ("alpha", "beta", "out") if key in arguments}
        with torch_internals.unobserved(), torch.autocast("cpu", enabled=False):
            return getattr(torch, name)(*(tensor.to(dtype) for tensor in (*added, left, right)), **keywords)

    return torch_internals.intercepted("aten", _PRODUCTS, product)


def lacked_pinned_memory(outcome: Outcome) -> bool:
    """Return whether a rank raised one of the errors that torch gives when it cannot pin memory."""
    return any(_NO_PINNED_MEMORY.search(error.text) for error in outcome.errors.values())


@contextlib.contextmanager
def ordinary_memory_as_pinned() -> Iterator[None]:
    """Answer requests for pinned memory with ordinary memory. This slows every torch call, so it is not always on."""
    mode = _Unpinned()
    with torch_internals.kept_in_backward(mode), mode:
        yield


class _Unpinned(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.pin_memory:
            return args[0].clone()
        return function(*args, **{name: value for name, value in (kwargs or {}).items() if name != "pin_memory"})
