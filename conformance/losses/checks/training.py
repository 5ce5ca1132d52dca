"""The ``training`` check: the loss stays right in a training loop, leaks no memory, and changes no global setting."""

import functools
import gc
import itertools
import weakref
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from conformance.core import torch_internals
from conformance.engine import failures
from conformance.engine.finding import PASSED, Finding, failed
from conformance.losses.calls.caller import OTHER, Caller, Scenario
from conformance.losses.calls.invocation import Call, Invocation
from conformance.losses.cases.case import Case
from conformance.losses.cases.choices import Tag
from conformance.losses.cases.problem import also_at_quick, edition, family
from conformance.losses.cases.table import EVERYTHING, WEIGH
from conformance.losses.checks.registry import check
from conformance.losses.judge import rules
from conformance.losses.judge.evidence import Evidence
from conformance.losses.operations import sampled
from conformance.ranks.instruments import global_state

_PROBE: dict[str, Any] = {"probe": "training", "memory": "leaf", "time_limit": 2}
_EVERYTHING: dict[str, Any] = {"ignored": "some", "reduction": "mean", "optional": True, **_PROBE}
FAMILIES = edition(
    2,
    family("training", "", "fp32 bf16", **_PROBE),
    # Level quick uses bf16, since a 16-bit input gives the loss fp32 copies that it might cache.
    family("training_options", "bf16", "fp32 bf16", options=EVERYTHING | WEIGH, one_world="quick", **_EVERYTHING),
    family("training_tensors", "", "fp32 fp16", options={"temperature": True}, padding="few", **_EVERYTHING),
    family("training_autocast", "", "fp32", options={"bias": True}, mode="autocast", **_EVERYTHING),
    family("training_soft_labels", "", "fp32 bf16", targets="soft", layouts=("mesh",), **_PROBE),
    family("training_switches", "", "bf16", "fp32 bf16", tags={Tag.SWITCHES}, one_world="full", **_EVERYTHING),
    family("training_frozen", "", "bf16", frozen=frozenset({"weight"}), head="linear", **_EVERYTHING),
)
# With no ignored tokens, only the values change from step to step, so that a stale cache has nothing else to go by.
FAMILIES += edition(3, *also_at_quick(FAMILIES, training="fp32"))
FAMILIES += edition(
    3, family("training_candidates", "bf16", "fp32 bf16", one_world="quick", **sampled.fields(**_PROBE))
)
# For each training step: which inputs it uses, whether autograd sees their update, and a phrase for messages.
LOOP = (
    (0, True, "in the first step of a loop"),
    (1, True, "after the inputs were updated in place"),
    (0, False, "after the inputs were written through .data, as many optimizers do"),
    (1, True, "with gradients accumulating"),
)
MEMORY_STEPS = 5


def _loop(caller: Caller) -> None:
    """Run the steps of ``LOOP`` on the same tensors, updated in place. The last two accumulate their gradients."""
    invocation = caller.invocation()
    for index, (variant, known, _) in enumerate(LOOP):
        if index:
            caller.record(invocation)
            invocation.refill(caller.inputs(variant), known)
        caller.forward(invocation)
        caller.backward(invocation, clear=index != len(LOOP) - 2)


def _checkpointed(reentrant: bool, caller: Caller) -> None:
    """Run one call under activation checkpointing."""
    function = caller.function

    def recomputed(*arguments: Any, **keywords: Any) -> Any:
        def part_of_a_model(*given: Any) -> Any:
            # As in a model, inputs with a gradient are made inside the checkpoint. So a loss that overwrites them does
            # not spoil the recomputation.
            made = [value.clone() if flag else value for value, flag in zip(given, needs_grad, strict=True)]
            return function(*made[: len(arguments)], **dict(zip(keywords, made[len(arguments) :], strict=True)))

        given = [*arguments, *keywords.values()]
        needs_grad = [isinstance(value, Tensor) and value.requires_grad for value in given]
        with set_checkpoint_early_stop(False):  # an early stop could skip a collective's wait
            return checkpoint(part_of_a_model, *given, use_reentrant=reentrant)

    caller.function = recomputed
    caller.call()


def _kept_memory(caller: Caller) -> None:
    """List in ``caller.extra`` the bytes of live tensors after each of ``MEMORY_STEPS`` training steps.

    Each step makes new input tensors, and runs a forward under ``no_grad``, then a forward and a backward.
    """
    inputs, given, caller.extra = caller.inputs(), weakref.WeakSet[Any](), []
    gc.collect()
    gc.freeze()  # so that only what is made from here on is searched
    for _ in range(MEMORY_STEPS):
        invocation = Invocation(caller.case, inputs, caller.shard, guarded=False)
        given.update(filter(None, (torch_internals.storage_of(placed.leaf) for placed in invocation.placed.values())))
        with torch.no_grad():
            caller.forward(invocation)
        caller.forward(invocation)
        caller.backward(invocation)
        del invocation
        gc.collect()
        found = (torch_internals.storage_of(item) for item in gc.get_objects() if issubclass(type(item), Tensor))
        caller.extra.append(sum(storage.nbytes() for storage in {*given, *found} if storage is not None))


