"""How grave the suite finds each faulty loss, and whether the causes that it names are true."""

import re
from collections import Counter

from conformance.core import severities
from conformance.core.settings import Settings
from conformance.engine.execution import Engine
from conformance.report import consensus
from tests.corpus.losses.faulty.causes import TRUE_CAUSES
from tests.corpus.losses.faulty.registry import CLASSES
from tests.corpus.losses.imprecise import NarrowSoftmax
from tests.corpus.losses.reference.vocab import Vocab
from tests.measure.running import staged_failures
from tests.subjects import loaded

MOST_ELEMENTS = 7000  # of a case's logits on each rank; the larger cases only cost time here
MOST_FAILURES = 15  # failing cases of one loss in each dtype


def numeric_failures(adapter):
    """The failures of ``loss`` and ``gradient`` at level quick on two ranks, with their dtypes and settled causes."""
    settings, runs, failing = Settings(level="quick", world_sizes=(2,)), [], Counter()
    subject = loaded(adapter)
    with Engine(settings) as engine:
        for problem in subject.problems(settings):
            size = (problem.classes or problem.width) * max(problem.tokens or [1])
            if problem.probe or size > MOST_ELEMENTS or failing[problem.dtype] >= MOST_FAILURES:
                continue
            runs.append(engine.run(subject, problem.with_fields({"tags": frozenset()})))
            failing[problem.dtype] += runs[-1].failed
    settled = consensus.settle(runs)
    return [(run.dtype, each) for run in settled for each in run.failures if each.check in ("loss", "gradient")]


def named_cause(result):
    return result.cause if "\nlikely cause: " in result.message else None


def is_true(name, cause):
    return name in TRUE_CAUSES and re.search(TRUE_CAUSES[name], cause) is not None


def gravest(adapter, **settings):
    """The gravest severity of its values. It stops at one ``wrong``, or at two others that are not imprecise."""
    found = []
    for result in staged_failures(adapter, **settings):
        found += [result.severity] if result.check in ("loss", "gradient") else []
        if "wrong" in found or sum(each != "imprecise" for each in found) >= 2:
            break
    return min(found, key=severities.order, default=None)


def with_a_narrow_softmax(name):
    """The same faulty loss with a 16-bit softmax beneath it, or None if it has no such softmax."""
    kind, declaration = CLASSES[name]
    return type(name, (NarrowSoftmax, kind), {}).adapter(**declaration) if issubclass(kind, Vocab) else None
