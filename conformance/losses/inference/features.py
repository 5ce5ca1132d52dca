"""Trials that find which options, reductions, dtypes and shard sizes a function supports.

Each takes a ``Reading``, the guess at how to call the function, and adds what it finds. An option that gives wrong
values or crashes stays declared, so that the check reports it. Only one that is refused on purpose is left out.
"""

from dataclasses import replace
from typing import Any

from conformance.core.declaration import DTYPES
from conformance.losses.cases.choices import BatchContents
from conformance.losses.declaration import REDUCTIONS
from conformance.losses.inference import meanings
from conformance.losses.inference.reading import OFF, Reading
from conformance.losses.inference.sharding import one_line
from conformance.losses.inference.trial import Trial
from conformance.losses.operations import OPERATIONS

# For each option: the fields of a problem that uses the option, and the conventions that change its meaning.
_PROBES: dict[str, tuple[dict[str, Any], tuple[str, ...]]] = {
    "label_smoothing": ({"options": {"label_smoothing": 0.2}}, ("smoothing",)),
    "temperature": ({"options": {"temperature": 0.6}}, ("temperature_scale",)),
    "softcap": ({"options": {"softcap": 3.0}}, ()),
    "z_loss": ({"options": {"z_loss": 0.1}}, ()),
    "bias": ({"options": {"bias": True}}, ()),
    "class_weight": ({"options": {"class_weight": True}}, ()),
    "token_weight": ({"options": {"token_weight": True}}, ()),
    "return_predictions": ({"options": {"return_predictions": True}}, ()),
    "beta": ({"options": {"beta": 0.2}}, ()),
    "top_k": ({"options": {"top_k": 3}}, ("top_k",)),
    "ignore_index": ({"ignored": "some"}, ()),
    "num_tokens": ({"batch": BatchContents(micro_batches=2), "reduction": "mean"}, ()),
    "cu_seqlens": ({"batch": BatchContents(documents="at_edges")}, ()),
}


def on_one_rank(trial: Trial, reading: Reading, notes: list[str]) -> Reading:
    """Return ``reading`` with the reductions, options and dtypes found on one rank. Appends to ``notes``."""
    for probe in (_reductions, _options, _ignoring, _with_ignored_tokens, _dtypes):
        reading = probe(trial, reading, notes)
    return reading


def on_two_ranks(trial: Trial, reading: Reading) -> Reading:
    """Return ``reading`` with the support for uneven shards and a padded vocabulary found on two ranks."""
    if reading.declares.get("world_sizes") == {1}:
        return reading
    uneven = trial.fit(reading.supporting("uneven"), 2, split="ragged")
    # A function that is given its shard's start and stop should handle uneven shards, so wrong values are a fault.
    if uneven.fits or (not uneven.is_unfit and {"shard.start", "shard.stop"} <= set(reading.values.values())):
        reading = uneven.reading
        if not trial.fit(reading, 2, split="empty_last").gradient_fits:
            reading = reading.following(empty_shards="refused")
    for each in (each for each in reading.candidate.parameters if each.hint == "total"):
        passed = {each.name: "vocab_size or shard.total"} if each.name in reading.values else {}
        padded = replace(
            reading, options={**reading.options, each.name: "vocab_size"}, values={**reading.values, **passed}
        )
        reading = padded if trial.fit(padded, 2, padding="few").fits else reading
    return reading


def _reductions(trial: Trial, reading: Reading, notes: list[str]) -> Reading:
    """Declare each reduction that the function does not refuse, and note those that give wrong values."""
    if "reduction" not in reading.options.values() or all(output.meaning != "loss" for output in reading.outputs):
        return reading
    reading, accepted = _with_its_own_reduction(trial, reading, notes), []
    for reduction in REDUCTIONS:
        fit = trial.fit(_reduced(reading, reduction))
        # A per-token result of another shape breaks in the adapter's own reshape, which is no fault of the function.
        if fit.is_unfit if reduction == "none" else fit.is_refused:
            reading = reading.leaving_out(f'reduction="{reduction}"')
            continue
        accepted.append(reduction)
        if not fit.fits:
            notes.append(f'With reduction="{reduction}": {one_line(fit.message)}')
    return replace(
        _reduced(reading, "none") if len(accepted) > 1 else reading, reductions=tuple(accepted or reading.reductions)
    )


