"""A benchmark's large tensors, which are built on the device from small ones and reduced again to be judged.

The tokens are copies of a few distinct ones, and so are the hidden features of a large fused loss. The fp64 reference
is computed on one copy. For each element of a gradient, the ranks return the minimum and maximum over its copies: if
those two are within tolerance, all the copies are.
"""

from dataclasses import replace

import torch
from torch import Tensor

from conformance.losses import operations
from conformance.losses.calls.invocation import Invocation
from conformance.losses.cases.case import Case
from conformance.losses.cases.tensors import Inputs, Spec


def for_the_ranks(case: Case, drawn: Inputs, device: torch.device) -> Inputs:
    """Move the inputs to the device, and repeat the features of hidden states and weights to their full width.

    The tokens are not repeated here: ``Invocation`` does that.
    """
    tensors = {name: tensor.to(device) for name, tensor in _with_shared_weights(case, drawn).items()}
    for spec in _widened(case):
        distinct = tensors[spec.name].shape[-1]
        features = torch.arange(distinct + case.problem.hidden.repeated_features, device=device) % distinct
        tensors[spec.name] = tensors[spec.name].index_select(-1, features)
    return replace(drawn, tensors=tensors)


def for_the_reference(case: Case, group: int, variant: int) -> Inputs:
    """Build inputs that have only the distinct features, but give exactly the same logits as the ranks' inputs.

    Each weight is the fp64 sum of its copies.
    """
    drawn = operations.of(case).make(case, 0, group, variant)
    tensors = _with_shared_weights(case, drawn)
    for spec in _widened(case):
        if not spec.has_tokens:
            tensors[spec.name] = tensors[spec.name].double() * _copies(case, tensors[spec.name])
    return replace(drawn, tensors=tensors)


class FoldingInvocation(Invocation):
    """A call that reduces each gradient with repeated features to their min and max, ``[2, ..., distinct]``."""

    def _to_cpu(self, name: str, tensor: Tensor) -> Tensor:
        case, spec = self._case, self._specs[name]
        if spec not in _widened(case):
            return super()._to_cpu(name, tensor)
        distinct = tensor.shape[-1] - case.problem.hidden.repeated_features
        if not spec.has_tokens:
            return _extremes(tensor.detach(), distinct).cpu()
        folded = _extremes(super()._to_cpu(name, tensor), distinct)
        if case.problem.copies > 1:  # the tokens' own least and greatest copy are on the second axis
            folded = torch.stack([folded[0, 0], folded[1, 1]])
        return folded.double() * _copies(case, folded)  # each copy had 1/copies of the reference's weight


def _widened(case: Case) -> list[Spec]:
    """Return the specs of the hidden states and weights if the benchmark repeats their features to reach full width.

    Otherwise return an empty list.
    """
    if not case.problem.hidden.repeated_features:
        return []
    specs = operations.of(case).specs(case).values()
    return [spec for spec in specs if spec.name.removeprefix("teacher_") in ("hidden", "weight")]


def _with_shared_weights(case: Case, drawn: Inputs) -> dict[str, Tensor]:
    """Return the drawn tensors with each weight column divided by the number of times that the benchmark repeats it.

    The logits then keep their scale at the full hidden size.
    """
    weights = {spec.name: drawn.tensors[spec.name] for spec in _widened(case) if not spec.has_tokens}
    return drawn.tensors | {name: weight / _copies(case, weight) for name, weight in weights.items()}


def _copies(case: Case, narrow: Tensor) -> Tensor:
    """Count how often each feature of ``narrow[..., distinct]`` occurs at the full hidden size."""
    distinct = narrow.shape[-1]
    return torch.bincount(torch.arange(distinct + case.problem.hidden.repeated_features) % distinct)


def _extremes(wide: Tensor, distinct: int) -> Tensor:
    """Reduce ``[..., width]`` to each feature's least and greatest copy, ``[2, ..., distinct]``. A NaN stays."""
    whole, rest = divmod(wide.shape[-1], distinct)
    periods, last = wide[..., : whole * distinct].unflatten(-1, (whole, distinct)), wide[..., whole * distinct :]
    least, greatest = periods.amin(-2), periods.amax(-2)
    least[..., :rest], greatest[..., :rest] = least[..., :rest].minimum(last), greatest[..., :rest].maximum(last)
    return torch.stack([least, greatest])
