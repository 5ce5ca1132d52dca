"""``--logits``: cases from a user's own tensors. Reading a file never runs code from it."""

import contextlib
import functools
import os
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeGuard

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from conformance.core.declaration import DTYPES
from conformance.core.errors import UsageError
from conformance.losses.cases.case import Case
from conformance.losses.cases.patterns import Array
from conformance.losses.cases.problem import Family, FileBlock, edition, family

MAX_BYTES = 2**30
BLOCK_ELEMENTS = 2**22  # per case, which limits the oracle's memory
IGNORE_INDEX = -100
TARGET_KEYS = ("target", "targets", "labels")


def families(path: str) -> Iterator[Family]:
    """Yield a test case for each block of the file's tokens, to run in the file's dtype, in fp32 and in bf16."""
    logits, target = load(path)
    file_dtype = next(short for short, long in DTYPES.items() if logits.dtype == getattr(torch, long))
    dtypes = " ".join(dict.fromkeys([file_dtype, "fp32", "bf16"]))
    count, classes = logits.shape
    block_rows = max(1, BLOCK_ELEMENTS // classes)
    for start in range(0, count, block_rows):
        stop = min(start + block_rows, count)
        block = FileBlock(os.path.abspath(path), start, stop, int((target[start:stop] == IGNORE_INDEX).sum()))
        name = f"file_{start}" if start else "file"
        sizes: dict[str, Any] = {"tokens": (stop - start, 1), "classes": classes}
        yield from edition(1, family(name, dtypes, dtypes, dtypes, file=block, **sizes), slow_network=False)


def describe(path: str) -> str:
    """Say what was read from the file, for a report."""
    logits, target = load(path)
    dtype, ignored = str(logits.dtype).removeprefix("torch."), int((target == IGNORE_INDEX).sum())
    tokens, classes = logits.shape
    return f"the logits file has {tokens:,} tokens, {ignored:,} of them ignored, and {classes:,} classes in {dtype}"


def read(case: Case) -> tuple[Array, Array]:
    """Return the case's ``[tokens, classes]`` logits in fp64 and its ``[tokens]`` targets.

    Rows repeat if equal token shards need more than the block has. If the case ignores no tokens, each target of -100
    is replaced by the row's likeliest class.
    """
    block = case.problem.file
    assert block is not None
    logits, target = load(block.path)
    index = torch.from_numpy(np.resize(np.arange(block.start, block.stop), case.partition.count))
    rows, ids = logits[index].double().numpy(), target[index].numpy()
    return rows, ids if case.problem.ignored else np.where(ids == IGNORE_INDEX, rows.argmax(1), ids)


def load(path: str) -> tuple[Tensor, Tensor]:
    """Return the file's ``logits[N, V]`` and ``target[N]``, or raise a ``UsageError`` that says what is wrong."""
    status = os.stat(path)
    try:
        return _load(os.path.abspath(path), status.st_mtime_ns, status.st_size)
    except UsageError as error:
        raise UsageError(f"the logits file {path} {error}") from None


@functools.lru_cache(maxsize=1)
def _load(path: str, modified: int, size: int) -> tuple[Tensor, Tensor]:
    """Read and validate the file. ``modified`` is part of the cache key, so that a changed file is read again."""
    try:
        content = _unpack(path, size)
    except UsageError:
        raise
    except Exception as error:  # the readers raise a dozen types between them
        raise UsageError(
            f"is cut short or damaged: its {size:,} bytes are not a whole {os.path.splitext(path)[1]} file. Save or "
            "copy it again"
        ) from error
    return _validate(*(_tensor(name, value) for name, value in zip(("logits", "target"), _pair(content), strict=True)))


def _unpack(path: str, size: int) -> object:
    extension = os.path.splitext(path)[1].lower()
    if extension not in (".pt", ".pth", ".bin", ".npz", ".safetensors"):
        raise UsageError("must be a .pt, .safetensors or .npz file")
    _check_size(size)
    if extension == ".safetensors":
        return load_file(path)
    zipped = zipfile.is_zipfile(path)
    if zipped:
        with zipfile.ZipFile(path) as archive:
            _check_size(sum(member.file_size for member in archive.infolist()))
    if extension != ".npz":
        return _torch_load(path, zipped)
    if not zipped:
        raise UsageError("is cut short, or is not an .npz archive")
    with np.load(path, allow_pickle=False) as arrays:
        if list(arrays) == ["arr_0", "arr_1"]:
            return arrays["arr_0"], arrays["arr_1"]
        return {key: arrays[key] if key in ("logits", *TARGET_KEYS) else None for key in arrays}


class _AsDict:
    """Stands in for a class that a file names, such as a model's output or a named tuple, so that none is imported."""

    def __new__(cls, *fields: object) -> Any:
        return OrderedDict(enumerate(fields))


def _torch_load(path: str, zipped: bool) -> object:
    """Read what ``torch.save`` wrote. An object of any class but torch's and numpy's arrays becomes a dict."""
    numbers = {type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]}
    allowed: list[Any] = [np.ndarray, np.dtype, np.empty(0).__reduce__()[0], np.float64().__reduce__()[0], *numbers]
    already = torch.serialization.get_safe_globals()  # the caller's, which leaving the block would take away
    try:
        with torch.serialization.safe_globals([name for name in allowed if name not in already]):
            others = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else []
            with torch.serialization.safe_globals([(_AsDict, name) for name in others]):
                return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UsageError(
            "was written by pickle itself or with a pickle_protocol above 2, holds a numpy array of objects, or is "
            "damaged. Save just the tensors, with torch.save({'logits': logits, 'target': target}, path)"
        ) from error