def _switches(caller: Caller) -> None:
    """List in ``caller.extra`` the settings in ``global_state.SWITCHES`` that a call leaves changed.

    The results of these calls are not judged, since some of the settings cost precision.
    """
    caller.extra = []
    for position in range(global_state.POSITIONS):
        with global_state.switched(position) as moved:
            caller.call(guarded=False)
        caller.extra += moved


IN_A_LOOP = Scenario("in a training loop", _loop, may_raise=True)
CHECKPOINTED = [
    Scenario("under non-reentrant checkpointing", functools.partial(_checkpointed, False), may_raise=True),
    Scenario("under reentrant checkpointing", functools.partial(_checkpointed, True), may_raise=True),
]
MEMORY = Scenario("in steps with an evaluation between them", _kept_memory, may_raise=True)
SWITCHES = Scenario("under a trainer's own settings", _switches, may_raise=True)


def _scenarios(case: Case) -> list[Scenario]:
    return [OTHER, IN_A_LOOP, *CHECKPOINTED, MEMORY, *([SWITCHES] if Tag.SWITCHES in case.problem.tags else [])]


@check(edition=2, families=lambda adapter: FAMILIES, scenarios=_scenarios)
def training(evidence: Evidence) -> Finding | None:
    """Fail if the loss's values differ between a loop and single calls, or it leaks memory or changes settings.

    The loss is compared with itself, so that an error in a single call is not blamed on the loop.
    """
    for scenario in _scenarios(evidence.case)[1:]:
        if scenario not in evidence.outcomes:
            return None
        if not evidence.outcomes[scenario].finished:
            return failures.unfinished(evidence.outcomes[scenario]).during(scenario.name)
        for circumstance, calls, variant in _calls(evidence, scenario):
            difference = rules.differs_from_single_call(evidence, calls, evidence.plain_calls[variant], variant)
            if difference:
                return difference.during(circumstance, against="a single call")
    for rank, log in evidence.outcomes[MEMORY].payloads.items():
        # The first step may fill a cache, and a back end may hold the last collective's tensors for a while.
        growth = min(after - before for before, after in itertools.pairwise(log.extra))
        if growth > 0:
            words = f"rank {rank} keeps {growth:,} more bytes of tensors alive with each of {MEMORY_STEPS} steps"
            return failed("it keeps memory from step to step", words, "side_effect")
    if SWITCHES in evidence.outcomes:
        for rank, log in evidence.outcomes[SWITCHES].payloads.items():
            if log.extra:
                words = f"on rank {rank}, the loss left a global setting changed: {log.extra[0]}"
                return failed("it changes a trainer's settings", words, "side_effect")
    return PASSED


def _calls(evidence: Evidence, scenario: Scenario) -> list[tuple[str, dict[int, Call], int]]:
    """Return ``(phrase for messages, calls by rank, variant of the inputs)`` for each call to be compared."""
    if scenario is not IN_A_LOOP:
        return [(scenario.name, evidence.calls(scenario), 0)] if scenario in CHECKPOINTED else []
    calls = [evidence.calls(scenario, index) for index in range(len(LOOP))]
    alone = evidence.plain_calls[LOOP[-1][0]]
    calls[-1] = {rank: _added(call, calls[-2][rank], alone[rank]) for rank, call in calls[-1].items()}
    return [(words, by_rank, variant) for (variant, _, words), by_rank in zip(LOOP, calls, strict=True)]


def _added(total: Call, before: Call, alone: Call) -> Call:
    """Return the call ``total`` with the gradients of the earlier call ``before`` subtracted from its accumulated ones.

    Where the difference is within the addition's rounding of the gradient of the single call ``alone``, that is used.
    """
    added: dict[str, Tensor | None] = {}
    for name, now in (total.gradients or {}).items():
        earlier, own = (before.gradients or {}).get(name), (alone.gradients or {}).get(name)
        if now is None or earlier is None or own is None:
            return total
        info, term = torch.finfo(now.dtype), now.double() - earlier.double()
        rounding = info.eps * (now.double().abs() + earlier.double().abs() + info.smallest_normal)
        added[name] = torch.where((term - own).abs() <= rounding, own.double(), term)
    return replace(total, gradients=added)
