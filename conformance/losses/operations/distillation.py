"""The distillation operation: a divergence between student and teacher, over all classes or the teacher's top k."""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.engine.problems import Unsupported
from conformance.losses import heads, options
from conformance.losses.cases import drawing, patterns, teachers
from conformance.losses.cases.case import Case
from conformance.losses.cases.choices import HiddenStates
from conformance.losses.cases.hypotheses import FaultHypothesis, other_conventions
from conformance.losses.cases.patterns import Array, RowSource
from conformance.losses.cases.problem import Problem
from conformance.losses.cases.tensors import PER_TOKEN, Inputs, Spec
from conformance.losses.declaration import Adapter
from conformance.losses.operations import means
from conformance.losses.operations.base import Answer, Judging, Operation, plain_options
from conformance.losses.operations.distillation_families import ALL_CLASSES, FAMILIES, TEACHER_ROWS, TOP_5
from conformance.losses.tolerances import divergence, expected, rounding
from conformance.losses.tolerances.divergence import Side
from conformance.losses.tolerances.expected import Expected

MASK = Spec("mask", PER_TOKEN, keyword=True)


class Distillation(Operation):
    name = "distillation"
    layouts: tuple[str, ...] = ("vocab", "sequence", "batch")
    families = tuple(each for each in FAMILIES if not each.problem.int32)
    features = frozenset({"temperature", "mask", "beta", "top_k", "softcap"})
    conventions: Mapping[str, tuple[str, ...]] = {
        "divergence": ("forward_kl", "reverse_kl", "jsd", "soft_cross_entropy"),
        "teacher": ("logits", "log_probs", "probs"),
        "temperature_scale": ("none", "squared"),
        "teacher_temperature": ("here", "done"),
        "top_k": ("raw", "renormalised", "tail"),
        "class_sum": ("whole", "partial"),
        "all_ignored": ("nan", "zero"),
    }
    ignoring = "mask"
    own_options: Mapping[str, tuple[float | bool, ...]] = {"beta": (0.1, 0.5, 0.9), "top_k": (1, 3, 20, ALL_CLASSES)}
    fuzzed_fields: Mapping[str, tuple[Any, ...]] = {
        "teacher.rows": ("normal", *teachers.ALIKE, *TEACHER_ROWS),
        "teacher.offset": (None, 1, -1),
        "teacher.scale": (None, 0.1, 30.0),
    }

    def arguments(self, head: str, conventions: Mapping[str, str]) -> list[Spec]:
        factors = heads.HEADS[head].factors(conventions)
        if len(factors) == 1:
            return [replace(factors[0], name="student"), Spec("teacher", factors[0].axes)]
        return [*factors, *(Spec(f"teacher_{spec.name}", spec.axes) for spec in factors)]

    def keywords(self, case: Case) -> list[Spec]:
        return [MASK] if case.problem.ignored else []

    def results(self, case: Case) -> list[Spec]:
        return [replace(spec, partial=case.conventions["class_sum"] == "partial") for spec in super().results(case)]

    def specs(self, case: Case) -> dict[str, Spec]:
        specs = super().specs(case)
        requiring_grad = self._teacher_names(case) if case.problem.teacher.requires_grad else ()
        return specs | {name: replace(specs[name], differentiable=True, constant=True) for name in requiring_grad}

    def fit(self, problem: Problem, adapter: Adapter) -> Problem:
        if problem.optional and "softcap" not in problem.needs:  # only a family that is made for the cap gets it
            problem = replace(problem, options={n: value for n, value in problem.options.items() if n != "softcap"})
        is_normalised = adapter.conventions["teacher"] != "logits" and not heads.HEADS[problem.head].is_fused
        if "softcap" in problem.options and "softcap" in adapter.supports and is_normalised:
            raise Unsupported("takes the teacher as probabilities or log-probabilities, to which softcap cannot apply")
        # A z_loss marks the shared problems that ask for every option. Add distillation's options to the small ones.
        if problem.optional and problem.options.get("z_loss") and math.prod(problem.tokens) < 100:
            return replace(problem, options={**problem.options, "beta": 0.3, **({} if problem.non_finite else TOP_5)})
        return problem

    def is_well_defined(self, problem: Problem) -> bool:
        cut = "top_k" in problem.options and (problem.non_finite is not None or problem.rows == "lowest_columns")
        product = heads.HEADS[problem.head].is_fused and problem.rows.startswith("masked")
        # A soft cap creates ties in the top k, and libraries differ on whether it makes an infinite logit finite.
        is_finite = problem.non_finite is None and not problem.rows.startswith("masked")
        capped = "softcap" in problem.options and ("top_k" in problem.options or not is_finite)
        return super().is_well_defined(problem) and not (
            cut or product or capped or "-inf" in (problem.non_finite or ())
        )

    def k(self, case: Case) -> int | None:
        """Return the number of top classes, at most the vocabulary size, or None if there is no top k."""
        k = case.problem.options.get("top_k")
        return None if k is None else min(int(k), case.partition.classes)

    def draw(self, case: Case, row_source: RowSource, bad_id: int | None) -> Inputs:
        arrays, specs = self._draw_arrays(case, row_source, bad_id), self.specs(case)
        tensors = {
            name: drawing.as_tensor(case, specs[name], array) for name, array in zip(specs, arrays, strict=False)
        }
        kept = torch.from_numpy(~patterns.ignored(row_source, case.problem.ignored)).view(case.tokens)
        tensors |= {"mask": kept} if case.problem.ignored else {}
        keywords = plain_options(case) | ({"top_k": self.k(case)} if "top_k" in case.problem.options else {})
        return Inputs(tensors, keywords, drawing.upstream(case, row_source.rng, self.results(case), kept), kept)

    def expect(self, case: Case, inputs: Inputs, judging: Judging) -> dict[str, Expected]:
        head = heads.of(case)
        names = list(self.specs(case))[: len(head.factors(case.conventions))]
        factors = [inputs.tensors[name] for name in names]
        raw, given = head.logits(factors), self._teacher_input(case, inputs)
        ids = self._top_k_ids(case, inputs, given)
        exact, own = judging.answers(case, functools.partial(self._solve, case, inputs, ids, False), raw, given)
        if own is not exact:  # allow the worse of two torch formulas: exp(log_softmax), and softmax
            other = judging.answers(case, functools.partial(self._solve, case, inputs, ids, True), raw, given)[1]
            own = exact.farther(own, other)

        usable = raw.nan_to_num(0, 0, -math.inf)  # a NaN outside the top k need not reach the result
        logits = options.carried(case, inputs, usable, head.logits_error(case, factors, raw), judging.strict)
        values, flow = self._tolerances(case, inputs, ids, Side.from_logits(case, logits), judging)
        scale, divisor, kept = _scale(case, inputs), means.divisor(case, inputs), inputs.kept.reshape(-1)
        shares, roundoff = means.shares(case, inputs), means.roundoff(case, judging.strict)
        weight = (means.upstream_of_one_copy(case, inputs)["loss"].abs() * inputs.kept).reshape(-1, 1) * scale
        weight = weight / divisor.clamp(min=1) if shares is None else weight * shares[:, None]
        error = flow.error + roundoff * flow.size if roundoff else flow.error
        tolerance = logits.gradient_tolerance(weight * error, weight * flow.size)
        tolerance = F.pad(tolerance + rounding.flushed(case) * (1 + weight), (0, raw.shape[1] - tolerance.shape[1]))

        loss = expected.per_token(case, exact.token_losses, own.token_losses, torch.where(kept, values * scale, 0))
        if case.problem.reduction != "none":
            loss = expected.reduced(case, exact.results["loss"], own.results["loss"], loss, divisor, shares, roundoff)
        found = dict(zip(names, head.gradients(case, factors, exact.gradient, own.gradient, tolerance), strict=True))
        found = self._relax_expected(case, inputs, found | {"loss": loss}, exact, given)
        for name in self._teacher_names(case):
            zeros = torch.zeros_like(inputs.tensors[name], dtype=torch.float64)
            found[name] = Expected(zeros, zeros)
        return found

    def hypotheses(self, case: Case, inputs: Inputs) -> Iterable[FaultHypothesis]:
        problem, choices = case.problem, self.conventions
        if problem.teacher.masked:  # another divergence may be infinite here, with no gradient to compare
            return
        yield from other_conventions(case, choices, "divergence", "it computes the divergence {!r}")
        if case.grouping.size > 1:
            yield from other_conventions(case, choices, "class_sum", "each rank returns the {} loss")
        if self.k(case):
            yield from other_conventions(case, choices, "top_k", "its top k follow the convention {!r}")
        if problem.options.get("temperature", 1) != 1:
            words = "it scales by the temperature as in the convention {!r}"
            yield from other_conventions(case, choices, "temperature_scale", words)
            words = "the teacher's temperature is applied as in the convention {!r}"
            yield from other_conventions(case, choices, "teacher_temperature", words)
        if beta := inputs.options.get("beta"):
            flipped = {"beta": 1 - beta}
            yield FaultHypothesis(
                "it takes beta for the student's weight", case, inputs=lambda x: replace(x, options=x.options | flipped)
            )
        if self._teacher_format(case) == "probs":
            yield from other_conventions(case, {"teacher": ("logits",)}, "teacher", "it takes the teacher for {}")
        is_plain_mean = problem.reduction == "mean" and means.shares(case, inputs) is None
        if is_plain_mean and 0 < (count := int(inputs.kept.sum())) < inputs.kept.numel():
            yield FaultHypothesis(
                "the mean is over all tokens, masked ones too", case, factor=inputs.kept.numel() / count
            )

    def _student(self, case: Case, inputs: Inputs) -> Tensor:
        """Compute the student's ``[tokens, columns]`` logits in fp64."""
        return heads.of(case).logits([inputs.tensors[name] for name, spec in self.specs(case).items() if spec.factor])

    # The teacher. A subclass whose teacher arrives in another form overrides these methods.

    def _teacher_names(self, case: Case) -> list[str]:
        """Return the names of the teacher's floating-point inputs."""
        return [spec.name for spec in self.arguments(case.problem.head, case.conventions) if not spec.factor]

    def _teacher_format(self, case: Case) -> str:
        """Return the form in which the loss gets the teacher: "logits", "log_probs" or "probs"."""
        return "logits" if heads.of(case).is_fused else case.conventions["teacher"]

    def _scales_teacher(self, case: Case) -> bool:
        """Return whether the loss must divide the teacher's logits by the temperature."""
        return case.conventions["teacher_temperature"] == "here"

    def _teacher_case(self, case: Case) -> Case:
        """Return ``case`` with only the options that the loss must apply to the teacher."""
        return case if self._scales_teacher(case) else case.without_option("temperature")

    def _draw_arrays(self, case: Case, row_source: RowSource, bad_id: int | None) -> list[Array]:
        """Draw the positional inputs, the student's and then the teacher's, with the token axes flattened."""
        head, k, form = heads.of(case), self.k(case), self._teacher_format(case)
        student, rows, teacher, teacher_rows = drawn(case, row_source)
        if head.is_fused and not k:
            return [*student, *teacher]
        rows, teacher_rows = teachers.masked(
            case, rows, teachers.favouring(row_source, case.problem.targets, teacher_rows)
        )
        if k and case.problem.teacher.ties:
            rows, teacher_rows = teachers.tied(case, rows, teacher_rows, k)
        elif k:
            teacher_rows = teachers.with_a_clear_top(case, teacher_rows, k)
        student = student if head.is_fused else head.factored(case, rows)
        if form == "logits":
            return [*student, *head.factored(case, teacher_rows)]
        logs = teachers.log_probs(
            teacher_rows, 1 if self._scales_teacher(case) else case.problem.options.get("temperature", 1)
        )
        logs = np.pad(logs, ((0, 0), (0, case.partition.columns - row_source.classes)), constant_values=-math.inf)
        return [*student, teachers.probs(case, logs) if form == "probs" else logs]

    def _teacher_input(self, case: Case, inputs: Inputs) -> Tensor:
        """Return the teacher's ``[tokens, columns]`` values in fp64, in the form in which the loss gets them."""
        return heads.of(case).logits([inputs.tensors[name] for name in self._teacher_names(case)])

    def _top_k_ids(self, case: Case, inputs: Inputs, given: Tensor) -> Tensor | None:
        """Return the ``[tokens, k]`` ids of the teacher's top k, or None if the divergence is over all classes."""
        return given[:, : case.partition.classes].topk(k).indices if (k := self.k(case)) else None

    def _logits(self, case: Case, given: Tensor) -> Tensor:
        """Convert the teacher's values to logits, by taking the log if they are probabilities."""
        return given.log() if self._teacher_format(case) == "probs" else given

    def _teacher(self, case: Case, inputs: Inputs, given: Tensor, ids: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the teacher's log-probabilities at the compared classes, and its softmax (None with a top k)."""
        z = options.applied(self._teacher_case(case), inputs, self._logits(case, given))
        return _compared_log_probs(case, z, ids), (z.softmax(1) if ids is None else None)

    def _teacher_side(self, case: Case, inputs: Inputs, ids: Tensor | None, judging: Judging) -> Side:
        """Return the teacher's log-probabilities at the compared classes, with the errors that a loss may have."""
        head, factors = heads.of(case), [inputs.tensors[name] for name in self._teacher_names(case)]
        z, tempered = self._logits(case, self._teacher_input(case, inputs)), self._teacher_case(case)
        logits = options.carried(tempered, inputs, z, head.logits_error(case, factors, z), judging.strict)
        normalised = self._teacher_format(case) != "logits" and tempered.problem.options.get("temperature", 1) == 1
        return _compared_side(case, Side.from_logits(case, logits, normalised), ids)

    # The reference and its tolerance

    def _solve(
        self, case: Case, inputs: Inputs, ids: Tensor | None, by_softmax: bool, raw: Tensor, given: Tensor
    ) -> Answer:
        """Compute the loss and gradient with plain torch, from the student's logits ``raw`` and the teacher ``given``.

        With ``by_softmax``, a forward KL or soft cross-entropy over all classes takes the teacher's probabilities from
        ``softmax`` instead of ``exp(log_softmax)``. The two round differently.
        """
        kept, reduction = inputs.kept.reshape(-1).to(raw.device), case.problem.reduction
        ids = None if ids is None else ids.to(raw.device)
        teacher, softmax = self._teacher(case, inputs, given, ids)
        kind = case.conventions["divergence"]
        with torch.enable_grad():
            leaf = raw.detach().requires_grad_()
            student = _compared_log_probs(case, options.applied(case, inputs, leaf), ids)
            terms = _terms(kind, teacher, student, inputs.options.get("beta", 0.5))
            if by_softmax and softmax is not None and kind in ("forward_kl", "soft_cross_entropy"):
                own = torch.xlogy(softmax, softmax) if kind == "forward_kl" else 0
                terms = own - softmax * student.masked_fill(softmax == 0, 0)
            losses = torch.where(kept, terms.sum(1) * _scale(case, inputs), 0)
            loss = losses if reduction == "none" else losses.sum() / max(float(means.divisor(case, inputs)), 1)
            if (weighted := means.weighted(case, inputs, losses)) is not None:
                loss = weighted
            upstream = means.upstream_of_one_copy(case, inputs)["loss"].to(loss).reshape(loss.shape)
            (gradient,) = torch.autograd.grad(loss, leaf, upstream)
        whole = [each.detach().cpu().double() for each in (loss, losses, gradient)]
        return Answer({"loss": whole[0]}, *whole[1:])

    def _tolerances(
        self, case: Case, inputs: Inputs, ids: Tensor | None, student: Side, judging: Judging
    ) -> tuple[Tensor, divergence.Flow]:
        """Return the ``[tokens]`` tolerance of the divergence, and the magnitude and error of its gradient.

        The gradient is with respect to the student's transformed logits.
        """
        teacher, cut = self._teacher_side(case, inputs, ids, judging), _compared_side(case, student, ids)
        if ids is not None and case.conventions["top_k"] == "tail" and case.problem.teacher.has_a_sure_student:
            cut = student.with_summed_rest(case, ids, _tail_log_prob(student.log, ids))
        values, flow = divergence.of_terms(
            case, case.conventions["divergence"], teacher, cut, inputs.options.get("beta", 0.5)
        )
        if ids is not None and case.conventions["top_k"] == "tail":
            flow = flow.from_the_rest(case, ids, student, cut)
        elif ids is not None:
            flow = (flow.through(case, cut) if case.conventions["top_k"] == "renormalised" else flow).scattered(
                ids, student.log
            )
        return values, flow.through(case, student)

    def _relax_expected(
        self, case: Case, inputs: Inputs, found: dict[str, Expected], exact: Answer, given: Tensor
    ) -> dict[str, Expected]:
        """Return ``found``, the expected tensors by name, loosened wherever correct losses may differ."""
        problem = case.problem
        if not means.divisor(case, inputs) and case.conventions["all_ignored"] == "nan":
            return {name: entry.allowing_non_finite(torch.tensor(True)) for name, entry in found.items()}
        if problem.teacher.masked:  # a token whose loss is infinite has no gradient
            finite = exact.token_losses.isfinite().view(*case.tokens, 1).expand(found["student"].value.shape)
            found["student"] = replace(found["student"], judged=finite)
            found["loss"] = replace(found["loss"], lenient=~found["loss"].value.isfinite())
        if problem.non_finite and self.k(case) and case.conventions["top_k"] == "renormalised":
            # The other classes don't count, but a loss may take the softmax over all classes first.
            spoiled = ~self._student(case, inputs).isfinite().all(-1).view(case.tokens)
            found["loss"] = replace(found["loss"], lenient=spoiled if problem.reduction == "none" else spoiled.any())
        if problem.teacher.ties and (k := self.k(case)):
            level = given == given[:, : case.partition.classes].topk(k).values[:, -1:]
            found["student"] = replace(found["student"], interchangeable=level.view(found["student"].value.shape))
        return found


def drawn(case: Case, row_source: RowSource) -> tuple[list[Array], Array, list[Array], Array]:
    """Draw a distillation's random inputs, as (student inputs, student logits, teacher inputs, teacher logits).

    The logits are ``[tokens, classes]``. The inputs are ``[padded logits]``, or ``[hidden, weight]`` for a fused loss.
    """
    head, problem, asked = heads.of(case), case.problem, case.problem.teacher
    student, rows = head.draw(case, row_source)
    if asked.rows == "equal_at_first":  # tokens whose divergence is 0 still count in a mean
        teacher_rows = np.where(np.arange(len(rows))[:, None] < len(rows) // 2, rows, drawing.rows(case, row_source))
        return student, rows, head.factored(case, teacher_rows), teacher_rows
    if asked.rows in teachers.ALIKE:
        near = 0 if asked.rows == "equal" else 0.03 if case.narrow_dtype else 0.001
        teacher = [*student[:-1], student[-1] + near * row_source.rng.standard_normal(student[-1].shape)]
        teacher_rows = head.logits(list(map(torch.from_numpy, teacher))).numpy()[:, : row_source.classes]
        return student, rows, teacher, teacher_rows
    offset = problem.offset if asked.offset is None else asked.offset
    wider = HiddenStates(problem.hidden.width + 8)
    problem = replace(problem, rows=asked.rows, offset=offset, hidden=wider)
    row_source = replace(row_source, scale=row_source.scale if asked.scale is None else asked.scale)
    teacher, teacher_rows = head.draw(replace(case, problem=problem), row_source)
    if asked.has_a_sure_student:
        rows = teachers.sure_student(rows, teacher_rows)
        student = head.factored(case, rows)
    return student, rows, teacher, teacher_rows


def _scale(case: Case, inputs: Inputs) -> float:
    """Return the factor on the loss: the squared temperature under ``temperature_scale="squared"``, otherwise 1."""
    return inputs.options.get("temperature", 1.0) ** 2 if case.conventions["temperature_scale"] == "squared" else 1.0


def _compared_log_probs(case: Case, logits: Tensor, ids: Tensor | None) -> Tensor:
    """Return the log-probabilities over which the divergence is summed.

    They are ``[tokens, classes]`` without ``ids``, else ``[tokens, k]``, plus one tail column under ``top_k="tail"``.
    """
    if ids is not None and case.conventions["top_k"] == "renormalised":
        return logits.gather(1, ids).log_softmax(1)
    logs = logits.log_softmax(1)
    if ids is None:
        return logs
    return torch.cat(
        [logs.gather(1, ids), *([_tail_log_prob(logs, ids)] if case.conventions["top_k"] == "tail" else [])], 1
    )


def _tail_log_prob(logs: Tensor, ids: Tensor) -> Tensor:
    """Return the ``[tokens, 1]`` log of the total probability of the classes outside ``ids``."""
    others = logs.scatter(1, ids, -math.inf)
    none = (others == -math.inf).all(1, keepdim=True)
    return others.masked_fill(none, 0).logsumexp(1, keepdim=True).masked_fill(none, -math.inf)


def _compared_side(case: Case, side: Side, ids: Tensor | None) -> Side:
    """Select from ``side`` the classes over which the divergence is summed, as ``_compared_log_probs`` does."""
    if ids is None:
        return side
    if case.conventions["top_k"] == "tail":
        return side.at(ids).with_rest(case, _tail_log_prob(side.log, ids))
    return side.at(ids) if case.conventions["top_k"] == "raw" else side.at(ids).renormalised(case)


def _terms(kind: str, teacher: Tensor, student: Tensor, beta: float) -> Tensor:
    """Return each class's term of the divergence ``kind``, from the teacher's and the student's log-probabilities.

    A class whose weight is 0 adds 0, and has no gradient.
    """

    def weighted(weights: Tensor, other: Tensor, own_log: bool = True) -> Tensor:
        dead = weights == -math.inf
        return weights.exp() * (weights.masked_fill(dead, 0) * own_log - other.masked_fill(dead, 0))

    if kind == "jsd":
        neither = (teacher == -math.inf) & (student == -math.inf)
        mixture = torch.logaddexp(teacher.masked_fill(neither, 0) + math.log(beta), student + math.log1p(-beta))
        return beta * weighted(teacher, mixture) + (1 - beta) * weighted(student, mixture)
    return weighted(student, teacher) if kind == "reverse_kl" else weighted(teacher, student, kind == "forward_kl")
