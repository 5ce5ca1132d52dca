"""Conversion of a benchmark's workload into a test case, so that the suite can check a loss before timing it.

The tokens are copies of a few distinct ones, and so are a large weight's features. The fp64 reference can then judge
every element of a result that would otherwise be far too large for it. The repetition does not affect speed.
"""

from conformance.core.ids import Grouping
from conformance.losses import layouts, planning
from conformance.losses.bench.model import Work
from conformance.losses.cases.case import Case
from conformance.losses.cases.choices import HiddenStates, MeshPlacement, Values
from conformance.losses.cases.problem import Problem
from conformance.losses.declaration import Adapter
from conformance.losses.heads import HEADS
from conformance.losses.operations import OPERATIONS

SAMPLED = "sampled_log_probs"
DISTINCT_TOKENS = 17
# With candidates, few distinct tokens would read so few rows of the weight that all stay in the cache.
DISTINCT_SAMPLED_TOKENS = 256
DISTINCT_FEATURES = 61  # a prime, so that a matmul which reads the wrong tile still gives wrong values
LARGEST_DRAWN_WEIGHT = 2**24  # elements


def computes(adapter: Adapter, with_candidates: bool = False) -> str:
    """Return a label for what the adapter computes. Only adapters with the same label are timed side by side.

    A fused loss's entropy does not change its label, since it costs next to nothing; nor does any entropy over
    a few sampled classes per token ("candidates").
    """
    if with_candidates and "candidates" in adapter.supports:
        return SAMPLED
    if adapter.operation in ("distillation", "top_k_distillation"):
        divergence = adapter.conventions["divergence"]
        return (
            divergence if adapter.operation == "distillation" else f"top_k_{adapter.conventions['top_k']}_{divergence}"
        )
    if "entropy" in adapter.returns and not HEADS[adapter.head].is_fused:
        return "entropy" if len(adapter.returns) == 1 else "log_probs_and_entropy"
    return "next_token" if adapter.layout == "batch" else adapter.operation


def case_for(work: Work, adapter: Adapter) -> Case:
    """Build the case that runs ``work`` on this adapter. Raises ``Unsupported`` if the adapter cannot run it."""
    ranks = work.world_size
    uneven = (work.vocab if layouts.of_adapter(adapter).splits_classes else work.tokens) % ranks
    most = DISTINCT_SAMPLED_TOKENS if work.candidates else DISTINCT_TOKENS
    distinct = max(n for n in range(1, most + 1) if work.tokens % n == 0 and (n < work.tokens or n == 1))
    options = {"softcap": work.softcap} if work.softcap else {}
    options |= {"candidates": True} if work.candidates else {}
    problem = Problem(
        "bench",
        grouping=Grouping(ranks, ranks),
        dtype=work.dtype,
        layout=layouts.of_adapter(adapter).name,
        head=adapter.head,
        tokens=(1, distinct) if adapter.layout == "batch" else (distinct, 1),
        ignored=work.ignored or None,
        options=options,
        needs=frozenset([*options, *([OPERATIONS[adapter.operation].ignoring] if work.ignored else [])]),
        copies=work.tokens // distinct,
        classes=work.vocab,
        scale=2.0,
        split="ragged" if uneven else "even",
        optional=True,  # so a loss that needs even shards gets the next vocabulary that has them
        reduction="mean",
        upstream="unit",
        memory="leaf",
        mesh=MeshPlacement({"tp": ranks}),
        hidden=_hidden_states(work),
        values=Values(candidates="top_k", candidate_count=work.candidates) if work.candidates else Values(),
    )
    return planning.fit(problem, adapter)


def _hidden_states(work: Work) -> HiddenStates:
    if not work.width:
        return HiddenStates()
    if work.width * work.vocab <= LARGEST_DRAWN_WEIGHT or work.width < 2 * DISTINCT_FEATURES:
        return HiddenStates(work.width)
    return HiddenStates(DISTINCT_FEATURES, repeated_features=work.width - DISTINCT_FEATURES)
