"""``--logits``: cases from a user's own tensors. Reading a file never runs code from it."""

import functools
import os
import pickle
import zipfile
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from conformance.cases.case import Case
from conformance.cases.patterns import Array
from conformance.cases.problem import Family, FileBlock, family
from conformance.declaration import DTYPES
from conformance.errors import UsageError

MAX_BYTES = 2**30
BLOCK_ELEMENTS = 2**22  # per case, which bounds the oracle's memory
IGNORE_INDEX = -100


def families(path: str) -> Iterator[Family]:
    """One family for each block of rows: in the file's dtype, and in the two that training mostly uses."""
    logits, target = load(path)
    own = next(short for short, long in DTYPES.items() if logits.dtype == getattr(torch, long))
    dtypes = " ".join(dict.fromkeys([own, "fp32", "bf16"]))
    count, classes = logits.shape
    step = max(1, BLOCK_ELEMENTS // classes)
    for start in range(0, count, step):
        stop = min(start + step, count)
        block = FileBlock(os.path.abspath(path), start, stop, int((target[start:stop] == IGNORE_INDEX).sum()))
        name = f"file_{start}" if start else "file"
        yield family(name, dtypes, dtypes, dtypes, file=block, tokens=(stop - start, 1), classes=classes, edition=1)


def read(case: Case) -> tuple[Array, Array]:
    """The case's rows and targets. Rows repeat where even token shards need a few more."""
    block = case.problem.file
    assert block is not None
    logits, target = load(block.path)
    index = torch.from_numpy(np.resize(np.arange(block.start, block.stop), case.partition.count))
    rows, ids = logits[index].double().numpy(), target[index].numpy()
    return rows, ids if case.problem.ignored else np.where(ids == IGNORE_INDEX, rows.argmax(1), ids)


def load(path: str) -> tuple[Tensor, Tensor]:
    """``logits[N, V]`` and ``target[N]``, or an error that says what is wrong with the file."""
    status = os.stat(path)
    try:
        return _load(os.path.abspath(path), status.st_mtime_ns, status.st_size)
    except UsageError as error:
        raise UsageError(f"the logits file {path} {error}") from None


@functools.lru_cache(maxsize=1)
def _load(path: str, modified: int, size: int) -> tuple[Tensor, Tensor]:
    try:
        content = _unpack(path, size)
    except UsageError:
        raise
    except pickle.UnpicklingError:
        raise UsageError("is damaged, or holds objects other than tensors, which are never loaded") from None
    except Exception as error:  # the two readers raise a dozen types between them
        reason = (str(error).splitlines() or [type(error).__name__])[0]
        raise UsageError(f"cannot be read, and may be cut short or damaged: {reason}") from None
    if not isinstance(content, Mapping):
        raise UsageError(f"must hold a dict with the keys 'logits' and 'target', not a {type(content).__name__}")
    for key in ("logits", "target"):
        if key not in content:
            raise UsageError(f"has no key {key!r}; it has {', '.join(map(repr, content)) or 'none'}")
        if not isinstance(content[key], Tensor) or content[key].layout != torch.strided or content[key].is_meta:
            raise UsageError(f"must hold a dense tensor under {key!r}")
    return _validate(content["logits"].detach(), content["target"].detach())


def _unpack(path: str, size: int) -> object:
    extension = os.path.splitext(path)[1].lower()
    if extension not in (".pt", ".pth", ".npz"):
        raise UsageError("must be a .pt or an .npz file")
    _check_size(size)
    zipped = zipfile.is_zipfile(path)
    if zipped:
        with zipfile.ZipFile(path) as archive:
            _check_size(sum(member.file_size for member in archive.infolist()))
    if extension != ".npz":
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    if not zipped:
        raise UsageError("is cut short, or is not an .npz archive")
    with np.load(path, allow_pickle=False) as arrays:
        wanted = {key: arrays[key] for key in ("logits", "target") if key in arrays}
        native = {key: array.astype(array.dtype.newbyteorder("=")) for key, array in wanted.items()}
        return dict.fromkeys(arrays) | {key: torch.from_numpy(array) for key, array in native.items()}


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise UsageError(f"is too big: {size / 2**30:.1f} GiB of data, and the limit is 1 GiB. Save fewer tokens")


def _validate(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    _check_size(logits.numel() * logits.element_size())  # a view can be far larger than its storage
    if str(logits.dtype).removeprefix("torch.") not in DTYPES.values():
        raise UsageError(f"has logits of dtype {logits.dtype}; they must be fp16, bf16, fp32 or fp64")
    if target.is_floating_point() or target.is_complex() or target.dtype == torch.bool:
        raise UsageError(f"has a target of dtype {target.dtype}; it must hold integer class ids")
    if logits.ndim == 0 or logits.shape[:-1] != target.shape:
        raise UsageError(
            f"has logits of shape {list(logits.shape)} and a target of shape {list(target.shape)}; "
            "they must be [..., classes] and [...]"
        )
    if logits.numel() == 0:
        raise UsageError(f"has no logits: their shape is {list(logits.shape)}")
    logits, target = logits.reshape(-1, logits.shape[-1]), target.reshape(-1).long()
    kept, classes = target != IGNORE_INDEX, logits.shape[1]
    if not kept.any():
        raise UsageError(f"has only ignored targets ({IGNORE_INDEX}), so there is nothing to check")
    if len(bad := target[kept & ((target < 0) | (target >= classes))]):
        raise UsageError(f"has the class id {int(bad[0])}, which is out of range for {classes:,} classes")
    picked = logits.gather(1, target.clamp(min=0)[:, None])[:, 0]
    if len(rows := (~logits.amax(1).isfinite() | kept & ~picked.isfinite()).nonzero()):
        raise UsageError(f"has no finite loss at token {int(rows[0])}: it holds NaN or +inf, or -inf at its target")
    return logits, target