def _pair(content: object) -> tuple[object, object]:
    """Extract ``(logits, target)`` from a dict or a pair. The logits may be nested inside a model's output."""
    if isinstance(content, OrderedDict):  # torch.load has put an object's attributes beside its items
        content = vars(content) | content
    if isinstance(content, Mapping) and list(content) == [0, 1]:  # the fields of a named tuple
        content = list(content.values())
    if isinstance(content, tuple | list):
        if len(content) == 2 and _looks_swapped(*content):  # as a named tuple's fields may be
            content = content[::-1]
        if len(content) != 2:
            raise UsageError(f"holds a {type(content).__name__} of {len(content)}, not the pair (logits, target)")
        logits, target = content
    elif isinstance(content, Mapping):
        inner = [value for value in content.values() if isinstance(value, Mapping) and "logits" in value]
        if "logits" not in content and len(inner) != 1:
            _missing("'logits'", content)
        logits = content["logits"] if "logits" in content else inner[0]
        named = [key for key in TARGET_KEYS if content.get(key) is not None]
        target = content[named[0]] if named else _missing(" or ".join(map(repr, TARGET_KEYS)), content)
    else:
        kind = "tensor" if isinstance(content, Tensor) else type(content).__name__
        raise UsageError(f"must hold a dict with the keys 'logits' and 'target', or that pair, not a {kind}")
    return logits.get("logits") if isinstance(logits, Mapping) else logits, target


def _looks_swapped(first: object, second: object) -> bool:
    return isinstance(first, Tensor) and isinstance(second, Tensor) and first.shape == second.shape[:-1]


def _missing(key: str, content: Mapping[object, object]) -> NoReturn:
    names = [repr(name) for name in content if isinstance(name, str)]
    raise UsageError(f"has no key {key}; it has {', '.join(names) or 'none'}")


def _is_dense(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta


def _tensor(name: str, value: object) -> Tensor:
    if isinstance(value, list | tuple) and value and all(map(_is_dense, value)):
        value = _joined(name, value)
    elif isinstance(value, list):
        with contextlib.suppress(ValueError, TypeError):
            value = np.array(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.from_numpy(value.astype(value.dtype.newbyteorder("=")))
    if not _is_dense(value):
        raise UsageError(f"must hold a dense tensor as the {name}")
    return value.detach()


def _joined(name: str, parts: Sequence[Tensor]) -> Tensor:
    """Join a list of batches or sequences: along a new first axis, or as flat tokens if their lengths differ."""
    _check_size(sum(part.numel() * part.element_size() for part in parts))
    if len({part.shape for part in parts}) == 1:
        return torch.stack(list(parts))
    if name == "logits" and len({part.shape[-1:] for part in parts}) > 1:
        raise UsageError("has a list of logits that differ in their number of classes")
    return torch.cat([part.reshape(-1, *part.shape[-1:] if name == "logits" else ()) for part in parts])


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise UsageError(f"is too big: {size / 2**30:.1f} GiB of data, and the limit is 1 GiB. Save fewer tokens")


def _validate(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Check dtypes, shapes and values, and return the tensors as ``logits[N, V]`` and int64 ``target[N]``."""
    _check_size(logits.numel() * logits.element_size())  # a view can be far larger than its storage
    if str(logits.dtype).removeprefix("torch.") not in DTYPES.values():
        raise UsageError(f"has logits of dtype {logits.dtype}; they must be fp16, bf16, fp32 or fp64")
    if target.is_complex() or target.dtype == torch.bool:
        raise UsageError(f"has a target of dtype {target.dtype}; it must hold class ids")
    if logits.ndim == 0 or logits.shape[:-1] != target.shape:
        raise UsageError(
            f"has logits of shape {list(logits.shape)} and a target of shape {list(target.shape)}; "
            "they must be [..., classes] and [...]"
        )
    if logits.numel() == 0:
        raise UsageError(f"has no logits: their shape is {list(logits.shape)}")
    non_integers = target[~target.isfinite() | (target != target.round())]
    if len(non_integers):
        raise UsageError(f"has the target {float(non_integers[0]):g}, which is no whole number; it must hold class ids")
    if target.is_floating_point() and target.numel() and target.max() > 2 / torch.finfo(target.dtype).eps:
        raise UsageError(f"has a target of dtype {target.dtype}, which cannot hold class ids that large exactly")
    logits, target = logits.reshape(-1, logits.shape[-1]), target.reshape(-1).long()
    kept, classes = target != IGNORE_INDEX, logits.shape[1]
    if not kept.any():
        raise UsageError(f"has only ignored targets ({IGNORE_INDEX}), so there is nothing to check")
    bad = target[kept & ((target < 0) | (target >= classes))]
    if len(bad):
        raise UsageError(f"has the class id {int(bad[0])}, which is out of range for {classes:,} classes")
    picked = logits.gather(1, target.clamp(min=0)[:, None])[:, 0]
    unusable = ~logits.amax(1).isfinite()
    rows = (kept & (unusable | ~picked.isfinite())).nonzero()
    if len(rows):
        raise UsageError(f"has no finite loss at token {int(rows[0])}: it holds NaN or +inf, or -inf at its target")
    # Padding often holds NaN. The table has cases of its own for that, so here such a row becomes zeros.
    return logits.masked_fill(unusable[:, None], 0) if unusable.any() else logits, target
