"""The base class of the objects that run a test case of a loss or a training step on the ranks, and judge it."""

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic

import torch

from conformance.core.declaration import D
from conformance.core.settings import Settings
from conformance.engine.finding import Finding
from conformance.engine.loading.resolving import Implementation
from conformance.engine.observer import Observer
from conformance.engine.problems import C
from conformance.ranks.instruments.observation import Outcome
from conformance.ranks.processes.placement import HardwareMissing, Placement

TOO_LARGE_TO_INTERPRET = "the case is too large for Triton's interpreter"
_torch_settings = threading.RLock()


@dataclass(frozen=True)
class Examined:
    """All that was learnt from one case, from which the engine builds its entry in the report."""

    findings: Mapping[str, Finding]  # by the name of the check
    outcomes: Sequence[Outcome] = ()  # of the scenarios that ran
    main: Outcome | None = None  # the one whose collectives the report counts
    features: frozenset[str] = frozenset()  # the words in the declaration's `supports` that the case used
    notes: tuple[str, ...] = ()
    report_fields: Mapping[str, Any] = field(
        default_factory=dict
    )  # for fields of `CaseRun` that only a loss or a step has


class Examiner(ABC, Generic[D, C]):
    """Runs the cases of one implementation on the ranks, and has the checks judge what the ranks saw."""

    phases: ClassVar[tuple[str, ...]]  # by which the report counts collectives, such as "forward" and "backward"

    def __init__(self, implementation: Implementation[D], observer: Observer, settings: Settings) -> None:
        self.implementation, self.observer, self.settings = implementation, observer, settings

    def place(self, case: C, may_assert: bool = False) -> Placement:
        """Choose the case's back end and devices, or raise ``HardwareMissing`` if this machine cannot run it."""
        where = self.observer.host.place(case.grouping.world, self.implementation.declaration.devices, may_assert)
        is_long = case.problem.long_skips_interpreter and case.token_count > 2048
        if is_long and self.implementation.is_interpreted(on_cpu=not where.gpus):
            raise HardwareMissing(TOO_LARGE_TO_INTERPRET)
        return where

    @abstractmethod
    def observe(self, case: C, seed: int, where: Placement) -> Callable[[], Examined]:
        """Run the case on the ranks, and return a function that judges it, perhaps while the ranks run the next."""

    def close(self, gently: bool) -> None:
        """End any processes that the examiner has started itself."""


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Run the block with one thread, fp32 and the CPU as defaults, and neither autocast nor inference mode.

    The user's settings must not affect the reference, and extra threads would compete with the ranks for cores.
    """
    with _torch_settings:  # these settings are process-wide, and several runs may share the process
        threads, dtype = torch.get_num_threads(), torch.get_default_dtype()
        torch.set_num_threads(1)
        torch.set_default_dtype(torch.float32)
        on_cpu = contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
        try:
            with torch.inference_mode(False), torch.autocast("cpu", enabled=False), on_cpu:
                yield
        finally:
            torch.set_num_threads(threads)
            torch.set_default_dtype(dtype)
