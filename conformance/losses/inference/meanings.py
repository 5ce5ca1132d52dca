"""What the tensors that a function returns may mean (loss, log-probs or entropy), and which meaning fits.

A ``Reading`` is a guess at how to call the function and what it returns. Its ``Fit`` says how near the reference it is.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from conformance.losses.inference.reading import Output, Reading
from conformance.losses.inference.trial import TOKENS, WIDTH, Fit, Returned, Trial
from conformance.losses.operations import OPERATIONS


def best(trial: Trial, readings: Iterator[Reading], ranks: int = 1, **fields: object) -> Fit | None:
    """Try each guess at how to call the user's function, and return the ``Fit`` of the first that gives right values.

    If none does, return the one nearest the reference, or None if ``readings`` is empty. ``fields`` override those of
    the trial's problem.
    """
    nearest = None
    for reading in readings:
        fit = trial.fit(reading, ranks, **fields)
        nearest = fit if nearest is None or fit.distance < nearest.distance else nearest
        if fit.fits:
            break
    return nearest


def of_a_call(trial: Trial, call: Reading, returned: list[Returned]) -> tuple[Fit | None, list[str]]:
    """Find the meaning of each tensor that one way of calling the function returned.

    Returns the fit of a reading with all the recognised outputs (None if no tensor has a usable shape), and the source
    expressions, such as "result[1]", of the tensors that were not recognised.
    """
    each = {part: fit for part in returned[:4] if (fit := best(trial, _meanings(call, part)))}
    if not each:
        return None, []
    main = min(each.values(), key=lambda fit: fit.distance)
    outputs, unexplained, reductions = list[Output](), [], main.reading.reductions
    for part in returned:
        fit = each.get(part)
        taken = {output.meaning for output in (*outputs, *main.reading.outputs)}
        if fit is not main and fit is not None:
            alike = (
                one
                for one in _meanings(call, part)
                if _goes_with(one, main.reading) and one.outputs[0].meaning not in taken
            )
            fit = best(trial, alike)
        # Keep a tensor that looks like a real output even if its values are wrong, or the check would never judge it.
        looks_like_a_result = not part.is_by_product and (math.prod(part.shape) > 1 or part is returned[0])
        if fit and (
            fit is main or fit.fits or (looks_like_a_result and (part.requires_grad or call.candidate.mentions_entropy))
        ):
            outputs += fit.reading.outputs
            if fit is not main and fit.reading.reductions != ("none",):
                reductions = fit.reading.reductions
        else:
            unexplained.append(part.source)
    return trial.fit(replace(main.reading, outputs=tuple(outputs), reductions=reductions)), unexplained


def _goes_with(one: Reading, main: Reading) -> bool:
    """Return whether ``one`` can describe a further output of the call that ``main`` describes."""
    return (one.layout, one.conventions) == (main.layout, main.conventions) and one.operation == "cross_entropy"


def _meanings(call: Reading, part: Returned) -> Iterator[Reading]:
    """Yield a reading for each meaning, reduction and convention that the returned tensor's shape allows."""
    has_target = any(tensor.startswith("target") for tensor in call.tensors.values())
    for shifted, source in _shapes(call, part):
        if call.layout == "mesh" and not part.is_dtensor:
            source = f"DTensor.from_local({source}, shard.mesh, [Replicate()] * shard.mesh.ndim)"
        reading = replace(call, layout="batch").following(shift="here") if shifted else call
        scalar = math.prod(part.shape) == 1
        if call.operation == "cross_entropy":
            per_token = ("loss", "log_probs", "entropy") if has_target else ("entropy",)
            names, follows = ("loss",) * has_target if scalar else per_token, [reading]
        else:
            choices = OPERATIONS[call.operation].conventions
            second = "top_k" if call.operation == "top_k_distillation" else "teacher"
            pairs = itertools.product(choices[second][: 1 if call.layout == "linear" else 3], choices["divergence"])
            unusual = (
                {k: v for k, v in zip((second, "divergence"), pair, strict=True) if v != choices[k][0]}
                for pair in pairs
            )
            names, follows = ("loss",), [reading.following(**each) for each in unusual]
        for each, name, reduction in itertools.product(follows, names, ("mean", "sum") if scalar else ("none",)):
            yield replace(each, outputs=(Output(source, name),), reductions=(reduction,))


def _shapes(call: Reading, part: Returned) -> Iterator[tuple[bool, str]]:
    """Yield (whether the function shifts the labels, source) for each way to interpret the tensor's shape.

    The source is an expression that turns the returned tensor into a scalar, or into [batch, positions].
    """
    first = call.inputs[0]
    can_shift = call.operation == "cross_entropy" and call.layout in ("vocab", "batch") and len(call.tensors) > 1
    shifts, (rows, positions), source, shape = (False, True) if can_shift else (False,), TOKENS, part.source, part.shape
    if math.prod(shape) == 1:
        yield from ((shifted, source + ".squeeze()" * bool(shape)) for shifted in shifts)
        return
    if call.operation != "cross_entropy" and shape[-1] == WIDTH:  # one term for each class, still to be summed
        source, shape = f"{source}.sum(-1)", shape[:-1]
    for shifted, length in [*((each, positions) for each in shifts), *([(True, positions - 1)] if can_shift else [])]:
        if shape == (rows, length):
            yield shifted, source
        elif shape == (length, rows):
            yield shifted, f"{source}.T"
        elif math.prod(shape) == rows * length:
            yield shifted, f"{source}.reshape(len({first}), -1)" if shifted else f"{source}.reshape({first}.shape[:-1])"
