"""The tolerance of a divergence between two distributions, and of its gradient with respect to the student.

A divergence near 0 is a difference of large terms, so the tolerance scales with the terms and not with the result.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.losses.cases.case import Case
from conformance.losses.tolerances import rounding
from conformance.losses.tolerances.softmax import APPROXIMATIONS, Logits, Softmax, magnitude


@dataclass(frozen=True)
class Side:
    """The teacher's or student's ``[tokens, classes]`` log-probabilities, with the errors a correct loss may have."""

    log: Tensor
    error: Tensor  # absolute error of the log-probability
    slack: Tensor  # absolute error of the probability

    @classmethod
    def of(cls, case: Case, log: Tensor, error: Tensor) -> "Side":
        """Build a side from log-probabilities and their error, deriving the error of the probabilities."""
        p, error = log.exp(), error.expand(log.shape)
        moved = torch.maximum((log + error).clamp(max=math.log(2)).exp() - p, -p * (-error).expm1())
        return cls(log, error, moved + p.clamp(max=rounding.flushed(case)))

    @classmethod
    def from_logits(cls, case: Case, logits: Logits, normalised: bool = False) -> "Side":
        """Build a side from the log-softmax of ``logits``.

        ``normalised`` means that the input already holds log-probabilities. A loss may then use them without
        normalising, although rounding has moved the probabilities' sum away from 1.
        """
        rows = Softmax(case, logits)
        return cls.of(case, rows.log_p, rows.log_p_error + (rows.lse.abs() if normalised else 0))

    @classmethod
    def from_log_probs(cls, case: Case, log: Tensor) -> "Side":
        return cls.of(
            case, log, (4 * rounding.unit(case) + rounding.softmax_unit(case)) * (magnitude(log) + APPROXIMATIONS)
        )

    @property
    def high(self) -> Tensor:
        """The largest probability that a correct loss may compute."""
        return self.log.exp() + self.slack

    def at(self, ids: Tensor) -> "Side":
        """Select the classes ``ids``, of shape ``[tokens, k]``."""
        return Side(*(each.gather(1, ids) for each in (self.log, self.error, self.slack)))

    def renormalised(self, case: Case) -> "Side":
        return Side.from_logits(case, Logits(self.log, self.error, self.log.new_ones(()), self.log.new_zeros(())))

    def with_rest(self, case: Case, log_rest: Tensor) -> "Side":
        """Append a tail class for all the unselected classes, with the ``[tokens, 1]`` log-probability ``log_rest``.

        A loss may compute the tail's probability as 1 minus the others, and clamp the result.
        """
        slack, rest = self.slack.sum(1, keepdim=True) + _summing(case, self.log), log_rest.exp()
        lost = magnitude(log_rest) - math.log(rounding.flushed(case))
        error = torch.where(rest > 2 * slack, slack / (rest - slack), lost) + self.error.amax(1, keepdim=True)
        pairs = (self.log, log_rest), (self.error, error), (self.slack, slack)
        return Side(*(torch.cat(pair, 1) for pair in pairs))

    def with_summed_rest(self, case: Case, ids: Tensor, log_rest: Tensor) -> "Side":
        """Select the classes ``ids``, and append a tail class that is summed from the others, however small it is."""
        own = _summing(case, self.log) + 4 * rounding.unit(case) * (magnitude(log_rest) + APPROXIMATIONS)
        chosen, error = self.at(ids), self.error.amax(1, keepdim=True) + own
        return Side.of(case, torch.cat([chosen.log, log_rest], 1), torch.cat([chosen.error, error], 1))


@dataclass(frozen=True)
class Flow:
    """A gradient's magnitude and error, element by element."""

    size: Tensor
    error: Tensor

    def through(self, case: Case, softmax: Side) -> "Flow":
        """Back-propagate through the log-softmax whose output is ``softmax``, from log-probabilities to logits."""
        size, error = self.size.sum(1, keepdim=True), self.error.sum(1, keepdim=True)
        spread = softmax.slack * size + softmax.high * (error + _summing(case, self.size) * size)
        return Flow(self.size + softmax.log.exp() * size, self.error + spread)

    def scattered(self, ids: Tensor, like: Tensor) -> "Flow":
        """Scatter the ``[tokens, k]`` values to the columns ``ids`` of zeros shaped as ``like``."""
        return Flow(*(torch.zeros_like(like).scatter(1, ids, each) for each in (self.size, self.error)))

    def from_the_rest(self, case: Case, ids: Tensor, student: Side, with_rest: Side) -> "Flow":
        """Back-propagate from the top k and the tail, ``[tokens, k + 1]``, to the log-probabilities of all classes.

        The tail is one class for all those outside ``ids``. ``student`` has all classes; ``with_rest``, top k and tail.
        """
        size, error = self.size[:, -1:], self.error[:, -1:]
        log_rest, slack = with_rest.log[:, -1:], with_rest.slack[:, -1:]
        # The relative error of dividing by the tail probability. Computed as 1 minus the others, the tail is 0 or at
        # least a roundoff.
        quotient_error = (slack / (log_rest.exp() - slack).clamp(min=rounding.unit(case) / 4)).clamp(max=1e4)
        if case.problem.teacher.has_a_sure_student:  # whose tail must be summed
            quotient_error = with_rest.error[:, -1:]
        share = (student.log - log_rest).exp().nan_to_num(0, 0).scatter(1, ids, 0)
        errors = share * (error + size * student.error) + (size + error) * quotient_error * (share + student.high)
        chosen = Flow(self.size[:, :-1], self.error[:, :-1]).scattered(ids, share)
        return Flow(chosen.size + size * share, chosen.error + errors)


