"""A failing case as a script for a bug report."""

import os
import pprint
from typing import Any

from torch import Tensor

from conformance.core.errors import UsageError
from conformance.engine.loading import reading
from conformance.engine.problems import BaseProblem, Failure
from conformance.engine.replay import changes
from conformance.engine.subject import AnySubject
from conformance.report import markup

MOST_SHOWN = 2000  # elements of one tensor


def render(subject: AnySubject, original: BaseProblem, failure: Failure[Any], flags: list[str]) -> str:
    """Return the source of a script that replays ``failure``, which is ``original`` with some fields changed.

    Text from the implementation or its name is inserted as Python literals, so that it cannot become code.
    """
    implementation, reference = subject.implementation, subject.implementation.reference
    if reference.pickled is not None:
        raise UsageError(f"a script could not import {subject.name}: define it at the top level of a module")
    source, attribute = reading.split_spec(implementation.spec)
    spec = f"{os.path.abspath(source)}:{attribute}" if os.path.isfile(source) else implementation.spec
    shown = subject.describe_input(subject.fit(failure.problem), failure.seed)
    for name, value in shown.items():
        if isinstance(value, Tensor):
            shown[name] = value.tolist() if value.numel() <= MOST_SHOWN else f"of shape {list(value.shape)}"
    values = {
        "found": [
            f"{r.implementation}, {r.case}, {r.check}: {r.message.splitlines()[0]}" for r in failure.run.failures
        ],
        "input": shown,
        "env": implementation.environment(on_cpu=failure.run.results[0].device == "cpu"),
        "words": [spec, str(original.id), *flags, "--seed", str(failure.seed)],
        "changes": changes.between(original, failure.problem),
    }
    literals = {key: pprint.pformat(value, width=110, compact=True, sort_dicts=False) for key, value in values.items()}
    root = repr(reference.root) if reference.root and not os.path.isfile(source) else None
    return markup.render("script.py.jinja", world=failure.problem.grouping.world, root=root, **literals)
