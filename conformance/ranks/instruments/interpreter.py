"""Making Triton's interpreter compute as a GPU does, in this process only.

The interpreter keeps bf16 as uint16, does arithmetic on those bits, and truncates where a GPU rounds. It passes float
arguments as Python numbers, which a bf16 operand then narrows, where a GPU passes fp32. Its ``exp2`` keeps
subnormal results, which a GPU's flushes to 0.
"""

import contextlib
import functools
import importlib.util
import inspect
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[Any]
Launch = Callable[[str, list[Any]], contextlib.AbstractContextManager[Any]]

# The functions of libdevice that losses use. The interpreter has none of them.
_LIBDEVICE: dict[str, Any] = {name: getattr(np, name) for name in ("tanh", "log1p", "expm1", "exp", "exp2", "sqrt")}
_LIBDEVICE |= {"log": np.log, "log2": np.log2, "pow": np.power, "fast_expf": np.exp, "fast_logf": np.log}
_mended = False


def mend(around_launch: Launch = lambda name, arguments: contextlib.nullcontext()) -> None:
    """Patch Triton's interpreter, if ``TRITON_INTERPRET=1`` and it is not patched yet.

    Each kernel launch then runs inside the context ``around_launch(kernel_name, arguments)``.
    """
    global _mended
    if _mended or os.environ.get("TRITON_INTERPRET") != "1" or importlib.util.find_spec("triton") is None:
        return
    _mended = True
    import triton.language as tl
    from triton.runtime import interpreter

    _mend_arithmetic(interpreter, tl)
    _mend_reductions(interpreter, tl)
    _mend_launches(interpreter, tl, around_launch)
    _add_libdevice(interpreter, tl)


def widen(bits: Array) -> Array:
    """Convert bf16 bit patterns, stored as uint16, to fp32 values."""
    return (np.asarray(bits).astype(np.uint32) << np.uint32(16)).view(np.float32)


def narrow(values: Array) -> Array:
    """Round values to bf16 (to nearest, ties to even), and return the bit patterns as uint16."""
    values = np.asarray(values, np.float32)
    bits = values.view(np.uint32)
    rounded = (bits + np.uint32(0x7FFF) + (bits >> np.uint32(16) & np.uint32(1))) >> np.uint32(16)
    return np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16)


def _wrap(owner: Any, name: str) -> Callable[[Any], None]:
    """Return a decorator that replaces ``owner.name``. The new function gets the old one as its first argument."""

    def install(new: Any) -> None:
        old = getattr(owner, name)
        setattr(owner, name, lambda *values, **keywords: new(old, *values, **keywords))

    return install


def _mend_arithmetic(interpreter: Any, tl: Any) -> None:
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle

    def is_bf16(value: Any) -> bool:
        return isinstance(value, handle) and value.dtype.scalar == tl.bfloat16 and value.data.dtype == np.uint16

    def wide(value: Any) -> Any:
        return handle(widen(value.data), tl.float32) if is_bf16(value) else value

    def in_fp32(old: Any, self: Any, *values: Any) -> Any:
        result = old(self, *map(wide, values))
        rounds = any(map(is_bf16, values)) and result.data.dtype == np.float32
        return handle(narrow(result.data), tl.bfloat16) if rounds else result

    for name in ("unary_op", "binary_op", "ternary_op", "create_fma"):
        _wrap(builder, name)(in_fp32)
    _wrap(builder, "create_dot")(lambda old, self, *values: old(self, *map(wide, values)))

    @_wrap(builder, "create_exp2")
    def _(old: Any, self: Any, exponent: Any) -> Any:
        power = old(self, exponent)
        if power.data.dtype != np.float32:
            return power
        return handle(np.where(power.data < np.finfo(np.float32).tiny, np.float32(0), power.data), power.dtype)

    builder.get_bf16 = lambda self, value: handle(narrow(np.array([value])), tl.bfloat16)

    @_wrap(builder, "cast_impl")
    def _(old: Any, self: Any, source: Any, to: Any) -> Any:
        source = wide(source)
        return (
            handle(narrow(source.data), tl.bfloat16)
            if to.scalar == tl.bfloat16
            else (handle(source.data.astype(interpreter._get_np_dtype(to)), to.scalar))
        )

    @_wrap(builder, "create_fp_to_fp")
    def _(old: Any, self: Any, source: Any, to: Any, rounding: Any) -> Any:
        standard = source.dtype.scalar.is_standard_floating() and to.scalar.is_standard_floating()
        return (
            self.cast_impl(source, to) if standard and "RTZ" not in str(rounding) else old(self, source, to, rounding)
        )

    @_wrap(builder, "create_atomic_rmw")
    def _(old: Any, self: Any, op: Any, pointers: Any, values: Any, mask: Any, *rest: Any) -> Any:
        if not is_bf16(values):
            return old(self, op, pointers, values, mask, *rest)
        # Only addition exists for bf16. Lanes that share an address take turns.
        before, left = np.zeros_like(values.data), np.broadcast_to(mask.data, values.data.shape).copy()
        while left.any():
            lanes, turn = np.flatnonzero(left), np.zeros_like(left)
            turn.flat[lanes[np.unique(pointers.data.flat[lanes], return_index=True)[1]]] = True
            held = interpreter._interpreter.load(pointers.data, turn, before, np.dtype(np.uint16))
            interpreter._interpreter.store(pointers.data, narrow(widen(held) + widen(values.data)), turn)
            before, left = held, left & ~turn
        return handle(before, tl.bfloat16)


