"""Distillation from a teacher that arrives as its top k: log-probabilities and class ids, the same on every rank."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformance.losses import heads
from conformance.losses.cases import teachers
from conformance.losses.cases.case import Case
from conformance.losses.cases.choices import Teacher
from conformance.losses.cases.patterns import Array, RowSource
from conformance.losses.cases.problem import Family, Problem, edition, family
from conformance.losses.cases.table import SOME_MEAN
from conformance.losses.cases.tensors import Axis, Inputs, Spec
from conformance.losses.declaration import Adapter
from conformance.losses.operations import distillation, distillation_families
from conformance.losses.operations.base import Answer, Judging, bad_token
from conformance.losses.operations.distillation import Distillation
from conformance.losses.tolerances.divergence import Side
from conformance.losses.tolerances.expected import Expected
from conformance.losses.tolerances.rounding import FP64_UNIT
from conformance.losses.tolerances.softmax import magnitude

LOG_PROBS, IDS = (
    Spec(name, (Axis.TOKENS, Axis.WHOLE), last_axis="top-k slot") for name in ("teacher_log_probs", "teacher_ids")
)
# In a ragged top k, both models give this class a probability of 0, so that the reference can take it for the padding.
_MASKED_CLASS = 1
_CAPPED = {each.problem.name for each in distillation_families.SOFT_CAPS}


def _rename_teacher_input(entry: Family) -> Family:
    """Return the test case ``entry`` with its references to the input "teacher" renamed to "teacher_log_probs"."""
    problem = entry.problem
    dtypes = {LOG_PROBS.name: problem.dtypes["teacher"]} if problem.dtypes else {}
    spoiled = problem.non_finite and tuple(LOG_PROBS.name if word == "teacher" else word for word in problem.non_finite)
    return replace(entry, problem=replace(problem, dtypes=dtypes, non_finite=spoiled))


class TopKDistillation(Distillation):
    name = "top_k_distillation"
    layouts = ("vocab", "batch")
    families = (
        *(
            _rename_teacher_input(each)
            for each in distillation_families.FAMILIES
            if each.problem.name not in _CAPPED and not each.problem.teacher.ties
        ),
        *edition(2, family("unsorted_ids", "fp32", "fp32 bf16", teacher=Teacher(unsorted=True))),
        *edition(3, family("padded_ids", "fp32", "fp32 bf16", teacher=Teacher(padding=2), scale=2.0)),
        *edition(3, family("ragged_ids", "fp32", "fp32 bf16", teacher=Teacher(ragged=True), head="logits")),
        *edition(3, family("ragged_ids_options", "fp32", "fp32 bf16", teacher=Teacher(ragged=True), head="logits",
                           options={"temperature": 2.0}, split="ragged", padding="few", optional=True, **SOME_MEAN)),
    )  # fmt: skip
    features = Distillation.features - {"top_k", "softcap"}
    own_options: Mapping[str, tuple[float | bool, ...]] = {"beta": Distillation.own_options["beta"]}
    fuzzed_fields: Mapping[str, tuple[Any, ...]] = {
        **Distillation.fuzzed_fields,
        "teacher.k": (None, 1, 20, 10**9),
        "teacher.unsorted": (False, True),
    }

    def arguments(self, head: str, conventions: Mapping[str, str]) -> list[Spec]:
        return [*(spec for spec in super().arguments(head, conventions) if spec.factor), LOG_PROBS, IDS]

    def fit(self, problem: Problem, adapter: Adapter) -> Problem:
        """Move ``top_k`` from the options to ``teacher.k``: here it is the teacher's tensors' width, not a keyword."""
        problem = super().fit(problem, adapter)
        keywords = dict(problem.options)
        k = keywords.pop("top_k", 4)
        teacher = replace(problem.teacher, k=problem.teacher.k or int(k))
        return replace(problem, options=keywords, teacher=teacher, needs=problem.needs - {"top_k"})

    def reads_ids(self, returns: Any) -> bool:
        return True

    def k(self, case: Case) -> int:
        assert case.problem.teacher.k is not None
        return min(case.problem.teacher.k, case.partition.classes)

    def _teacher_names(self, case: Case) -> list[str]:
        return [LOG_PROBS.name]

    def _teacher_format(self, case: Case) -> str:
        return "log_probs"

    def _scales_teacher(self, case: Case) -> bool:
        """Return whether the loss must divide the teacher by the temperature.

        Without the other classes, that is possible only if the top k are renormalised.
        """
        return super()._scales_teacher(case) and case.conventions["top_k"] == "renormalised"

    def _draw_arrays(self, case: Case, row_source: RowSource, bad_id: int | None) -> list[Array]:
        student, rows, _, teacher = distillation.drawn(case, row_source)
        rows, teacher = teachers.masked(case, rows, teachers.favouring(row_source, case.problem.targets, teacher))
        if case.problem.teacher.ragged:
            rows[:, _MASKED_CLASS] = teacher[:, _MASKED_CLASS] = -math.inf
        ids = teachers.top(teacher, self.k(case))
        ids = row_source.rng.permuted(ids, axis=1) if case.problem.teacher.unsorted else ids
        temperature = 1 if self._scales_teacher(case) else case.problem.options.get("temperature", 1)
        logs = np.take_along_axis(teachers.log_probs(teacher, temperature), ids, axis=1)
        if (case.conventions["divergence"], case.conventions["top_k"]) == ("reverse_kl", "tail"):
            logs = logs + math.log(0.9)  # a tail that rounds to 0 would make the loss infinite
        if bad_id is not None:
            ids[bad_token(case), -1] = bad_id
        if case.problem.teacher.ragged:
            k = self.k(case)  # every length in turn, starting from neither the longest nor the shortest
            unused = np.arange(k) >= k - (np.arange(len(ids))[:, None] + k // 2) % k
            logs[unused], ids[unused] = -math.inf, -1
        slots = (0, 0), (0, case.problem.teacher.padding)
        logs, ids = np.pad(logs, slots, constant_values=-math.inf), np.pad(ids, slots, constant_values=-1)
        student = student if heads.of(case).is_fused else heads.of(case).factored(case, rows)
        return [*student, logs, ids.astype(np.int32 if case.problem.int32 else np.int64)]

    def _teacher_input(self, case: Case, inputs: Inputs) -> Tensor:
        return inputs.tensors[LOG_PROBS.name][..., : self.k(case)].double().reshape(-1, self.k(case))

    def _top_k_ids(self, case: Case, inputs: Inputs, given: Tensor) -> Tensor:
        ids = inputs.tensors[IDS.name][..., : self.k(case)].long().reshape(given.shape)
        return ids.masked_fill(ids == -1, _MASKED_CLASS) if case.problem.teacher.ragged else ids

    def _teacher(self, case: Case, inputs: Inputs, given: Tensor, ids: Tensor | None) -> tuple[Tensor, None]:
        if case.conventions["top_k"] == "renormalised":
            return (given / self._temperature(case, inputs)).log_softmax(1), None
        if case.conventions["top_k"] == "raw":
            return given, None
        rest = _tail_log_prob(given)
        if case.conventions["divergence"] != "jsd":  # the JSD is finite even if only one side has a tail
            rest = rest.masked_fill(self._both_tails_empty(case, inputs).to(rest.device), -math.inf)
        return torch.cat([given, rest], 1), None

    def _relax_expected(
        self, case: Case, inputs: Inputs, found: dict[str, Expected], exact: Answer, given: Tensor
    ) -> dict[str, Expected]:
        """Also accept non-finite results if the ids are padded, or no token has any probability outside its top k.

        There, a loss that takes the teacher's rounding remainder for such a probability finds the divergence infinite,
        which is not a fault. Nor is it one to take the padding's -1 for a bad class id, and give NaN.
        """
        found = super()._relax_expected(case, inputs, found, exact, given)
        has_no_tails = case.conventions["top_k"] == "tail" and self._both_tails_empty(case, inputs).all()
        if not (has_no_tails or case.problem.teacher.padding or case.problem.teacher.ragged):
            return found
        return {name: each.allowing_non_finite(torch.tensor(True)) for name, each in found.items()}

    def _both_tails_empty(self, case: Case, inputs: Inputs) -> Tensor:
        """Return a ``[tokens, 1]`` mask of the tokens at which neither model has probability outside the top k.

        The teacher may have a remainder from the rounding of its log-probabilities, which must not make the reference
        infinite.
        """
        logs = self._teacher_input(case, inputs)
        student = self._student(case, inputs)[:, : case.partition.classes]
        others = student.scatter(1, self._top_k_ids(case, inputs, logs), -math.inf)
        moved = torch.finfo(inputs.tensors[LOG_PROBS.name].dtype).eps * logs.exp() * (1 + magnitude(logs))
        rounding = moved.sum(1, keepdim=True) + FP64_UNIT  # of the log-probabilities, and of our own sum of them
        return (others == -math.inf).all(1, keepdim=True) & (_tail_log_prob(logs).exp() <= rounding)

    def _teacher_side(self, case: Case, inputs: Inputs, ids: Tensor | None, judging: Judging) -> Side:
        side = Side.from_log_probs(case, self._teacher_input(case, inputs) / self._temperature(case, inputs))
        if case.conventions["top_k"] == "renormalised":
            return side.renormalised(case)
        return side.with_rest(case, _tail_log_prob(side.log)) if case.conventions["top_k"] == "tail" else side

    def _temperature(self, case: Case, inputs: Inputs) -> float:
        return inputs.options.get("temperature", 1.0) if self._scales_teacher(case) else 1.0


def _tail_log_prob(logs: Tensor) -> Tensor:
    """Return the ``[tokens, 1]`` ``log(1 - sum(exp(logs)))``, or -inf where rounded probabilities sum to 1 or more."""
    return (1 - logs.exp().sum(1, keepdim=True)).clamp(min=0).log()
