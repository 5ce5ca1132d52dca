"""One implementation's call on one rank, at full size.

The tokens are copies of a few, so that the oracle can judge every element of a result that would be far too
large for it. No loss's speed depends on the values.
"""

import contextlib
import itertools
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from conformance.bench.model import Work
from conformance.cases import inputs, layouts
from conformance.cases.case import Case, Grouping
from conformance.cases.fitting import Unsupported, fit
from conformance.declaration import Adapter, Shard, chunk_sizes
from conformance.judge import tolerance
from conformance.judge.compare import compare
from conformance.judge.expectation import expect
from conformance.runner import dtensors

DISTINCT_TOKENS = 17


def case_for(work: Work, adapter: Adapter) -> Case:
    """The work as a case of its full size, fitted to the adapter; raises ``Unsupported``."""
    ranks = work.world_size
    uneven = (work.tokens if adapter.layout == "sequence" else work.vocab) % ranks
    case = Case(
        "bench",
        adapter.layout,
        Grouping(ranks, ranks),
        work.dtype,
        tokens=(work.tokens, 1),
        classes=work.vocab,
        hidden=work.width or 1,
        scale=2.0,
        split="ragged" if uneven else "even",
        optional=True,  # so a loss that needs even shards gets the next vocabulary that has them
        reduction="mean",
        upstream="unit",
        mesh={"tp": ranks} if adapter.layout == "mesh" else {},
    )
    fitted = replace(fit(case, adapter), tokens=case.tokens)
    if adapter.layout == "sequence":
        if uneven and fitted.split == "even":
            raise Unsupported(f"{work.tokens} tokens do not split evenly")
        return replace(fitted, class_sizes=(work.vocab,), token_sizes=(chunk_sizes(work.tokens, ranks),))
    return replace(fitted, token_sizes=())


class Workload:
    def __init__(self, adapter: Adapter, case: Case, shard: Shard) -> None:
        self._adapter, self._case, self._shard = adapter, case, shard
        count = case.tokens[0]
        distinct = max(n for n in range(1, DISTINCT_TOKENS + 1) if count % n == 0)
        self._few = replace(case, tokens=(distinct, 1))
        self._made = inputs.make(self._few, seed=0)
        self._holding = layouts.holding(case, shard.rank)
        self._all = torch.arange(count) % distinct  # which of the few each token is
        self._mine = self._all[self._holding.tokens[0]]
        self._target = self._wrap(self._made.target[self._mine].to(shard.device), None)

    def fresh_inputs(self) -> dict[str, Tensor]:
        """New ones for each call, since some losses overwrite them."""
        made = {}
        for name, whole in self._made.tensors.items():
            part = whole[self._few_region(name)].to(self._shard.device)
            made[name] = (part.clone() if name == "weight" else part[self._mine.to(part.device)]).requires_grad_()
        return made

    def context(self) -> contextlib.AbstractContextManager[Any]:
        return self._adapter.context(self._shard) if self._adapter.context else contextlib.nullcontext()

    def forward(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        arguments = [self._wrap(tensor, 2) for tensor in tensors.values()]
        returned = self._adapter.function(*arguments, self._target, self._shard, **self._made.options)
        names = self._case.returns
        outputs = dict(zip(names, returned if len(names) > 1 else [returned], strict=True))
        return {n: v.full_tensor() if isinstance(v, DTensor) else v for n, v in outputs.items() if n != "softmax"}

    def backward(self, tensors: dict[str, Tensor], outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        values = list(outputs.values())
        gradients = torch.autograd.grad(values, list(tensors.values()), [torch.ones_like(value) for value in values])
        return dict(zip(tensors, gradients, strict=True))

    def fault(self, results: dict[str, Tensor]) -> str | None:
        """What is wrong with these outputs and gradients, if anything."""
        case, few, copies = self._case, self._few, len(self._all) // self._few.tokens[0]
        # In a mean, each of the few tokens weighs what one of its copies does.
        weight = 1 / copies if case.reduction == "mean" else 1
        made = replace(self._made, upstream={name: g.double() * weight for name, g in self._made.upstream.items()})
        expected = expect(few, made)
        for name, got in results.items():
            right, got = expected[name], got.detach()
            if name == "weight" or got.ndim == 0:
                times = 1 if got.ndim == 0 and case.reduction == "mean" else copies
                summing = tolerance.product_unit(case, len(self._all)) / tolerance.product_unit(case, few.tokens[0])
                right = replace(right, value=right.value * times, bound=right.bound * times * math.sqrt(summing))
                parts = [got.cpu()]
            else:
                if name == "hidden" and case.conventions["hidden_grad"] == "partial":
                    got = got.double()
                    torch.distributed.all_reduce(got, group=self._shard.group)
                parts = self._extremes(
                    got, self._mine if name == "logits" else self._all, right.value[self._few_region(name)]
                )
            share = max(compare(few, name, 0, 0, self._few_region(name), part, right).share for part in parts)
            if share > 1:
                return f"the {name if name in case.returns else f'gradient of the {name}'} is {share:.3g} x the bound"
        return None

    def _extremes(self, got: Tensor, which: Tensor, right: Tensor) -> list[Tensor]:
        """The least and the greatest copy of each distinct token's values."""
        distinct, extremes = len(right), [right.to(got.dtype, copy=True) for _ in range(2)]
        for first, (extreme, reduce) in itertools.product(
            range(min(distinct, len(got))), zip(extremes, (torch.amin, torch.amax), strict=True)
        ):
            extreme[which[first]] = reduce(got[first::distinct], 0).cpu()
        return extremes

    def _few_region(self, name: str) -> layouts.Region:
        return (layouts.ALL, *self._holding.region(name)[1:]) if name == "logits" else self._holding.region(name)

    def _wrap(self, local: Tensor, class_axis: int | None) -> Tensor:
        case, mesh = self._case, self._shard.mesh
        shape = torch.Size([*case.tokens, sum(case.class_sizes)][: local.ndim])
        return local if mesh is None else dtensors.wrap(local, shape, mesh, case.mesh_shards, class_axis)
