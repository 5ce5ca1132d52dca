"""Tensors on disk: a safetensors file for each, named by a digest of its values.

So a frozen weight, or one that several ranks or runs share, is written once, and equal tensors need not be read to be
compared. The format is written here by hand because the script's environment may lack safetensors and numpy.
"""

import ctypes
import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from .plan import write_whole

FOLDER = "tensors"
DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
}
_WIDTH = 509  # of a digest's table, in 8-byte words; a prime, so that it does not line up with the tensor's own rows
_HASHED_WHOLE = 2**16  # bytes
_WRITERS, _WORTH_THREADS = 4, 2**20  # threads, and bytes


def digest(tensor: Tensor) -> str:
    """Return a digest of a tensor's dtype, shape and bits.

    To hash every byte would take longer than a training step. So a large tensor's bits are laid out as a table, and
    the sums of its rows and of its columns are hashed.
    """
    data = tensor.contiguous().reshape(-1).view(torch.uint8)
    hashed = hashlib.blake2b(f"{DTYPES[tensor.dtype]} {list(tensor.shape)}".encode(), digest_size=12)
    summed = len(data) - len(data) % (8 * _WIDTH) if len(data) > _HASHED_WHOLE else 0
    parts = [data[summed:].cpu()]
    if summed:
        aligned = data.clone() if data.storage_offset() % 8 else data
        table = aligned[:summed].view(torch.int64).view(-1, _WIDTH)
        parts += [table.sum(dim).cpu() for dim in (0, 1)]
    for part in parts:
        hashed.update(_memory(part))
    return hashed.hexdigest()


class Store:
    """The tensors of one run. Those that it has in common with the run that it follows stay in that run's folder."""

    def __init__(self, folder: str | Path, followed: str | Path | None = None) -> None:
        self._folders = [os.path.join(each, FOLDER) for each in (folder, followed) if each]
        self._paths: dict[str, str] = {}  # of the tensors that are known to be there

    def save(self, tensor: Tensor) -> str:
        """Write the tensor unless it is there already, and return its digest."""
        name = digest(tensor)
        if not self._find(name):
            self._write(name, tensor.contiguous().cpu())
        return name

    def save_all(self, tensors: list[Tensor]) -> list[str]:
        """Save several tensors at once, since most of the time goes into the kernel's copying on one core."""
        names = [digest(tensor) for tensor in tensors]
        new = {name: tensor for name, tensor in zip(names, tensors, strict=True) if not self._find(name)}
        is_large = sum(tensor.nbytes for tensor in new.values()) > _WORTH_THREADS
        with ThreadPoolExecutor(_WRITERS) as pool:  # a GPU's tensors are copied here, on the caller's stream
            list((pool.map if is_large else map)(self._write, new, (one.contiguous().cpu() for one in new.values())))
        return names

    def _write(self, name: str, values: Tensor) -> None:
        entry = {"dtype": DTYPES[values.dtype], "shape": list(values.shape), "data_offsets": [0, values.nbytes]}
        header = json.dumps({"values": entry}).encode()
        header += b" " * (-len(header) % 8)
        path = self._path(self._folders[0], name)
        write_whole(path, len(header).to_bytes(8, "little"), header, _memory(values))
        self._paths[name] = path

    def load(self, name: str) -> Tensor:
        """Map a tensor into memory. Only the part that is then used is read, and changes do not reach the file."""
        path = self._find(name) or self._path(self._folders[0], name)
        data = torch.from_file(path, shared=False, size=os.path.getsize(path), dtype=torch.uint8, device="cpu")
        start = 8 + int.from_bytes(_memory(data[:8]), "little")
        entry = json.loads(bytes(_memory(data[8:start])))["values"]
        dtype = {word: dtype for dtype, word in DTYPES.items()}[entry["dtype"]]
        return data[start:].view(dtype).view(entry["shape"])

    def _find(self, name: str) -> str | None:
        paths = (self._path(folder, name) for folder in self._folders)
        if name not in self._paths and (path := next(filter(os.path.exists, paths), None)):
            self._paths[name] = path
        return self._paths.get(name)

    @staticmethod
    def _path(folder: str, name: str) -> str:
        return f"{folder}{os.sep}{name}.safetensors"


def _memory(tensor: Tensor) -> memoryview:
    """Return the bytes of a contiguous CPU tensor, without a copy. They last as long as the tensor's storage."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()) if tensor.nbytes else b"")
