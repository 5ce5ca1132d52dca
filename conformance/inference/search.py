"""The search: a call whose values mean something on one rank, then its options, then what it shards."""

import contextlib
import math
import re
from dataclasses import dataclass, replace

from conformance.core.errors import UsageError
from conformance.core.settings import Settings
from conformance.inference import calls, features, meanings, sharding, subject
from conformance.inference.reading import Reading
from conformance.inference.trial import Fit, Trial, implementation
from conformance.loader.resolving import Implementation
from conformance.processes import alone
from conformance.processes.timeouts import import_timeout

PATIENCE = 2.5  # how much costlier than a call that runs the others may be, and still be tried
_WORDS = {"log_probs": "the target's log-probability", "entropy": "the entropy", "none": "each token's loss"}
_CONVENTIONS = {
    ("shift", "here"): "it shifts the labels itself",
    ("all_ignored", "zero"): "its mean of no tokens is 0",
    ("ignore_index", "-100"): "it ignores only -100",
}
_NAMED = {"log_probs": "log_?p|log_softmax", "loss": "loss|cross_entropy|xent|nll"}


@dataclass(frozen=True)
class Inferred:
    reading: Reading
    notes: tuple[str, ...]  # what was seen, and what was assumed
    ran: bool = True


def infer(spec: str, settings: Settings) -> Inferred:
    function = alone.run(f"cannot import {spec}", import_timeout(settings.timeout), subject.read, spec)
    if not (likeliest := calls.likeliest(function)):
        raise UsageError(f"{function.name} has no parameter that could take logits")
    with contextlib.closing(Trial(settings)) as trial:
        refusals = []
        for setup in (None, *function.global_groups):
            fit, notes = _first_that_fits(trial, [(cost, replace(call, setup=setup)) for cost, call in likeliest])
            if fit is not None:
                break
            refusals += notes
        else:
            return Inferred(
                likeliest[0][1], (f"No reading of it ran, so this one is from its names alone: {refusals[-1]}",), False
            )
        reading = features.on_one_rank(trial, fit.reading, notes) if fit.fits else fit.reading
        reading = features.on_two_ranks(trial, sharding.find(trial, reading, notes))
    seen = f"{'Seen' if fit.fits else 'Nothing fits. The nearest reading'}: {_describe(reading)}"
    notes += ["Bridge: its package fails to import, so its module is loaded alone."] * function.alone
    return Inferred(reading, (seen, _describe_call(reading), *notes))


def as_implementation(spec: str, settings: Settings) -> Implementation:
    found = infer(spec, settings)
    if not found.ran:
        raise UsageError(f"{spec} is no adapter. {found.notes[0]}. Write one, or start from `conformance init {spec}`")
    return implementation(found.reading, spec, found.notes)


def _first_that_fits(trial: Trial, likeliest: list[tuple[float, Reading]]) -> tuple[Fit | None, list[str]]:
    """Or the nearest, or None and why the likeliest did not run."""
    best, left, limit, refusals = None, list[str](), math.inf, []
    for cost, call in likeliest:
        if cost > limit:
            break
        returned = trial.look(call)
        if isinstance(returned, str) and "reduction" in call.options.values():
            returned = trial.look(replace(call, reductions=("mean",)))
        if isinstance(returned, str):
            refusals.append(returned)
            continue
        fit, unexplained = meanings.of_a_call(trial, call, returned)
        if fit is None or math.isinf(fit.distance):
            refusals.insert(0, f"it returns the shape {list(returned[0].shape)}, which is no loss of 3 x 4 tokens")
            continue
        # A costlier reading has to fit, or come much nearer.
        if best is None or (fit.rank < best.rank and (fit.fits or fit.distance < best.distance / 10)):
            best, left = fit, unexplained
        limit = min(limit, cost + (-1 if fit.has_its_gradient else 0.3 if fit.fits else PATIENCE))
    if best is None:
        return None, refusals[:1]
    notes = (
        [f"{'Its values fit, but' if best.fits else 'The difference'}: {sharding.flat(best.words)}"]
        if best.words
        else []
    )
    notes += [f"Not checked: {', '.join(left)}, which is no loss, log-probability or entropy."] if left else []
    (meaning, *others), name = (output.meaning for output in best.reading.outputs), best.reading.subject.name.lower()
    if not others and [key for key, pattern in _NAMED.items() if re.search(pattern, name)] == list(
        _NAMED.keys() - {meaning}
    ):
        notes.append("Its name suggests the other sign. If so, it is wrong.")
    return best, notes


def _describe(reading: Reading) -> str:
    loss = " or ".join(_WORDS.get(reduction, f"the {reduction} of the losses") for reduction in reading.reductions)
    returns = ", and ".join(_WORDS.get(output.meaning, loss) for output in reading.outputs)
    takes = ", ".join(re.sub(r"\(?(torch.where\()?(\w+).*", r"\2", tensor) for tensor in reading.tensors.values())
    form = "" if reading.form == "as they come" else f" {reading.form}"
    sharded = "" if reading.declares.get("world_sizes") else f", in the {reading.layout} layout"
    follows = "; ".join(_CONVENTIONS.get(pair, "=".join(pair)) for pair in reading.conventions.items())
    return f"it takes {takes}{form}{sharded}, and returns {returns}{f' ({follows})' if follows else ''}."


def _describe_call(reading: Reading) -> str:
    """By the function's own parameters, so that its author can tell whether this is what they mean."""
    given = {**reading.tensors, **reading.values, **reading.options}
    names = [each.name for each in reading.subject.parameters]
    passed = ", ".join(f"{name}={given[name]}" for name in names if name in given)
    judged = " and ".join(output.source for output in reading.outputs)
    left = ", ".join(name for name in names if name not in given)
    return f"Called with {passed}. Only {judged} is judged." + (f" Left at the default: {left}." if left else "")
