"""The cross-entropy operation: ``F.cross_entropy``, the target's log-probability, the entropy and the softmax."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.engine.problems import Undeclared, Unsupported
from conformance.losses import heads, options
from conformance.losses.cases import drawing, logits_file, patterns
from conformance.losses.cases.case import Case
from conformance.losses.cases.hypotheses import FaultHypothesis, other_conventions
from conformance.losses.cases.patterns import Array, RowSource
from conformance.losses.cases.problem import Problem
from conformance.losses.cases.tensors import PER_LOGIT, PER_TOKEN, PREDICTIONS, TORCH_DTYPES, Axis, Inputs, Spec
from conformance.losses.declaration import Adapter
from conformance.losses.operations import means, predictions, sampled, token_weights
from conformance.losses.operations.base import Answer, Judging, Operation, bad_token, plain_options
from conformance.losses.operations.cross_entropy_families import CLASS_WEIGHTS, FAMILIES, SOFT_LABELS
from conformance.losses.operations.cross_entropy_tolerances import Tolerances, smoothing
from conformance.losses.options import candidates
from conformance.losses.tolerances import expected
from conformance.losses.tolerances.expected import Expected

CLASS_WEIGHT = Spec("class_weight", (Axis.WHOLE,), keyword=True)
# On [B, V, S] logits PyTorch adds up a row one class at a time, which from about this width on is less exact.
_WIDE = 500


class CrossEntropy(Operation):
    name = "cross_entropy"
    families = FAMILIES
    conventions: Mapping[str, tuple[str, ...]] = {
        "smoothing": ("uniform", "others"),
        "all_ignored": ("nan", "zero"),
        "ignore_index": ("any", "-100"),
    }
    returns = ("loss", "log_probs", "entropy", "softmax")
    ignoring = "ignore_index"
    takes_files = True
    own_options: Mapping[str, tuple[float | bool, ...]] = {
        "label_smoothing": (0.1, 1e-4, 0.5, 0.9),
        "class_weight": (True,),
        "token_weight": (True,),
        "return_predictions": (True,),
        "z_loss": (0.01, 1e-4, 1.0),
        "ignore_index": (-1, 0, 255),
    }
    fuzzed_fields: Mapping[str, tuple[Any, ...]] = {
        "values.class_weights": (None, *CLASS_WEIGHTS),
        "values.soft_labels": ("sparse", *SOFT_LABELS),
        "values.candidates": candidates.KINDS,
        "values.candidate_count": (6, 1, 2, 33, 200),
    }

    @property
    def features(self) -> frozenset[str]:  # type: ignore[override]
        transforms = {options.feature(name, value) for name in options.OPTIONS for value in (1, True)}
        return frozenset({*self.own_options, *transforms})

    def arguments(self, head: str, conventions: Mapping[str, str]) -> list[Spec]:
        return [*heads.HEADS[head].factors(conventions), Spec("target", PER_TOKEN)]

    def keywords(self, case: Case) -> list[Spec]:
        """Describe the tensors that are passed by keyword, in the order in which they are drawn."""
        transforms = [option.spec for option in options.in_use(case.problem) if option.spec]
        specs = sorted([CLASS_WEIGHT, *transforms, token_weights.SPEC], key=lambda spec: not spec.differentiable)
        return [spec for spec in specs if case.problem.options.get(spec.name) is True]

    def specs(self, case: Case) -> dict[str, Spec]:
        soft = {"target": Spec("target", PER_LOGIT)} if case.problem.targets == "soft" else {}
        return super().specs(case) | soft

    def results(self, case: Case) -> list[Spec]:
        known = [
            *super().results(case),
            Spec("log_probs", PER_TOKEN, differentiable=True, returned=True),
            Spec("entropy", PER_TOKEN, differentiable=True, returned=True),
            Spec("softmax", PER_LOGIT, returned=True),
            PREDICTIONS,
        ]
        return [spec for name in case.returns for spec in known if spec.name == name]

    def returned(self, problem: Problem, adapter: Adapter) -> tuple[str, ...]:
        return (*adapter.returns, PREDICTIONS.name) if predictions.OPTION in problem.options else adapter.returns

    def fit(self, problem: Problem, adapter: Adapter) -> Problem:
        if problem.file and problem.file.ignored and "ignore_index" in adapter.supports:
            problem = replace(problem, ignored="file")
        if problem.ignored:
            problem = replace(problem, options={**problem.options, "ignore_index": _ignore_index(problem)})
        any_index = "ignore_index" not in adapter.supports or adapter.conventions["ignore_index"] == "any"
        if _ignore_index(problem) != -100 and not any_index:
            raise Undeclared("an ignore_index other than -100")
        if problem.targets == "soft" and "soft_labels" in adapter.supports and "log_probs" in adapter.returns:
            raise Unsupported("returns log_probs, which soft labels don't define")
        return replace(problem, needs=problem.needs | {"soft_labels"}) if problem.targets == "soft" else problem

    def check_sizes(self, case: Case) -> None:
        to_others = case.problem.options.get("label_smoothing") and case.conventions["smoothing"] == "others"
        if to_others and (case.partition.classes == 1 or smoothing(case) > 1):
            raise Unsupported(
                "smooths over the other classes, and at this label_smoothing the target would weigh less than each"
            )

    def is_well_defined(self, problem: Problem) -> bool:
        # Smoothing makes the loss infinite on -inf columns, and libraries differ on whether a soft cap makes them
        # finite.
        masked = problem.rows.startswith("masked") or "inf" in str(problem.non_finite)
        if masked and (problem.targets == "soft" or {"label_smoothing", "softcap"} & set(problem.options)):
            return False
        # Smoothing is infinite with candidates too, and a loss need not read the other classes, NaN or not.
        if "candidates" in problem.options and ("label_smoothing" in problem.options or problem.non_finite):
            return False
        if "candidates" in problem.options and masked and problem.head == "linear":  # its bias may mask them all
            return False
        if predictions.OPTION in problem.options and problem.non_finite:  # a row with a NaN has no likeliest class
            return False
        if problem.targets == "soft" and (problem.ignored or problem.padding):
            return False
        return super().is_well_defined(problem) and (problem.width > 1 or "label_smoothing" not in problem.options)

    def notes(self, problem: Problem, adapter: Adapter) -> tuple[str, ...]:
        if problem.file and problem.file.ignored and not problem.ignored:
            return ("the file's ignored tokens got their likeliest class, as ignore_index is not declared",)
        return ()

    def reads_ids(self, returns: Sequence[str]) -> bool:
        return not {"loss", "log_probs"}.isdisjoint(returns)

    def draw(self, case: Case, row_source: RowSource, bad_id: int | None) -> Inputs:
        problem, head = case.problem, heads.of(case)
        if problem.file:
            rows, labels = logits_file.read(case)
            factors = [drawing.padded(case, rows)]
        else:
            factors, rows = head.draw(case, row_source)
            labels = _labels(problem, row_source, rows)
        specs = self.specs(case)
        arrays = dict(zip(specs, factors, strict=False))
        for spec in self.keywords(case):
            if spec is CLASS_WEIGHT:
                arrays[spec.name] = _class_weight(problem, row_source)
            elif spec is token_weights.SPEC:
                arrays[spec.name] = token_weights.draw(case, row_source.rng)
            elif spec.name == "candidates":
                arrays[spec.name] = _candidates(case, row_source, rows, labels, bad_id)
            else:
                arrays[spec.name] = options.OPTIONS[spec.name].draw(case, row_source.rng)
        if "bias" in arrays and head.is_fused:  # a matrix product cannot make -inf columns, so the bias does
            arrays["bias"][: row_source.classes][np.isinf(rows[:1]).any(0)] = -math.inf
        tensors = {name: drawing.as_tensor(case, specs[name], array) for name, array in arrays.items()}

        ids, kept = None, torch.ones(case.tokens, dtype=torch.bool)
        if problem.targets == "soft":
            tensors["target"] = drawing.as_tensor(case, specs["target"], labels)
        else:
            if bad_id is not None:
                labels[bad_token(case)] = bad_id
            ids = torch.from_numpy(labels.reshape(case.tokens))
            tensors["target"] = ids.to(torch.int32 if problem.int32 else torch.int64)
            kept = ids != _ignore_index(problem)
        keywords = plain_options(case) | ({predictions.OPTION: True} if PREDICTIONS.name in case.returns else {})
        return Inputs(tensors, keywords, drawing.upstream(case, row_source.rng, self.results(case), kept), kept, ids)

    def expect(self, case: Case, inputs: Inputs, judging: Judging) -> dict[str, Expected]:
        head = heads.of(case)
        names = [spec.name for spec in head.factors(case.conventions)]
        factors = [inputs.tensors[name] for name in names]
        raw = head.logits(factors)
        exact, own = judging.answers(case, functools.partial(_solve, case, inputs), raw)
        divisor = means.divisor(case, inputs)
        shares, roundoff = means.shares(case, inputs), means.roundoff(case, judging.strict)
        shares_a_count = (case.problem.layout, case.problem.reduction) == ("batch", "mean") and shares is None
        if own is not exact and case.narrow_dtype and shares_a_count and "loss" in inputs.upstream and divisor:
            own = exact.farther(own, _sum_over_the_count(case, inputs, raw, judging))
        if own is not exact and case.partition.classes >= _WIDE:
            own = exact.farther(own, _solve(case, inputs, raw.to(judging.device, torch.float32), classes_second=True))
        logits = options.carried(case, inputs, raw, head.logits_error(case, factors, raw), judging.strict)
        tolerances = Tolerances(case, inputs, logits, shares, roundoff)

        found = {}
        for name in case.returns:
            if name == PREDICTIONS.name:
                uncapped = options.applied(case.without_option("softcap").without_option("temperature"), inputs, raw)
                found[name] = predictions.expect(case, inputs, uncapped, tolerances.softmax)
                continue
            pair = exact.results[name], own.results[name]
            if name == "loss" and case.problem.reduction != "none":
                tokens = expected.per_token(case, exact.token_losses, own.token_losses, tolerances.results[name])
                found[name] = expected.reduced(case, *pair, tokens, divisor, shares, roundoff)
            else:
                judged = inputs.kept if name in ("log_probs", "entropy") else None
                found[name] = expected.per_token(case, *pair, tolerances.results[name], judged)
        tolerance = tolerances.gradient()
        found |= zip(names, head.gradients(case, factors, exact.gradient, own.gradient, tolerance), strict=True)
        for spec in (spec for spec in self.keywords(case) if spec.differentiable):
            allowed = tolerance + expected.twice_error(own.gradient, exact.gradient)
            of_classes = options.OPTIONS[spec.name].gradient(case, exact.gradient, allowed)
            found[spec.name] = of_classes.allowing_non_finite(expected.overflows(own.gradient, exact.gradient).any(0))
        if inputs.kept.any() and divisor == 0:  # all class weights 0: PyTorch's gradient is 0 / 0
            found |= {name: found[name].allowing_non_finite(torch.tensor(True)) for name in found.keys() - case.returns}
        return found

    def hypotheses(self, case: Case, inputs: Inputs) -> Iterable[FaultHypothesis]:
        if case.problem.options.get("label_smoothing"):
            yield from other_conventions(case, self.conventions, "smoothing", "it smooths by the other convention")
        if "candidates" in case.problem.options:
            yield from sampled.hypotheses(case)
        is_plain_mean = case.problem.reduction == "mean" and means.shares(case, inputs) is None
        yield from token_weights.hypotheses(case, inputs, float(means.divisor(case, inputs)) if is_plain_mean else None)
        if case.problem.reduction != "mean" or not inputs.kept.numel():
            return
        if not (divisor := float(means.divisor(case, inputs))):
            words = "its mean over no tokens follows the other convention"
            yield from other_conventions(case, self.conventions, "all_ignored", words)
            return
        counts = {
            "all tokens, ignored ones too": inputs.kept.numel(),
            "the number of tokens, not their class weights": int(inputs.kept.sum()),
        }
        for words, count in counts.items():
            if count != divisor and is_plain_mean:
                yield FaultHypothesis(
                    f"the mean is over the wrong count: it divides by {words}", case, factor=count / divisor
                )


def _ignore_index(problem: Problem) -> int:
    return int(problem.options.get("ignore_index", -100))


def _labels(problem: Problem, row_source: RowSource, rows: Array) -> Array:
    if problem.targets == "soft":
        return patterns.soft_labels(row_source, problem.values.soft_labels)
    ids = patterns.targets(row_source, problem.targets, rows)
    ids[patterns.ignored(row_source, problem.ignored)] = _ignore_index(problem)
    return ids


def _candidates(case: Case, row_source: RowSource, rows: Array, labels: Array, bad_id: int | None) -> Array:
    """Draw the ``[tokens, k]`` ids of the classes that sampling kept. They include the target, unless it is ``bad_id``.

    Nothing was sampled for a prompt, so every second ignored token has none, unless the loss returns its softmax.
    """
    is_kept = labels != _ignore_index(case.problem)
    has_set = is_kept | ((~is_kept).cumsum() % 2 == 0) | ("softmax" in case.returns)
    ids = candidates.draw(case, row_source, rows, labels, has_set)
    if bad_id is not None and bad_id >= 0:
        # Half of its slots get other classes, so a list of one slot is left empty.
        others = np.setdiff1d(np.arange(row_source.classes), [bad_id])[: ids.shape[1] // 2]
        ids[bad_token(case)] = np.pad(others, (0, ids.shape[1] - len(others)), constant_values=candidates.PADDING)
    return ids


def _class_weight(problem: Problem, row_source: RowSource) -> Array:
    weight = row_source.rng.uniform(0.2, 3, row_source.classes)
    weight[3::17] = 0
    return CLASS_WEIGHTS[kind](weight) if (kind := problem.values.class_weights) else weight


# The reference


def _solve(case: Case, inputs: Inputs, raw: Tensor, classes_second: bool = False) -> Answer:
    """Compute the results and the gradient with plain torch, from the untransformed ``[tokens, columns]`` logits.

    In fp64 this is the reference. In the case's dtype, it shows how much error PyTorch itself has.
    """
    with torch.enable_grad():
        leaf = raw.detach().requires_grad_()
        results, token_losses = _results(case, inputs, options.applied(case, inputs, leaf), classes_second)
        upstream = {n: g.to(raw).reshape(results[n].shape) for n, g in means.upstream_of_one_copy(case, inputs).items()}
        (gradient,) = torch.autograd.grad([results[name] for name in upstream], leaf, list(upstream.values()))
    if "softmax" in results:
        results["softmax"] = F.pad(results["softmax"], (0, raw.shape[1] - case.partition.classes))
    if means.divisor(case, inputs) == 0:
        gradient = torch.zeros_like(gradient)
        if case.conventions["all_ignored"] == "zero":
            results["loss"] = torch.zeros(())
    whole = {name: value.detach().cpu().double() for name, value in results.items()}
    return Answer(whole, token_losses.detach().cpu().double(), gradient.cpu().double())


def _sum_over_the_count(case: Case, inputs: Inputs, raw: Tensor, judging: Judging) -> Answer:
    """Compute the mean as a data-parallel rank does: PyTorch's sum in the case's dtype, over all ranks' token count.

    This rounds the upstream gradient in other places than PyTorch's own mean does.
    """
    mesh, dtype = case.partition.mesh, TORCH_DTYPES[case.narrow_dtype or case.problem.dtype]
    ranks, count = mesh["dp"] * mesh["sp"] if case.conventions["combine"] == "mean" else 1, means.divisor(case, inputs)
    upstream = inputs.upstream | {"loss": (inputs.upstream["loss"].to(dtype) * ranks / float(count)).double() / ranks}
    as_a_sum = replace(case, problem=replace(case.problem, reduction="sum"))
    own = _solve(as_a_sum, replace(inputs, upstream=upstream), raw.to(judging.device, dtype))
    return replace(own, results=own.results | {"loss": own.results["loss"] / count})


def _results(case: Case, inputs: Inputs, logits: Tensor, classes_second: bool) -> tuple[dict[str, Tensor], Tensor]:
    """Return the results by name and the ``[tokens]`` losses, from transformed ``[tokens, classes]`` logits."""
    kept, reduction = inputs.kept.reshape(-1).to(logits.device), case.problem.reduction
    if inputs.ids is None:
        target = inputs.tensors["target"].to(logits).reshape(logits.shape)
    else:
        target = torch.where(kept, inputs.ids.reshape(-1).to(logits.device), -100)
    weight = inputs.tensors["class_weight"].to(logits) if "class_weight" in inputs.tensors else None

    def cross_entropy(weight: Tensor | None, **keywords: Any) -> Tensor:
        if not classes_second:
            return F.cross_entropy(logits, target, weight, **keywords)
        value = F.cross_entropy(logits.unsqueeze(-1), target.unsqueeze(-1), weight, **keywords)
        return value.squeeze(-1)

    def loss(reduction: str) -> Tensor:
        value = cross_entropy(weight, reduction=reduction, label_smoothing=smoothing(case))
        if z_loss := inputs.options.get("z_loss"):
            z = torch.where(kept, z_loss * logits.logsumexp(1) ** 2, 0)
            value = value + (z if reduction == "none" else z.sum() / means.divisor(case, inputs).item())
        return value

    token_losses, results = loss("none"), {}
    if (factors := token_weights.of(inputs)) is not None:
        token_losses = token_losses * factors.to(token_losses)
    if "loss" in case.returns:
        results["loss"] = token_losses if reduction == "none" else loss(reduction)
        if factors is not None and reduction != "none":
            divisor = means.divisor(case, inputs).to(token_losses)
            results["loss"] = token_losses.sum() / divisor.masked_fill(divisor == 0, math.nan)
        if (weighted := means.weighted(case, inputs, token_losses)) is not None:
            results["loss"] = weighted
    if "log_probs" in case.returns:
        results["log_probs"] = -cross_entropy(None, reduction="none")
    if "entropy" in case.returns:
        log_p = logits.log_softmax(1)
        results["entropy"] = -(log_p.exp() * log_p.masked_fill(log_p.exp() == 0, 0)).sum(1)
    if "softmax" in case.returns:
        results["softmax"] = logits.softmax(1)
    return results, token_losses
