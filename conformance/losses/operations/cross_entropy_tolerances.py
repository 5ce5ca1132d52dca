"""The error that a correct cross-entropy may have in its loss, log-probs, entropy, softmax and gradient."""

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.losses.cases.case import Case
from conformance.losses.cases.tensors import Inputs
from conformance.losses.operations import means, token_weights
from conformance.losses.tolerances import rounding
from conformance.losses.tolerances.softmax import Logits, Softmax, magnitude


def smoothing(case: Case) -> float:
    """Return the ``label_smoothing`` at which PyTorch has the target distribution that the loss declares."""
    amount, classes = float(case.problem.options.get("label_smoothing", 0.0)), case.partition.classes
    return amount * classes / (classes - 1) if amount and case.conventions["smoothing"] == "others" else amount


class Tolerances:
    """The tolerances of each result before any reduction (``results``), and of the logits' gradient."""

    def __init__(self, case: Case, inputs: Inputs, logits: Logits, shares: Tensor | None, roundoff: float) -> None:
        """``shares`` is each token's weight in the mean (None if all are equal), ``roundoff`` its relative error."""
        self.results: dict[str, Tensor] = {}
        self._case, self._logits, self.softmax = case, logits, Softmax(case, logits)
        self._kept, self._padding = inputs.kept.reshape(-1, 1), case.partition.columns - case.partition.classes
        self._upstream = {name: g.abs().reshape(-1, 1) for name, g in means.upstream_of_one_copy(case, inputs).items()}
        self._error, self._size = torch.zeros_like(logits.z), torch.zeros_like(logits.z)

        if inputs.ids is None:
            labels = inputs.tensors["target"].double().reshape(logits.z.shape)
        else:
            labels = torch.zeros_like(logits.z).scatter_(1, inputs.ids.reshape(-1, 1) * self._kept, self._kept.double())
        if "loss" in case.returns:
            eps = smoothing(case)
            weight = inputs.tensors.get("class_weight", labels.new_ones(())).double().nan_to_num(0)
            hard = labels * (weight * (1 - eps))
            spread = self._kept * weight * eps / case.partition.classes if eps else None
            if inputs.ids is None:
                hard, spread = torch.zeros_like(hard), hard if spread is None else hard + spread
            if shares is not None and "loss" in self._upstream:
                self._upstream["loss"] = self._upstream["loss"] * shares[:, None]
            factors = token_weights.of(inputs)
            if factors is not None and "loss" in self._upstream:
                self._upstream["loss"] = self._upstream["loss"] * factors.abs()[:, None]
            divisor = float(means.divisor(case, inputs)) if shares is None else 1
            self._cross_entropy("loss", hard, spread, inputs.options.get("z_loss", 0), divisor)
            if factors is not None:
                self.results["loss"] *= factors.abs()
            self._error += roundoff * self._size
        if "log_probs" in case.returns:
            self._cross_entropy("log_probs", labels, None, 0, 1)
        if "entropy" in case.returns:
            self._entropy()
        if "softmax" in case.returns:
            self.results["softmax"] = F.pad(self.softmax.p_error, (0, self._padding))

    def gradient(self) -> Tensor:
        """Return the ``[tokens, columns]`` tolerance of the gradient with respect to the untransformed logits."""
        tolerance = self._logits.gradient_tolerance(self._error, self._size) + self.softmax.floor * self._kept.double()
        return F.pad(tolerance, (0, self._padding))

    def _cross_entropy(self, name: str, hard: Tensor, spread: Tensor | None, z_loss: float, divisor: float) -> None:
        """Record the tolerance of the cross-entropy result ``name``, and add its part of the gradient's error.

        The target weights are ``hard + spread``, each ``[tokens, classes]``. ``hard`` is on the target class only.
        ``spread`` (smoothing or soft labels) covers the row, so it adds the error of a sum over the row.
        """
        s, u, z = self.softmax, rounding.unit(self._case), self._logits.z
        q = hard if spread is None else hard + spread
        mass = q.sum(1, keepdim=True)
        tolerance = mass * s.lse_error + (q * (4 * u * s.depth + self._logits.error)).sum(1, keepdim=True)
        p_factor, p_factor_error = mass, torch.zeros_like(mass)
        if spread is not None:
            tolerance += 4 * u * (spread * magnitude(z)).sum(1, keepdim=True)
            p_factor_error = 4 * u * mass * z.shape[1] / 16
        if z_loss:
            tolerance += z_loss * (2 * s.lse.abs() + s.lse_error) * s.lse_error * self._kept
            p_factor = p_factor + 2 * z_loss * s.lse.abs() * self._kept
            p_factor_error = p_factor_error + 2 * z_loss * s.lse_error * self._kept
        self.results[name] = tolerance.masked_fill(~self._kept, 0)[:, 0]  # an ignored token's row may be NaN
        if name in self._upstream and divisor:
            g = self._upstream[name] / divisor
            self._error += g * (p_factor * s.p_error + p_factor_error * (s.p + s.p_shift) + 4 * u * q)
            self._size += g * (p_factor * s.p + q)

    def _entropy(self) -> None:
        """Record the tolerance of the entropy, and add its part of the gradient's error."""
        # Allow both formulas: lse - sum(p * z) cancels at the logits' size; -sum(p * log p) carries each p's error.
        s = self.softmax
        entropy, largest_p = (s.p * s.depth).sum(1, keepdim=True), s.p + s.p_shift
        tolerance = s.lse_error + (s.p_loss * s.depth + largest_p * s.log_p_error).sum(1, keepdim=True)
        self.results["entropy"] = tolerance[:, 0]
        if (g := self._upstream.get("entropy")) is not None:
            self._error += g * (s.p_loss * (s.depth + entropy) + largest_p * (s.log_p_error + tolerance) + s.floor)
            self._size += g * s.p * (s.depth + entropy)
