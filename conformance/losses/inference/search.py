"""The search for an adapter: find a call that gives right values on one rank, then its options and its sharding.

A ``Reading`` is a guess at how to call the user's function and what it returns. It fits if its values are right.
"""

import contextlib
import math
import re
from dataclasses import dataclass, replace

from conformance.core.errors import UsageError
from conformance.core.settings import Settings
from conformance.engine.loading.resolving import Implementation
from conformance.losses.declaration import Adapter
from conformance.losses.inference import calls, candidate, features, meanings, sharding
from conformance.losses.inference.reading import Reading
from conformance.losses.inference.trial import TOKENS, Fit, Trial, implementation
from conformance.losses.operations import OPERATIONS
from conformance.ranks.processes import child
from conformance.ranks.processes.timeouts import import_timeout

PATIENCE = 2.5  # once a call has run with wrong values, calls that cost up to this much more are still tried
_WORDS = {"log_probs": "the target's log-probability", "entropy": "the entropy", "none": "each token's loss"}
_COMPUTED = {"loss": "a cross-entropy", "log_probs": "log-probs", "entropy": "an entropy"}
_CONVENTIONS = {
    ("shift", "here"): "it shifts the labels itself",
    ("all_ignored", "zero"): "its mean of no tokens is 0",
    ("ignore_index", "-100"): "it ignores only -100",
}
_OTHER_INPUTS = re.compile(r"advantage|reward|chosen|rejected|^(old|ref|reference)_|^returns$")
_OTHER_OBJECTIVES = re.compile(r"(?<![a-z])(dpo|ipo|kto|orpo|simpo|grpo|gspo|ppo|rloo|reinforce|preference)(?![a-z])")
_NAMED = {"log_probs": "log_?p|log_softmax", "loss": "loss|cross_entropy|xent|nll"}
_OPPOSITE_SIGN = "Its name suggests the opposite sign (loss = -log-prob). If the name is right, the sign is a bug."


@dataclass(frozen=True)
class Inferred:
    """The result of the search. If ``ran`` is false, no call worked and the reading is a guess from the names."""

    reading: Reading
    notes: tuple[str, ...]  # what was seen, and what was assumed
    ran: bool = True


def infer(spec: str, settings: Settings) -> Inferred:
    """Find how to call the function that ``spec`` names, by trying it on one rank and then on two."""
    function = child.run(f"cannot import {spec}", import_timeout(settings.timeout), candidate.read, spec)
    if not (likeliest := calls.likeliest(function)):
        raise UsageError(f"{function.name} has no parameter that could take logits: write an adapter that calls it")
    with contextlib.closing(Trial(settings)) as trial:
        refusals = []
        for setup in (None, *function.global_groups):
            fit, notes = _first_that_fits(trial, [(cost, replace(call, setup=setup)) for cost, call in likeliest])
            if fit is not None:
                break
            refusals += notes
        else:
            _refuse_another_objective(likeliest[0][1], ran=False)
            note = f"No reading of it ran, so this is a guess from its parameter names: {refusals[-1]}"
            return Inferred(likeliest[0][1], (note,), ran=False)
        if not fit.fits:
            _refuse_another_objective(fit.reading, ran=True)
        reading = features.on_one_rank(trial, fit.reading, notes) if fit.fits else fit.reading
        reading = features.on_two_ranks(trial, sharding.find(trial, reading, notes))
    seen = f"{'Seen' if fit.fits else 'Nothing fits. The nearest reading'}: {_describe(reading)}"
    notes += ["Bridge: its package fails to import, so its module is loaded alone."] * function.alone
    return Inferred(reading, (seen, _describe_call(reading), *notes))


def _refuse_another_objective(nearest: Reading, ran: bool) -> None:
    """Raise ``UsageError`` if the user's function looks like an objective that the suite lacks, such as GRPO or DPO.

    This is judged from its name and required parameters, once no way of calling it has given right values.
    """
    required = [each for each in nearest.candidate.call if each.default is None]
    foreign = [each.name for each in required if _OTHER_INPUTS.search(each.name)]
    foreign = foreign or ([] if ran else calls.guessed_tensors(nearest))
    if foreign or _OTHER_OBJECTIVES.search(nearest.candidate.name.lower()):
        inputs = f", and it takes {', '.join(foreign)}" if foreign else ""
        raise UsageError(
            f"{nearest.candidate.name} is no loss that the suite knows: no way of calling it gives a cross-entropy, "
            f"log-probs, an entropy or a divergence{inputs}. conformance.trainer can check any objective, through a "
            "training step that uses it"
        )


