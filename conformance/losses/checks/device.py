"""The ``device`` check: the loss would run on a GPU.

No tensor left on the host may meet the inputs or enter a collective, and no tensor on the GPU may be read by numpy.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from conformance.core.declaration import Adapter
from conformance.engine.finding import PASSED, Finding, failed
from conformance.losses.calls.caller import ONCE, Caller, Scenario
from conformance.losses.calls.invocation import Invocation
from conformance.losses.cases.case import Case
from conformance.losses.cases.choices import Tag
from conformance.losses.cases.problem import Problem
from conformance.losses.checks.base import Check
from conformance.losses.judge import rules
from conformance.losses.judge.evidence import Evidence
from conformance.ranks.instruments.observation import Outcome
from conformance.report.model import HostSync


def _watched(caller: Caller) -> None:
    """Run one call under the device watch, and leave the resulting ``DeviceUse`` in ``caller.extra``."""
    watch = caller.rank.watch

    @contextlib.contextmanager
    def around(phase: str, invocations: tuple[Invocation, ...]) -> Iterator[None]:
        (invocation,) = invocations
        given = [tensor for placed in invocation.placed.values() for tensor in (placed.leaf, placed.tensor)]
        with watch.watching(phase, given + ([] if caller.shard.steps is None else [caller.shard.steps])):
            yield
        for name, placed in invocation.placed.items():
            if placed.leaf.grad is not None:
                watch.expect_on_device(placed.leaf.grad, f"the gradient of the {name}")

    caller.around, invocation = around, caller.invocation()
    try:
        caller.forward(invocation)
        for name, result in invocation.returned.items():
            watch.expect_on_device(result, f"the returned {name}")
        caller.backward(invocation)
    finally:
        caller.extra = watch.take()


# This scenario runs first, so that the watch sees the creation of any tensor that the loss caches.
WATCHED = Scenario("watched", _watched, isolated=True, dry_run=True)


class Device(Check):
    name, edition = "device", 2
    order = -1

    def applies(self, problem: Problem, adapter: Adapter) -> bool:
        in_this_dtype = Tag.DEVICE in problem.tags and problem.dtype == adapter.first_dtype
        chosen = in_this_dtype or Tag.DEVICE_EVERY_DTYPE in problem.tags
        chosen = chosen and (not problem.repeats_smaller_world or Tag.DEVICE_EVERY_WORLD in problem.tags)
        return chosen and problem.grouping.whole and "cuda" in adapter.devices

    def scenarios(self, case: Case) -> Sequence[Scenario]:
        return (WATCHED,)

    def judge(self, evidence: Evidence) -> Finding | None:
        outcome = evidence.outcomes.get(WATCHED)
        finding = outcome and self._finding(evidence, outcome)
        return replace(finding, host_syncs=_host_syncs(outcome)) if outcome and finding else None

    def _finding(self, evidence: Evidence, outcome: Outcome) -> Finding | None:
        device_faults = [
            (rank, device_fault)
            for rank, log in outcome.payloads.items()
            if log.extra
            for device_fault in log.extra.device_faults
        ]
        if device_faults and not (evidence.judging.device != "cpu" and outcome.finished):  # trust a real GPU's success
            rank, device_fault = min(device_faults, key=lambda found: found[1].branch is not None)
            what = f"{device_fault.what}, at {device_fault.where}"
            message = f"{what}; it is on the host since {device_fault.origin}" if device_fault.origin else what
            if device_fault.branch:
                return Finding(
                    "skipped", f"{device_fault.branch}() branches on the device, so a CPU cannot tell: {message}"
                )
            return failed(what, f"rank {rank} would raise on a GPU: {message}", "refuses")
        if not evidence.outcomes[ONCE].finished:
            return None
        if not outcome.finished:
            reason = rules.unfinished(outcome).message.splitlines()[0]
            return Finding("skipped", f"the call failed only while devices were being tracked: {reason}")
        # The watched call came first and may have taken a branch meant for GPUs, so its values are judged too. That is
        # skipped in 16 bits, where this eager call may round more than the loss's compiled code does.
        for judge in () if evidence.case.narrow_dtype else (rules.of_results, rules.of_gradients):
            found = judge(evidence, evidence.calls(WATCHED), 0)
            if (
                found
                and found.status == "failed"
                and (judge(evidence, evidence.calls(ONCE), 0) or found).status == "passed"
            ):
                return rules.during("in a first call, with is_cpu false", found)
        return PASSED


def _host_syncs(outcome: Outcome) -> tuple[HostSync, ...] | None:
    """Return the host syncs of the rank that makes the most, with counts; None if the call did not finish."""
    if not outcome.finished:
        return None
    syncs = max((log.extra.syncs for log in outcome.payloads.values()), key=len)
    return tuple(HostSync(sync.what, sync.where, sync.phase, count) for sync, count in Counter(syncs).items())
