"""The bound of a divergence between two distributions, and of its gradient to the student.

Near 0 a divergence is a difference of large terms, so the tolerance follows the terms' sizes and not the result's.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.cases.case import Case
from conformance.tolerances import rounding
from conformance.tolerances.softmax import APPROXIMATIONS, Logits, Softmax, magnitude


@dataclass(frozen=True)
class Side:
    """A distribution for each token, as a correct loss may hold it."""

    log: Tensor
    error: Tensor  # of the log
    slack: Tensor  # of the probability

    @classmethod
    def of(cls, case: Case, log: Tensor, error: Tensor) -> "Side":
        p, error = log.exp(), error.expand(log.shape)
        moved = torch.maximum((log + error).clamp(max=math.log(2)).exp() - p, -p * (-error).expm1())
        return cls(log, error, moved + p.clamp(max=rounding.flushed(case)))

    @classmethod
    def from_logits(cls, case: Case, logits: Logits, normalised: bool = False) -> "Side":
        """If they came ``normalised``, a loss may take them as they are, though rounding has moved their sum."""
        rows = Softmax(case, logits)
        return cls.of(case, rows.log_p, rows.log_p_error + (rows.lse.abs() if normalised else 0))

    @classmethod
    def from_log_probs(cls, case: Case, log: Tensor) -> "Side":
        return cls.of(case, log, 4 * rounding.unit(case) * (magnitude(log) + APPROXIMATIONS))

    @property
    def high(self) -> Tensor:
        return self.log.exp() + self.slack

    def at(self, ids: Tensor) -> "Side":
        return Side(*(each.gather(1, ids) for each in (self.log, self.error, self.slack)))

    def renormalised(self, case: Case) -> "Side":
        return Side.from_logits(case, Logits(self.log, self.error, self.log.new_ones(()), self.log.new_zeros(())))

    def with_rest(self, case: Case, log_rest: Tensor) -> "Side":
        """With one more class. A loss may get its probability as 1 less the others, and clamp that."""
        slack, rest = self.slack.sum(1, keepdim=True) + _summing(case, self.log), log_rest.exp()
        lost = magnitude(log_rest) - math.log(rounding.flushed(case))
        error = torch.where(rest > 2 * slack, slack / (rest - slack), lost) + self.error.amax(1, keepdim=True)
        pairs = (self.log, log_rest), (self.error, error), (self.slack, slack)
        return Side(*(torch.cat(pair, 1) for pair in pairs))


@dataclass(frozen=True)
class Flow:
    """A gradient's magnitude and error, element by element."""

    size: Tensor
    error: Tensor

    def through(self, case: Case, softmax: Side) -> "Flow":
        """From log-probabilities to their logits."""
        size, error = self.size.sum(1, keepdim=True), self.error.sum(1, keepdim=True)
        spread = softmax.slack * size + softmax.high * (error + _summing(case, self.size) * size)
        return Flow(self.size + softmax.log.exp() * size, self.error + spread)

    def scattered(self, ids: Tensor, like: Tensor) -> "Flow":
        return Flow(*(torch.zeros_like(like).scatter(1, ids, each) for each in (self.size, self.error)))

    def from_the_rest(self, case: Case, ids: Tensor, student: Side, with_rest: Side) -> "Flow":
        """From the chosen classes and the rest, to the log-probabilities of all classes."""
        size, error = self.size[:, -1:], self.error[:, -1:]
        log_rest, slack = with_rest.log[:, -1:], with_rest.slack[:, -1:]
        # Of a quotient by the rest. As 1 less the others, the rest is 0 or at least a roundoff.
        doubt = (slack / (log_rest.exp() - slack).clamp(min=rounding.unit(case) / 4)).clamp(max=1e4)
        share = (student.log - log_rest).exp().nan_to_num(0, 0).scatter(1, ids, 0)
        errors = share * (error + size * student.error) + (size + error) * doubt * (share + student.high)
        chosen = Flow(self.size[:, :-1], self.error[:, :-1]).scattered(ids, share)
        return Flow(chosen.size + size * share, chosen.error + errors)


def of_terms(case: Case, divergence: str, teacher: Side, student: Side, beta: float) -> tuple[Tensor, Flow]:
    """The bound of each token's sum of terms, and the gradient to the student's log-probabilities."""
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
    """Of ``sum(p * (log p - other's log))``, with the gradient to ``log p``."""
    gap = (weights.log - other.log if own_log else other.log).abs().nan_to_num(0, 0)
    sizes = weights.high * magnitude(weights.log) * own_log + weights.high * magnitude(other.log)
    errors = weights.slack * gap + weights.high * (weights.error * own_log + other.error)
    flow = Flow(
        weights.log.exp() * (gap + 1), errors + weights.slack + 4 * rounding.unit(case) * (sizes + weights.high)
    )
    return (errors + _summing(case, sizes) * sizes).sum(1), flow


def _mixture(case: Case, teacher: Side, student: Side, beta: float) -> Side:
    def mixed(first: Tensor, second: Tensor) -> Tensor:
        return torch.logaddexp(first + math.log(beta), second + math.log1p(-beta))

    log = mixed(teacher.log, student.log)
    moved = (mixed(teacher.log + teacher.error, student.log + student.error) - log).nan_to_num(0, 0)
    return Side.of(case, log, moved + 4 * rounding.unit(case) * (magnitude(log) + APPROXIMATIONS))


def _summing(case: Case, terms: Tensor) -> float:
    """The error of a sum along a row, relative to the sum of the magnitudes."""
    return 4 * rounding.unit(case) * (1 + math.sqrt(terms.shape[1]) / 8)
