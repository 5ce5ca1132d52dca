"""The benchmark's work on the ranks: one call of each implementation to verify it, then timed calls in turn."""

import contextlib
import ctypes
import functools
import gc
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from conformance.engine.loading.references import Reference
from conformance.engine.scenarios import RankLog, perform
from conformance.losses import heads
from conformance.losses.bench import clocks, launches, tensors
from conformance.losses.bench.clocks import Lap
from conformance.losses.bench.model import PRODUCT_ROWS
from conformance.losses.calls.caller import Caller, Scenario
from conformance.losses.calls.invocation import Invocation
from conformance.losses.cases.case import Case
from conformance.ranks.processes.rank import Rank

LIMIT = "the limit"  # the hardware's yardstick: a read and a clone of the logits, or a head's three products


def _once(rank_caller: Caller) -> None:
    with rank_caller.rank.faults.blame_suite("making a benchmark's inputs"):
        inputs = tensors.for_the_ranks(rank_caller.case, rank_caller.inputs(), rank_caller.shard.device)
        invocation = tensors.FoldingInvocation(rank_caller.case, inputs, rank_caller.shard, guarded=False)
    rank_caller.rank.answer = lambda: RankLog([invocation.seen()])
    rank_caller.forward(invocation)
    rank_caller.backward(invocation)


VERIFY = Scenario("verify", _once, variant=0)


def verify(rank: Rank, reference: Reference, case: Case, threads: int) -> None:
    """Run one forward and backward, whose results the main process checks. This also compiles and warms up the loss."""
    torch.set_num_threads(threads)
    perform(rank, reference, case, VERIFY)


class _TimedLoss:
    """One implementation, loaded on this rank with its inputs, ready to be called repeatedly."""

    def __init__(self, rank: Rank, reference: Reference, case: Case) -> None:
        self._caller = Caller(rank, reference, case)
        self._inputs = tensors.for_the_ranks(case, self._caller.inputs(), rank.device)

    def fresh(self) -> Invocation:
        """Prepare a call with new copies of the inputs, since some losses overwrite theirs."""
        return Invocation(self._caller.case, self._inputs, self._caller.shard, guarded=False)

    def sizes(self, invocation: Invocation) -> dict[str, float]:
        """Return the size of the work that any implementation must do for this call.

        "inputs" is the bytes of the differentiable inputs. "moved" is the bytes of two reads of the logits and a write
        of their gradient. "flops" counts a fused loss's matmuls: three for a trained weight, and one for a frozen one.
        If the softmax is over a few sampled classes per token ("candidates"), only their logits count.
        """
        first, placed = next(iter(invocation.placed.values())).tensor, invocation.placed
        part = float(self._inputs.kept.float().mean())  # an ignored token need not be read
        kept = float(self._inputs.kept.sum()) * self._caller.case.problem.copies
        weights = [each for name, each in placed.items() if name in ("weight", "teacher_weight")]
        alike = [each for each in placed.values() if each.tensor.shape == first.shape]
        reads = 2 * part
        if "candidates" in placed:
            needed = placed["candidates"].tensor.shape[-1] / self._caller.case.partition.columns
            reads, kept = part * needed, kept * needed
        return {
            "inputs": sum(each.tensor.nbytes for each in placed.values() if each.leaf.requires_grad),
            "moved": sum(each.tensor.nbytes * (reads + each.leaf.requires_grad) for each in alike),
            "flops": sum(2 * kept * each.tensor.numel() * (1 + 2 * each.leaf.requires_grad) for each in weights),
        }

    def measure(self, invocation: Invocation, meter: Callable[[Callable[[], object], torch.device], Any]) -> list[Any]:
        """Return what ``meter`` measures for [forward, backward], leaving out the suite's own work between them."""
        with self._caller.declared_context():
            returned: list[Any] = []
            forward = meter(lambda: returned.append(invocation.call(self._caller.function)), self._caller.shard.device)
            invocation.receive(returned[0])
            values, upstream = zip(*invocation.roots(), strict=True)
            leaves = [placed.leaf for placed in invocation.placed.values() if placed.leaf.requires_grad]
            return [forward, meter(lambda: torch.autograd.grad(values, leaves, upstream), self._caller.shard.device)]

    def time(self, invocation: Invocation, head_start: float = 0.0) -> list[Lap]:
        return self.measure(invocation, functools.partial(clocks.lap, head_start=head_start))


