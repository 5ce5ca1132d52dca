"""A failing case as a script for a bug report."""

import os
import pprint
from typing import Any

from conformance.core.errors import UsageError
from conformance.engine.loading import reading
from conformance.engine.loading.resolving import Implementation
from conformance.engine.replay import changes
from conformance.engine.replay.shrink import Failure
from conformance.losses import operations, planning
from conformance.losses.cases.problem import Problem
from conformance.report import markup
from conformance.training import batches

MOST_SHOWN = 2000  # elements of one tensor


def render(implementation: Implementation, original: Problem, failure: Failure, flags: list[str]) -> str:
    """Return the source of a script that replays ``failure``.

    Text from the loss or its name is inserted as Python literals, so that it cannot become code.
    """
    reference, run = implementation.reference, failure.run
    if reference.pickled is not None:
        raise UsageError(f"a script cannot name {implementation.name}: define it at the top of a module")
    source, attribute = reading.split_spec(implementation.spec)
    spec = f"{os.path.abspath(source)}:{attribute}" if os.path.isfile(source) else implementation.spec
    case = planning.fit(failure.problem, implementation.adapter)
    shown: dict[str, Any]
    if case.problem.step:
        tensors = batches.draw(batches.Recipe.of(case, failure.seed))
        shown = {"mesh": dict(case.partition.mesh), "micro_batches": case.problem.step.micro_batches}
    else:
        inputs = operations.of(case).make(case, failure.seed)
        tensors, shown = inputs.tensors, {"classes on each rank": case.partition.class_sizes, **inputs.options}
    for name, tensor in tensors.items():
        shown[name] = tensor.tolist() if tensor.numel() <= MOST_SHOWN else f"of shape {list(tensor.shape)}"
    values = {
        "found": [f"{r.implementation}, {r.case}, {r.check}: {r.message.splitlines()[0]}" for r in run.failures],
        "input": shown,
        "env": implementation.environment(on_cpu=run.results[0].device == "cpu"),
        "words": [spec, str(original.id), *flags, "--seed", str(failure.seed)],
        "changes": changes.between(original, failure.problem),
    }
    literals = {
        name: pprint.pformat(value, width=110, compact=True, sort_dicts=False) for name, value in values.items()
    }
    root = repr(reference.root) if reference.root and not os.path.isfile(source) else None
    return markup.render("script.py.jinja", world=case.grouping.world, root=root, **literals)