def of_terms(case: Case, divergence: str, teacher: Side, student: Side, beta: float) -> tuple[Tensor, Flow]:
    """Return the ``[tokens]`` tolerance of the divergence, and the magnitude and error of its gradient.

    The gradient is with respect to the student's log-probabilities. ``beta`` is the teacher's weight in "jsd".
    """
    if divergence == "jsd":
        mixture = _mixture(case, teacher, student, beta)
        (first, _), (second, flow) = _weighted(case, teacher, mixture), _weighted(case, student, mixture)
        # Autograd adds terms through the mixture that cancel, each up to the student's probability.
        cancelling = student.high * (2 * mixture.error + student.error) + torch.minimum(student.high, teacher.slack)
        return beta * first + (1 - beta) * second, Flow(flow.size * (1 - beta), (flow.error + cancelling) * (1 - beta))
    if divergence == "reverse_kl":
        return _weighted(case, student, teacher)
    tolerance, _ = _weighted(case, teacher, student, own_log=divergence == "forward_kl")
    return tolerance, Flow(teacher.log.exp(), teacher.slack + 4 * rounding.unit(case) * teacher.high)


def _weighted(case: Case, weights: Side, other: Side, own_log: bool = True) -> tuple[Tensor, Flow]:
    """Return the tolerance of ``sum(p * (log p - other.log))``, and the ``Flow`` of its gradient to ``log p``.

    ``p`` is the distribution ``weights``. With ``own_log=False`` the ``log p`` term is left out.
    """
    gap = (weights.log - other.log if own_log else other.log).abs().nan_to_num(0, 0)
    sizes = weights.high * magnitude(weights.log) * own_log + weights.high * magnitude(other.log)
    errors = weights.slack * gap + weights.high * (weights.error * own_log + other.error)
    flow = Flow(
        weights.log.exp() * (gap + 1), errors + weights.slack + 4 * rounding.unit(case) * (sizes + weights.high)
    )
    return (errors + _summing(case, sizes) * sizes).sum(1), flow


def _mixture(case: Case, teacher: Side, student: Side, beta: float) -> Side:
    """Return the distribution ``beta * teacher + (1 - beta) * student``, with its errors."""

    def mixed(first: Tensor, second: Tensor) -> Tensor:
        return torch.logaddexp(first + math.log(beta), second + math.log1p(-beta))

    log = mixed(teacher.log, student.log)
    moved = (mixed(teacher.log + teacher.error, student.log + student.error) - log).nan_to_num(0, 0)
    return Side.of(case, log, moved + 4 * rounding.unit(case) * (magnitude(log) + APPROXIMATIONS))


def _summing(case: Case, terms: Tensor) -> float:
    """Return the error of a sum along a row of ``terms``, relative to the sum of the magnitudes."""
    return 4 * rounding.unit(case) * (1 + math.sqrt(terms.shape[1]) / 8)
