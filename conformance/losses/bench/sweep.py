"""The benchmark's sweep: chooses the implementations for each workload, verifies them, and times them."""

import functools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from conformance.core.errors import UsageError
from conformance.core.ids import Grouping
from conformance.core.settings import Settings
from conformance.engine.examiner import plain_torch
from conformance.engine.failures import unfinished
from conformance.engine.loading.resolving import Implementation
from conformance.engine.problems import Unsupported
from conformance.losses.bench import measuring, tensors, workload
from conformance.losses.bench.model import Row, Timing, Work
from conformance.losses.cases.case import Case
from conformance.losses.checks import CHECKS
from conformance.losses.declaration import Adapter
from conformance.losses.heads import HEADS
from conformance.losses.judge.evidence import Evidence
from conformance.ranks.instruments.observation import Outcome
from conformance.ranks.processes import placement, wire
from conformance.ranks.processes.local import LocalPool
from conformance.ranks.processes.placement import HardwareMissing, Placement


@dataclass(frozen=True)
class Entrant:
    """An implementation in the benchmark. A ``peer`` was added for comparison, rather than named by the user."""

    implementation: Implementation[Adapter]
    peer: bool
    computes: str  # see ``workload.computes``

    @property
    def fused(self) -> bool:
        return HEADS[self.implementation.declaration.head].is_fused


