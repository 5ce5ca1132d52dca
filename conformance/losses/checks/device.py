"""The ``device`` check: the loss would run on a GPU.

No tensor left on the host may meet the inputs or enter a collective, and no tensor on the GPU may be read by numpy.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from conformance.engine import failures
from conformance.engine.finding import PASSED, Finding, failed
from conformance.losses.calls.caller import ONCE, Caller, Scenario
from conformance.losses.calls.invocation import Invocation
from conformance.losses.cases.choices import Tag
from conformance.losses.cases.problem import Problem
from conformance.losses.checks.registry import check
from conformance.losses.declaration import Adapter
from conformance.losses.judge import rules
from conformance.losses.judge.evidence import Evidence
from conformance.ranks.instruments.observation import Outcome
from conformance.report.model import HostSync


def _watched(caller: Caller) -> None:
    """Run one call while tracking which tensors would be on a GPU, and leave what was seen in ``caller.extra``."""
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


def _applies(problem: Problem, adapter: Adapter) -> bool:
    if not problem.grouping.whole or "cuda" not in adapter.devices:
        return False
    if problem.repeats_smaller_world and Tag.DEVICE_EVERY_WORLD not in problem.tags:
        return False
    return Tag.DEVICE_EVERY_DTYPE in problem.tags or (
        Tag.DEVICE in problem.tags and problem.dtype == adapter.first_dtype
    )


@check(edition=2, order=-1, applies=_applies, scenarios=lambda case: [WATCHED])
def device(evidence: Evidence) -> Finding | None:
    if WATCHED not in evidence.outcomes:
        return None
    outcome = evidence.outcomes[WATCHED]
    finding = _judge_placement(evidence, outcome) or _judge_values(evidence, outcome)
    return finding and replace(finding, host_syncs=_host_syncs(outcome))


def _judge_placement(evidence: Evidence, outcome: Outcome) -> Finding | None:
    """Return a finding for an op of the tracked call that would raise on a GPU, or None if there was none."""
    faults = [(rank, fault) for rank, log in outcome.payloads.items() if log.extra for fault in log.extra.device_faults]
    if not faults or (evidence.judging.device != "cpu" and outcome.finished):  # trust a real GPU's success
        return None
    rank, fault = min(faults, key=lambda found: found[1].branch is not None)
    what = f"{fault.what}, at {fault.where}"
    message = f"{what}; it is on the host since {fault.origin}" if fault.origin else what
    if fault.branch:
        return Finding("skipped", f"{fault.branch}() branches on the device, so a CPU cannot tell: {message}")
    return failed(what, f"rank {rank} would raise on a GPU: {message}", "refuses")


def _judge_values(evidence: Evidence, outcome: Outcome) -> Finding | None:
    """Fail if the tracked call, which may take a branch meant for GPUs, is wrong where an untracked call is right."""
    if not evidence.outcomes[ONCE].finished:
        return None
    if not outcome.finished:
        reason = failures.unfinished(outcome).message.splitlines()[0]
        return Finding("skipped", f"the call failed only while devices were being tracked: {reason}")
    if evidence.case.narrow_dtype:  # in 16 bits, this eager call may round more than the loss's compiled code does
        return PASSED
    for judge in (rules.of_results, rules.of_gradients):
        watched = judge(evidence, evidence.calls(WATCHED), 0)
        if watched and watched.status == "failed":
            plain = judge(evidence, evidence.calls(ONCE), 0)
            if plain and plain.status == "passed":
                return watched.during("in a first call, with is_cpu false")
    return PASSED


def _host_syncs(outcome: Outcome) -> tuple[HostSync, ...] | None:
    """Return the host syncs of the rank that makes the most, with counts; None if the call did not finish."""
    if not outcome.finished:
        return None
    syncs = max((log.extra.syncs for log in outcome.payloads.values()), key=len)
    return tuple(HostSync(sync.what, sync.where, sync.phase, count) for sync, count in Counter(syncs).items())
