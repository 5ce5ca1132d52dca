"""What the ranks do: try each implementation once under the suite's eye, then time them in turn."""

import contextlib
import ctypes
import functools
import gc
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from conformance import heads
from conformance.bench import clocks, launches, tensors
from conformance.bench.clocks import Lap
from conformance.calls import caller
from conformance.calls.caller import Caller, CallLog, Scenario
from conformance.calls.invocation import Invocation
from conformance.cases.case import Case
from conformance.loader.references import Reference
from conformance.processes.rank import Rank

LIMIT = "the limit"  # one read and one clone of the logits; for fused losses, a bare product
PRODUCT_ROWS = 4096


def _once(on: Caller) -> None:
    with on.rank.faults.ours("making a benchmark's inputs"):
        inputs = tensors.for_the_ranks(on.case, on.inputs(), on.shard.device)
        invocation = tensors.FoldingInvocation(on.case, inputs, on.shard, guarded=False)
    on.rank.answer = lambda: CallLog([invocation.seen()])
    on.forward(invocation)
    on.backward(invocation)


VERIFY = Scenario("verify", _once, variant=0)


def verify(rank: Rank, reference: Reference, case: Case, threads: int) -> None:
    """One call for the suite to judge. It also compiles and warms up."""
    torch.set_num_threads(threads)
    caller.perform(rank, reference, case, 0, VERIFY, has_dry_run=False)


class _Contender:
    def __init__(self, rank: Rank, reference: Reference, case: Case) -> None:
        self._caller = Caller(rank, caller.load(rank, reference, case), case, seed=0)
        self._inputs = tensors.for_the_ranks(case, self._caller.inputs(), rank.device)

    def fresh(self) -> Invocation:
        """New inputs for each call, since some losses overwrite them."""
        return Invocation(self._caller.case, self._inputs, self._caller.shard, guarded=False)

    def sizes(self, invocation: Invocation) -> dict[str, float]:
        """The bytes of its differentiable inputs, and the least work: two reads and a write, or three products."""
        first, placed = next(iter(invocation.placed.values())).tensor, invocation.placed
        part = float(self._inputs.kept.float().mean())  # an ignored token need not be read
        kept = float(self._inputs.kept.sum()) * self._caller.case.problem.copies
        weights = [each for name, each in placed.items() if name in ("weight", "teacher_weight")]
        alike = [each for each in placed.values() if each.tensor.shape == first.shape]
        return {
            "inputs": sum(each.tensor.nbytes for each in placed.values() if each.leaf.requires_grad),
            "moved": sum(each.tensor.nbytes * (2 * part + each.leaf.requires_grad) for each in alike),
            "flops": sum(2 * kept * each.tensor.numel() * (1 + 2 * each.leaf.requires_grad) for each in weights),
        }

    def measure(self, invocation: Invocation, gauge: Callable[[Callable[[], object], torch.device], Any]) -> list[Any]:
        """What ``gauge`` says of forward and of backward, without the suite's own work between them."""
        with self._caller.context():
            returned: list[Any] = []
            forward = gauge(lambda: returned.append(invocation.call(self._caller.function)), self._caller.shard.device)
            invocation.receive(returned[0])
            values, upstream = zip(*invocation.roots(), strict=True)
            leaves = [placed.leaf for placed in invocation.placed.values() if placed.leaf.requires_grad]
            return [forward, gauge(lambda: torch.autograd.grad(values, leaves, upstream), self._caller.shard.device)]

    def time(self, invocation: Invocation, head_start: float = 0.0) -> list[Lap]:
        return self.measure(invocation, functools.partial(clocks.lap, head_start=head_start))


def measure(rank: Rank, subjects: dict[str, tuple[Reference, Case]], repeats: int, threads: int) -> dict[str, Any]:
    """Measure each implementation's sizes, peak memory and launches, and its seconds forward and backward by round.

    Those are under "seconds", and on a GPU also under "host" and "kernels". ``LIMIT`` is timed in the same ways.
    """
    torch.set_num_threads(threads)
    contenders = {name: _Contender(rank, *subject) for name, subject in subjects.items()}

    found: dict[str, Any] = {name: {"seconds": [], "host": [], "kernels": []} for name in (*contenders, LIMIT)}
    first, (_, case) = next(iter(contenders.values())), next(iter(subjects.values()))

    def limit(head_start: float) -> list[Lap]:
        rows, *others = (placed.tensor.detach() for placed in first.fresh().placed.values())
        if not heads.of(case).is_fused:
            logits = rows.flatten()
            as_floats = logits[: len(logits) // 2 * 2].view(torch.float32)  # whose sum is torch's fastest read
            return [clocks.lap(step, rank.device, head_start) for step in (as_floats.sum, logits.clone)]
        hidden = rows.flatten(0, -2)[:PRODUCT_ROWS]
        weight = others[0].reshape(-1, hidden.shape[1])
        # The fastest products need each row of the result to start aligned, at 50,257 classes too.
        out = hidden.new_zeros(len(hidden), len(weight) + -len(weight) % 64)[:, : len(weight)]
        found[LIMIT]["flops"] = 2 * len(hidden) * weight.numel()
        return [clocks.lap(lambda: torch.mm(hidden, weight.T, out=out), rank.device, head_start)]

    def laps_of(name: str, head_start: float = 0.0) -> list[Lap]:
        return limit(head_start) if name == LIMIT else contenders[name].time(contenders[name].fresh(), head_start)

    with rank.tracer.removed(), _no_collection():
        for name, contender in contenders.items():
            invocation = contender.fresh()
            found[name] |= contender.sizes(invocation)
            found[name]["peak"] = _peak(functools.partial(contender.time, invocation), rank.device)
            del invocation
            counts = contender.measure(contender.fresh(), launches.count)
            found[name]["launches"] = None if None in counts else sum(counts)
        order = list(found)
        for round_ in range(repeats):
            # Each round starts with another one, so that none always follows the same neighbour.
            for name in order[round_ % len(order) :] + order[: round_ % len(order)]:
                laps = laps_of(name)
                found[name]["seconds"].append([lap.device for lap in laps])
                if rank.device.type == "cuda":
                    found[name]["host"].append([lap.host for lap in laps])
                    found[name]["kernels"].append([lap.device for lap in laps_of(name, clocks.head_start_for(laps))])
    return found


def _peak(call: Callable[[], object], device: torch.device) -> int | None:
    """The most memory that the call adds: allocated on a GPU, and resident on a CPU under Linux."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    resident = None
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be used again unseen
        Path("/proc/self/clear_refs").write_text("5")
        resident = _status("VmRSS")
    call()  # even if it cannot be measured, since the other ranks make the call
    return None if resident is None else _status("VmHWM") - resident


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """A full collection takes longer than a small call. Freezing what exists keeps them short."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