def as_implementation(spec: str, settings: Settings) -> Implementation[Adapter]:
    """Infer an adapter for ``spec`` and return it ready to check. Raises ``UsageError`` if no call worked."""
    found = infer(spec, settings)
    if not found.ran:
        raise UsageError(
            f"{spec} is not an adapter. {found.notes[0]}. Write one, or start from `conformance init {spec}`"
        )
    if _has_the_opposite_sign(found.reading):
        raise UsageError(
            f"{_taken_for(found.reading)}. {_OPPOSITE_SIGN} If the sign is meant, check the adapter that "
            f"`conformance init {spec}` writes"
        )
    return replace(implementation(found.reading, spec, found.notes), reading=_taken_for(found.reading))


def _first_that_fits(trial: Trial, likeliest: list[tuple[float, Reading]]) -> tuple[Fit | None, list[str]]:
    """Try the calls from the cheapest on, and return the best fit with notes for the user.

    If no call gives right values, the nearest fit is returned. If none gives a usable result, the fit is None and the
    one note says why.
    """
    best, leftover, limit, refusals = None, list[str](), math.inf, []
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
            shapes = f"a tensor of shape {list(returned[0].shape)} for tokens of shape {list(TOKENS)}"
            wanted = "a scalar loss or to one value for each token"
            refusals.insert(0, f"{call.candidate.name} returned {shapes}, which could not be matched to {wanted}")
            continue
        # A costlier reading has to fit, or come much nearer.
        if best is None or (fit.rank < best.rank and (fit.fits or fit.distance < best.distance / 10)):
            best, leftover = fit, unexplained
        limit = min(limit, cost + (-1 if fit.gradient_fits else 0.3 if fit.fits else PATIENCE))
    if best is None:
        return None, refusals[:1]
    notes = []
    if best.message:
        notes.append(f"{'Its values fit, but' if best.fits else 'The difference'}: {sharding.one_line(best.message)}")
    if leftover:
        notes.append(f"Not checked: {', '.join(leftover)}, not recognised as a loss, log-probs or entropy.")
    notes += [_OPPOSITE_SIGN] if _has_the_opposite_sign(best.reading) else []
    return replace(best, reading=best.reading.leaving_out(*leftover)), notes


def _has_the_opposite_sign(reading: Reading) -> bool:
    """Return whether a function that is named as a loss gives log-probs, or the other way round."""
    named = [meaning for meaning, pattern in _NAMED.items() if re.search(pattern, reading.candidate.name.lower())]
    returned = [output.meaning for output in reading.outputs]
    return reading.operation == "cross_entropy" and len(named) == 1 and sorted(named + returned) == sorted(_NAMED)


def _describe(reading: Reading) -> str:
    """Describe in a sentence what the function takes and returns, and which conventions it follows."""
    loss = " or ".join(_WORDS.get(reduction, f"the {reduction} of the losses") for reduction in reading.reductions)
    returns = ", and ".join(_WORDS.get(output.meaning, loss) for output in reading.outputs)
    takes = ", ".join(re.sub(r"\(?(torch.where\()?(\w+).*", r"\2", tensor) for tensor in reading.tensors.values())
    form = "" if reading.form == "as they come" else f" {reading.form}"
    sharded = ", unsharded" if reading.declares.get("world_sizes") else f", in the {reading.layout} layout"
    follows = "; ".join(_CONVENTIONS.get(pair, "=".join(pair)) for pair in reading.conventions.items())
    return f"it takes {takes}{form}{sharded}, and returns {returns}{f' ({follows})' if follows else ''}."


def _taken_for(reading: Reading) -> str:
    """Return a sentence for the report's last line: what the function seems to compute, and what is not checked."""
    choices = OPERATIONS[reading.operation].conventions
    what = " and ".join(_COMPUTED[output.meaning] for output in reading.outputs)
    if "divergence" in choices:
        what = f"the divergence {reading.conventions.get('divergence', choices['divergence'][0])}"
    dims = reading.declares.get("mesh_dims")
    sentence = f"{reading.candidate.name} was taken to compute {what}: {_describe(reading).removesuffix('.')}"
    if reading.layout in ("mesh", "batch") and not reading.declares.get("world_sizes"):
        sentence += f", sharded on {' and '.join(sorted(dims or ['tp']))}"
    return sentence + (f"; not checked: {', '.join(reading.unchecked)}" if reading.unchecked else "")


def _describe_call(reading: Reading) -> str:
    """Describe the call by the function's own parameter names, so that its author can confirm the reading."""
    given = {**reading.tensors, **reading.values, **reading.options}
    names = [each.name for each in reading.candidate.parameters]
    passed = ", ".join(f"{name}={given[name]}" for name in names if name in given)
    judged = " and ".join(output.source for output in reading.outputs)
    leftover = ", ".join(name for name in names if name not in given)
    return f"Called with {passed}. Only {judged} is judged." + (
        f" Left at the default: {leftover}." if leftover else ""
    )
