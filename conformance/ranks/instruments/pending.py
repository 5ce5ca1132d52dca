"""Collectives that have been started and not yet waited for."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from conformance.core import torch_internals
from conformance.ranks.instruments import collectives, frames

_WAYS_TO_WAIT = ("wait", "synchronize", "get_future", "get_future_result", "block_current_stream", "is_completed")


class Pending:
    """A record of one rank's asynchronous collectives, from their start until they are waited for."""

    def __init__(self) -> None:
        self._works: dict[dist.Work, str] = {}  # each with the line that started it
        self._deliveries: dict[dist.Work, Callable[[], None]] = {}
        self._results: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # of functional collectives

    def hooks(self) -> list[contextlib.AbstractContextManager[None]]:
        """Return the context managers that patch torch's ways of waiting, so that each wait is recorded here."""
        names = (name for name in _WAYS_TO_WAIT if hasattr(dist.Work, name))
        return [
            *(torch_internals.replaced(dist.Work, name, self._recording_wait) for name in names),
            torch_internals.intercepted("_c10d_functional", ["wait_tensor", "wait_tensors"], self._wait_tensor),
            torch_internals.on_lazy_wait(self._mark_waited),
        ]

    def started(self, work: dist.Work) -> None:
        self._works[work] = frames.caller()

    def started_functional(self, results: Any) -> None:
        """Record the result tensors of a functional collective, each of which must be waited for."""
        for storage in map(torch_internals.storage_of, collectives.tensors_in(results)):
            if storage is not None:
                self._results[storage] = frames.caller()

    def deliver_on_wait(self, work: dist.Work, deliver: Callable[[], None]) -> None:
        self._deliveries[work] = deliver

    def hold_back(self, work: dist.Work, written: list[Tensor], before: list[Tensor]) -> None:
        """Simulate a slow network: the ``written`` tensors keep their values ``before`` until ``work`` is awaited."""
        work.wait()
        results = [tensor.data.clone() for tensor in written]
        _overwrite(written, before)
        self.deliver_on_wait(work, lambda: _overwrite(written, results))

    def abandoned(self, functional: bool = True) -> list[str]:
        """Return the "file:line" that started each collective which was never waited for, and clear the record.

        With ``functional=False``, leave out the collectives of ``torch.distributed._functional_collectives``.
        """
        lines = [*self._works.values(), *(self._results.values() if functional else ())]
        for table in (self._works, self._deliveries, self._results):
            table.clear()
        return lines

    def _recording_wait(self, method: Any) -> Any:
        def call(work: dist.Work, *values: Any, **keywords: Any) -> Any:
            result = method(work, *values, **keywords)
            if result is not False:  # as `is_completed` may say
                self._works.pop(work, None)
                if deliver := self._deliveries.pop(work, None):
                    deliver()
            return result

        return call

    def _wait_tensor(self, op: Any, arguments: torch_internals.Arguments, proceed: Any) -> Any:
        for tensor in collectives.tensors_in(list(arguments.values())):
            self._mark_waited(tensor)
        return proceed()

    def _mark_waited(self, tensor: Tensor) -> None:
        if (storage := torch_internals.storage_of(tensor)) is not None:
            self._results.pop(storage, None)


def _overwrite(tensors: list[Tensor], values: list[Tensor]) -> None:
    with torch_internals.unobserved():
        for tensor, value in zip(tensors, values, strict=True):
            tensor.data.copy_(value)
