"""Messages between the suite's main process and its ranks."""

import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True)
class Start:
    """The first message to a new rank: how to join the default process group."""

    rank: int
    world: int
    backend: str
    device: str
    directory: str


@dataclass(frozen=True)
class Task:
    """A request to call ``function(rank, *arguments)`` and send back the result. The function must be importable.

    A process started by ``child.run`` is not a rank, and calls ``function(*arguments)``.
    """

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    traced: bool = True  # whether collectives are announced; if not, ranks may wait unseen for one that has raised


class _Pickler(pickle.Pickler):
    """A pickler that sends tensors as bytes: torch's own pickling is slow, and multiprocessing's shares memory."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor):
            flat = obj.new_empty(obj.numel()).copy_(obj.reshape(-1))
            return _tensor, (flat.view(torch.uint8).numpy(), obj.dtype, tuple(obj.shape))
        return NotImplemented


def _tensor(data: np.ndarray[Any, Any], dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(data).view(dtype).view(shape) if data.size else torch.empty(shape, dtype=dtype)


def send(channel: Connection, message: object) -> None:
    buffer = io.BytesIO()
    _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(message)
    channel.send_bytes(buffer.getvalue())


def receive(channel: Connection) -> Any:
    return pickle.loads(channel.recv_bytes())