def _mend_reductions(interpreter: Any, tl: Any) -> None:
    def in_fp32(old: Any, self: Any, given: Any, *rest: Any, **keywords: Any) -> Any:
        if given.dtype != tl.bfloat16:
            return old(self, given, *rest, **keywords)
        result = old(self, self.to_tensor(widen(given.handle.data), tl.float32), *rest, **keywords)
        return [back(self, each) for each in result] if isinstance(result, list | tuple) else back(self, result)

    def back(self: Any, result: Any) -> Any:
        if result.dtype != tl.float32:
            return result
        return self.to_tensor(narrow(result.handle.data).reshape([int(n) for n in result.shape]), tl.bfloat16)

    _wrap(interpreter.ReduceOps, "min_max")(in_fp32)
    _wrap(interpreter.ScanOps, "cumsum")(in_fp32)
    _wrap(interpreter.ScanOps, "cumprod")(in_fp32)

    @_wrap(interpreter.ReduceOps, "generic_reduce")
    def _(old: Any, self: Any, given: Any) -> Any:
        # The interpreter calls the combining function once per element, which is slow. A function with no branch can
        # combine half a block at a time.
        if "if " in inspect.getsource(self.combine_fn.fn):
            return old(self, given)
        shape = given[0].handle.data.sum(self.axis, keepdims=self.keep_dims).shape
        blocks = [_axis_first(each.handle.data, self.axis) for each in given]
        while len(blocks[0]) > 1:
            halves = (
                self.to_tensor(b[start::2], t.dtype) for start in (0, 1) for b, t in zip(blocks, given, strict=True)
            )
            joined = self.combine_fn.fn(*halves)
            blocks = [each.handle.data for each in (joined if isinstance(joined, tuple) else [joined])]
        return [self.to_tensor(block.reshape(shape), each.dtype) for block, each in zip(blocks, given, strict=True)]

    @_wrap(interpreter.ReduceOps, "sum")
    def _(old: Any, self: Any, given: Any) -> Any:
        if given.dtype != tl.bfloat16:
            return old(self, given)
        # As a GPU adds them: in a tree, rounding at each level. Blocks are powers of two long.
        data = given.handle.data
        terms = _axis_first(data, self.axis)
        while len(terms) > 1:
            terms = narrow(widen(terms[0::2]) + widen(terms[1::2]))
        shape = data.sum(self.axis, keepdims=self.keep_dims).shape
        return self.to_tensor(terms.reshape(shape), tl.bfloat16)


def _axis_first(data: Array, axis: int | None) -> Array:
    return data.reshape(-1) if axis is None else np.moveaxis(data, axis, 0)


def _mend_launches(interpreter: Any, tl: Any, around_launch: Launch) -> None:
    from triton.runtime.autotuner import Autotuner

    Autotuner._bench = lambda self, *values, **keywords: [0.0] * 3  # all configurations tie, so the first is taken

    @_wrap(interpreter, "_patch_lang_tensor")
    def _(old: Any, tensor: Any, *scope: Any) -> None:
        old(tensor, *scope)
        # For range(n). Up to Triton 3.6 this is int(array), which numpy 2.4 refuses.
        tensor.__index__ = lambda self: int(self.handle.data.item())

    @_wrap(interpreter.GridExecutor, "__call__")
    def _(old: Any, self: Any, *values: Any, **keywords: Any) -> Any:
        def passed(name: str, value: Any) -> Any:
            if type(value) is not float or name in self.constexprs:
                return value
            wide = "64" in str(inspect.get_annotations(self.fn).get(name))
            stored, kind = (np.float64, tl.float64) if wide else (np.float32, tl.float32)
            return tl.tensor(interpreter.TensorHandle(np.array([value]).astype(stored), kind), kind)

        arguments = dict(zip(self.arg_names, values, strict=False)) | keywords
        with around_launch(self.fn.__name__, list(arguments.values())), np.errstate(all="ignore"):
            return old(self, **{name: passed(name, value) for name, value in arguments.items()})

    # Dynamo would trace into the interpreter, where on a GPU it sees one kernel.
    kernel, launch = interpreter.InterpretedFunction, interpreter.GridExecutor
    if hasattr(kernel, "run"):
        kernel.run = torch.compiler.disable(kernel.run)
    else:  # Triton 3.4 launches through these two
        kernel.__getitem__ = torch.compiler.disable(kernel.__getitem__)
        launch.__call__ = torch.compiler.disable(launch.__call__)


def _add_libdevice(interpreter: Any, tl: Any) -> None:
    from triton.language.extra import cuda, libdevice

    def call(function: Any, first: Any, *others: Any) -> Any:
        rest = (other.handle.data if isinstance(other, tl.tensor) else other for other in others)
        result = function(first.handle.data, *rest).astype(first.handle.data.dtype)
        if first.dtype not in (tl.float32, tl.float64):
            raise ValueError(f"libdevice takes fp32 or fp64, not {first.dtype}")
        return tl.tensor(interpreter.TensorHandle(result, first.dtype), first.type)

    for name, function in _LIBDEVICE.items():
        for module in (libdevice, cuda.libdevice):
            setattr(module, name, functools.partial(call, function))