def _with_its_own_reduction(trial: Trial, reading: Reading, notes: list[str]) -> Reading:
    """If the function's default reduction has a name of its own, such as "batchmean", use it where it is right."""
    (parameter,) = (each for each in reading.candidate.parameters if reading.options.get(each.name) == "reduction")
    word = (parameter.default or "").strip("'\"")
    if word in (*REDUCTIONS, parameter.default) or not word.isidentifier():
        return reading
    for reduction in ("mean", "sum"):
        passed = f'"{word}" if reduction == "{reduction}" else reduction'
        renamed = replace(reading, values={**reading.values, parameter.name: passed})
        if trial.fit(_reduced(renamed, reduction)).fits:
            notes.append(f'Its default reduction "{word}" is the {reduction} over tokens, and is checked as that.')
            return renamed
    notes.append(f'Its default reduction "{word}" is neither the mean nor the sum over tokens, and is not checked.')
    return reading.leaving_out(f'reduction="{word}"')


def _with_ignored_tokens(trial: Trial, reading: Reading, notes: list[str]) -> Reading:
    """Leave out reduction="none" if its result omits the ignored tokens, and so cannot take the shape of the target."""
    ignores = OPERATIONS[reading.operation].ignoring in reading.declaration.get("supports", ())
    others = tuple(each for each in reading.reductions if each != "none")
    if not (ignores and others and "none" in reading.reductions):
        return reading
    if (
        trial.fit(reading, ignored="some").is_unfit
        and not trial.fit(reading, ignored="some", reduction=others[0]).raised
    ):
        notes.append('reduction="none" is left out: with ignored tokens, its result has no value for each token.')
        return replace(reading, reductions=others).leaving_out('reduction="none"')
    return reading


def _reduced(reading: Reading, reduction: str) -> Reading:
    """Return ``reading`` with one reduction, and with its loss reshaped only when the reduction is "none"."""
    outputs = []
    for output in reading.outputs:
        bare = output.source.partition(".reshape")[0].removesuffix(".T").removesuffix(".sum(-1)")
        plain = output.meaning != "loss" or bare == output.source or " if " in output.source
        outputs.append(
            output if plain else replace(output, source=f'{output.source} if reduction == "none" else {bare}')
        )
    return replace(reading, outputs=tuple(outputs), reductions=(reduction,))


def _options(trial: Trial, reading: Reading, notes: list[str]) -> Reading:
    """Try each option in each meaning that libraries give it, and keep the right one. Drop a refused option."""
    choices = OPERATIONS[reading.operation].conventions
    for name, option in reading.options.items():
        if option not in _PROBES:
            continue
        fields, keys = _PROBES[option]
        others = [reading.following(**{key: value}) for key in keys for value in choices.get(key, ())[1:]]
        fit = meanings.best(trial, iter([reading, *others]), **fields)
        assert fit is not None
        if fit.is_refused:
            notes.append(f"{name.lstrip('.')} is left out, because the function refuses it: {fit.message}")
            rest = {other: keyword for other, keyword in reading.options.items() if other != name}
            reading = replace(reading, options=rest, values={**reading.values, name: OFF.get(option, "None")})
            reading = reading.leaving_out(name.lstrip("."))
        elif fit.fits:
            reading = fit.reading
        else:
            notes.append(f"With {name.lstrip('.')}, no convention fits: {one_line(fit.message)}")
    return reading


def _ignoring(trial: Trial, reading: Reading, notes: list[str]) -> Reading:
    """Find out whether the function ignores the target -100, and whether its mean over no tokens is 0."""
    operation = OPERATIONS[reading.operation]
    if operation.ignoring not in reading.declaration.get("supports", ()):
        if operation.ignoring != "ignore_index" or not operation.reads_ids([o.meaning for o in reading.outputs]):
            return reading
        implied = trial.fit(reading.supporting("ignore_index").following(ignore_index="-100"), ignored="some")
        notes.append(f"It {'ignores' if implied.fits else 'does not ignore'} the target -100.")
        if not implied.fits:
            return reading
        reading = implied.reading
    if "mean" in reading.reductions and not trial.fit(reading, ignored="all", reduction="mean").fits:
        zero = trial.fit(reading.following(all_ignored="zero"), ignored="all", reduction="mean")
        return zero.reading if zero.fits else reading
    return reading


def _dtypes(trial: Trial, reading: Reading, notes: list[str]) -> Reading:
    """Leave out the dtypes that are refused (but never fp32), and fp64 if the function appears to compute in fp32."""
    fits = {dtype: trial.fit(reading, dtype=dtype) for dtype in DTYPES}
    refused = [dtype for dtype, fit in fits.items() if fit.is_unfit and dtype != "fp32"]
    computes_in_fp32 = fits["fp64"].distance < 1e-5 and fits["fp64"].message and not fits["fp32"].message
    notes += [f"It raises for inputs in {', '.join(refused)}, so those are left out."] if refused else []
    notes += ["It computes in fp32, so fp64 is left out."] if computes_in_fp32 else []
    kept = set(DTYPES) - {*refused, *(["fp64"] if computes_in_fp32 else [])}
    return reading if kept == set(DTYPES) else reading.declaring(dtypes=kept).leaving_out(*refused)