class Sweep:
    """A benchmark run. It reuses its ranks until their number, back end or GPUs change, or a call fails."""

    def __init__(self, everyone: list[Entrant], settings: Settings, repeats: int, threads: int) -> None:
        placement.check_available(settings)
        self._everyone, self._settings, self._repeats, self._threads = everyone, settings, repeats, threads
        self._pool: LocalPool | None = None
        self._where: Placement | None = None

    def run(self, works: Sequence[Work]) -> Iterator[list[Row]]:
        """Yield the rows of each workload in turn. Workloads with a width go to the fused linear losses only."""
        try:
            for work in works:
                yield self._rows(work)
        finally:
            self._drop_pool()

    def _rows(self, work: Work) -> list[Row]:
        """Verify each entrant on one workload, time those that are right, and return a row for each entrant."""
        try:
            backend, gpus = placement.choose(work.world_size, self._settings, {"cpu", "cuda"})
        except HardwareMissing as reason:
            raise UsageError(f"cannot measure {work}: {reason}") from None
        where = Placement(backend, work.world_size, gpus)
        rows, verified, known = {}, {}, list[Evidence]()
        for entrant in self._everyone:
            if (entrant.fused, entrant.computes) != (bool(work.width), work.computes):
                continue
            each = entrant.implementation
            row = Row(each.name, work, "measured", peer=entrant.peer, backend=backend, device=where.device_type)
            try:
                case = self._case(work, entrant, where)
            except Unsupported as reason:
                rows[each.name] = replace(row, status="unsupported", message=str(reason))
                continue
            outcome = self._ask(where, measuring.verify, each.reference, case, self._threads)
            if message := _fault(case, outcome, known):
                rows[each.name] = replace(row, status="wrong" if outcome.finished else "failed", message=message)
                continue
            rows[each.name] = replace(
                row, collectives={"count": outcome.traffic.counts, "bytes": outcome.traffic.bytes}
            )
            verified[each.name] = each.reference, case
        if verified:
            outcome = self._ask(
                where, measuring.measure, verified, self._repeats, self._threads, calls=len(verified) * self._repeats
            )
            if not outcome.finished:
                raise UsageError(f"measuring {work} failed: {unfinished(outcome).message}")
            ranks = [seen.payload for seen in outcome.observations.values()]
            rows |= {name: _measured(rows[name], ranks) for name in verified}
        return list(rows.values())

    def _case(self, work: Work, entrant: Entrant, where: Placement) -> Case:
        adapter = entrant.implementation.declaration
        if where.device_type not in adapter.devices:
            raise Unsupported(f"does not run on {where.device_type}")
        if entrant.implementation.is_interpreted(on_cpu=not where.gpus):
            raise Unsupported("it runs in Triton's interpreter here, so its timing would be meaningless")
        return workload.case_for(work, adapter)

    def _ask(self, where: Placement, function: Any, *arguments: Any, calls: int = 1) -> Outcome:
        """Run ``function`` on every rank, starting ranks if needed. The time limit grows with ``calls``."""
        if self._pool is None or where != self._where:
            self._drop_pool()
            environment: dict[str, str] = {}
            for each in (entrant.implementation for entrant in self._everyone):
                if not each.is_interpreted(on_cpu=not where.gpus):  # or all would run in the interpreter
                    environment |= {**each.env, **each.declaration.env}
            self._pool, self._where = LocalPool(where, environment), where
        outcome = self._pool.run(
            wire.Task(function, arguments), Grouping(where.world, where.world), self._settings.timeout * (calls + 4)
        )
        if not outcome.finished:
            self._drop_pool()
        return outcome

    def _drop_pool(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.close(gently=False)


def _fault(case: Case, outcome: Outcome, known: list[Evidence]) -> str | None:
    """Return the first line of the failure if the call did not finish or was wrong, and otherwise None.

    ``known`` caches the fp64 references, since several entrants may share one case. It is updated in place.
    """
    if not outcome.finished:
        return unfinished(outcome).message.splitlines()[0]
    with plain_torch():
        fresh = Evidence(case, {}, source=functools.partial(tensors.for_the_reference, case))
        evidence = next((each for each in known if each.case == case), fresh)
        evidence = evidence.with_outcomes({measuring.VERIFY: outcome})
        known[:] = [*(each for each in known if each.case != case), evidence]
        for finding in (CHECKS[name].judge(evidence) for name in ("loss", "gradient")):
            if finding and finding.status == "failed":
                return finding.message.splitlines()[0]
    return None


def _measured(row: Row, ranks: list[dict[str, Any]]) -> Row:
    """Return ``row`` with its times, memory and rates filled in from each rank's measurements."""

    def timing(name: str, clock: str, parts: slice = slice(None)) -> Timing:
        rounds = zip(*(rank[name][clock] for rank in ranks), strict=True)
        samples = [1e3 * max(sum(seconds[parts]) for seconds in each) for each in rounds]
        low, median, high = statistics.quantiles(samples * (2 if len(samples) == 1 else 1), n=4, method="inclusive")
        return Timing(median, low, high)

    def largest(key: str) -> Any:
        return max(rank[name][key] for rank in ranks)

    def rates(clock: str) -> tuple[float, float]:
        """Return the FLOP/s of a fused loss and of bare products, or the bytes/s of another loss and of a clone."""
        if row.work.width:  # a fused loss is limited by its matmuls, not by memory
            own, limit, parts = largest("flops"), ranks[0][measuring.LIMIT]["flops"], slice(None)
        else:
            own, limit, parts = largest("moved"), 2 * largest("inputs"), slice(1, 2)  # the clone, without the read
        return 1e3 * own / timing(name, clock).median, 1e3 * limit / timing(measuring.LIMIT, clock, parts).median

    name = row.implementation
    row = replace(
        row,
        forward=timing(name, "seconds", slice(1)),
        backward=timing(name, "seconds", slice(1, 2)),
        total=timing(name, "seconds"),
        input_bytes=largest("inputs"),
        launches=ranks[0][name]["launches"],
    )
    if ranks[0][name]["peak"] is not None:
        extra = max(rank[name]["peak"] - rank[name]["inputs"] for rank in ranks)
        row = replace(row, peak_bytes=largest("peak"), extra_bytes=max(0, extra))
    in_kernels: tuple[float | None, float | None] = None, None
    if ranks[0][name]["kernels"]:
        row, in_kernels = replace(row, kernels=timing(name, "kernels"), host=timing(name, "host")), rates("kernels")
    own, limit = rates("seconds")
    row = replace(row, limit=timing(measuring.LIMIT, "seconds"))
    if row.work.width:
        row = replace(row, kernel_flops_per_second=in_kernels[0], kernel_product_flops_per_second=in_kernels[1])
        return replace(row, flops_per_second=own, product_flops_per_second=limit)
    row = replace(row, kernel_bytes_per_second=in_kernels[0], kernel_copy_bytes_per_second=in_kernels[1])
    return replace(row, bytes_per_second=own, copy_bytes_per_second=limit)