def measure(rank: Rank, entries: dict[str, tuple[Reference, Case]], repeats: int, threads: int) -> dict[str, Any]:
    """Measure each implementation's sizes, peak memory, launches and times, and return them by its name.

    "seconds" has [forward, backward] for each round. On a GPU, so do "host" (the time to queue the kernels) and
    "kernels" (the time to run them). The entry ``LIMIT`` has the same times for a copy or bare products.
    """
    torch.set_num_threads(threads)
    losses = {name: _TimedLoss(rank, *entry) for name, entry in entries.items()}

    found: dict[str, Any] = {name: {"seconds": [], "host": [], "kernels": []} for name in (*losses, LIMIT)}
    first, (_, case) = next(iter(losses.values())), next(iter(entries.values()))

    def limit(head_start: float) -> list[Lap]:
        rows, *others = (placed.tensor.detach() for placed in first.fresh().placed.values())
        if not heads.of(case).is_fused:
            logits = rows.flatten()
            as_floats = logits[: len(logits) // 2 * 2].view(torch.float32)  # an fp32 sum is torch's fastest read
            return [clocks.lap(step, rank.device, head_start) for step in (as_floats.sum, logits.clone)]
        hidden = rows.flatten(0, -2)[:PRODUCT_ROWS]
        weight = others[0].reshape(-1, hidden.shape[1])
        # The fastest products need each row of the result to start aligned, at 50,257 classes too.
        logits = hidden.new_zeros(len(hidden), len(weight) + -len(weight) % 64)[:, : len(weight)]
        found[LIMIT]["flops"] = 6 * len(hidden) * weight.numel()
        products = [
            functools.partial(torch.mm, hidden, weight.T, out=logits),
            functools.partial(torch.mm, logits, weight, out=torch.zeros_like(hidden)),
            functools.partial(torch.mm, logits.T, hidden, out=torch.zeros_like(weight)),
        ]
        return [clocks.lap(product, rank.device, head_start) for product in products]

    def laps_of(name: str, head_start: float = 0.0) -> list[Lap]:
        return limit(head_start) if name == LIMIT else losses[name].time(losses[name].fresh(), head_start)

    with rank.tracer.removed(), _frozen_gc():
        for name, loss in losses.items():
            invocation = loss.fresh()
            found[name] |= loss.sizes(invocation)
            found[name]["peak"] = _peak(functools.partial(loss.time, invocation), rank.device)
            del invocation
            counts = loss.measure(loss.fresh(), launches.count)
            found[name]["launches"] = None if None in counts else sum(counts)
        order = list(found)
        for round_ in range(repeats):
            # Rotate the order, so that each round starts with a different implementation.
            for name in order[round_ % len(order) :] + order[: round_ % len(order)]:
                laps = laps_of(name)
                found[name]["seconds"].append([lap.device for lap in laps])
                if rank.device.type == "cuda":
                    found[name]["host"].append([lap.host for lap in laps])
                    found[name]["kernels"].append([lap.device for lap in laps_of(name, clocks.head_start_for(laps))])
    return found


def _peak(call: Callable[[], object], device: torch.device) -> int | None:
    """Return the peak bytes that the call adds: allocated memory on a GPU, and resident memory on a CPU.

    Returns None on a CPU where Linux's counters are not available.
    """
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    resident = None
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)  # otherwise the call could reuse freed pages, which would not count
        Path("/proc/self/clear_refs").write_text("5")
        resident = _status("VmRSS")
    call()  # even if it cannot be measured, since the other ranks make the call
    return None if resident is None else _status("VmHWM") - resident


def _status(field: str) -> int:
    """Return a memory field of ``/proc/self/status``, in bytes."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


@contextlib.contextmanager
def _frozen_gc() -> Iterator[None]:
    """Hide existing objects from the garbage collector, since a full collection takes longer than a small call."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
