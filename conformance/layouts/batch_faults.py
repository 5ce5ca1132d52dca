"""The usual faults of a loss on a batch, as hypotheses: a wrong factor, shift or count."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from conformance.cases.case import Case
from conformance.cases.hypotheses import FaultHypothesis
from conformance.cases.tensors import Inputs

# What a factor of the ranks that split the tokens does in training: by whether the adapter declares that they are
# averaged, and whether the result is too large.
_IN_TRAINING = {
    (True, False): "DDP and FSDP average over these ranks, so training would get {} it: multiply the loss by that size",
    (True, True): "even after DDP or FSDP has averaged over these ranks, training would get {} it",
    (False, False): "DDP and FSDP average over these ranks, and would divide by that size once more",
    (False, True): "that cancels only if DDP or FSDP then averages over these ranks, as combine='mean' declares",
}


def factors(case: Case, what: str) -> Iterator[FaultHypothesis]:
    """Yield the hypotheses that ``what``, such as "loss", is off by the size of one or more mesh dimensions."""
    mesh = case.partition.mesh
    sizes = {**mesh, "dp times sp": mesh["dp"] * mesh["sp"], "the world": case.grouping.size}
    for words, size in ((words, size) for words, size in sizes.items() if size > 1):
        for factor, how, times in ((1 / size, "multiplied", f"{size} x"), (size, "divided", f"1/{size} of")):
            in_training = _IN_TRAINING[case.conventions["combine"] == "mean", factor < 1].format(times)
            splits_tokens = words not in ("tp", "the world") and case.problem.reduction != "none"
            fact = f"the {what} is {times} the right one: it is {how} by the size of {words}, which is {size}"
            cause = f"it is {how} by the size of {words}"
            yield FaultHypothesis(cause, case, in_training if splits_tokens else "", factor, fact=fact)


def shares(case: Case) -> Iterator[FaultHypothesis]:
    """Yield the hypotheses that each rank returns a part of a loss of which it should return the whole."""
    for how, trainer in (("sum", "sums the ranks' gradients; DDP does not"), ("mean", "averages the ranks' gradients")):
        if case.conventions["combine"] == "same" and case.partition.mesh["dp"] * case.partition.mesh["sp"] > 1:
            advice = f"declare conventions={{'combine': {how!r}}} only if your trainer {trainer}"
            combined = replace(case, conventions={**case.conventions, "combine": how})
            yield FaultHypothesis(f"each rank returns its own part, and their {how} is right", combined, advice)


def shifts(case: Case, inputs: Inputs, edges: Tensor, following: Tensor) -> Iterator[FaultHypothesis]:
    """Yield the fault hypotheses in which the labels are shifted wrongly.

    ``edges[S]`` marks the last position of each piece that a rank holds, and ``following[S]`` is the position that the
    same rank holds next.
    """
    ignore, positions = inputs.options.get("ignore_index", -100), torch.arange(case.tokens[1])

    def hypothesis(cause: str, source: Tensor, lost: Tensor, advice: str = "") -> FaultHypothesis:
        """Build the hypothesis that position ``i`` takes the label at ``source[i]``, or none if ``lost[i]``."""

        def change(given: Inputs) -> Inputs:
            ids = (
                given.tensors["target"]
                .long()[:, source % len(positions)]
                .masked_fill(lost | (source >= len(positions)), ignore)
            )
            count = given.kept.sum() if "num_tokens" in given.tensors else None
            return replace(given, ids=ids, kept=ids != ignore, shares=None if count is None else 1 / count.double())

        return FaultHypothesis(cause, case, advice, inputs=change)

    never, ends = positions < 0, torch.isin(positions + 1, torch.tensor(case.partition.documents))
    if case.conventions["shift"] == "done":
        advice = "if that is meant, declare conventions={'shift': 'here'}"
        yield hypothesis("it shifts labels that were shifted already", positions + 1, ends, advice)
        return
    yield hypothesis(
        "the labels are not shifted", positions, never, "if that is meant, declare conventions={'shift': 'done'}"
    )
    yield hypothesis("the labels are shifted twice", positions + 2, ends | ends.roll(-1))
    yield hypothesis("the labels are shifted the wrong way", (positions - 1).clamp(min=0), positions == 0)
    if "packed" in case.problem.options:
        yield hypothesis("a document's last position predicts the next one's first token", positions + 1, never)
    if case.partition.mesh["sp"] > 1:
        yield hypothesis("the token at each edge between shards is lost", positions + 1, ends | edges)
        yield hypothesis("the labels are shifted within each shard", following, ends | (following <= positions))
        yield hypothesis("the labels are rolled within each shard", following, ends)
    yield hypothesis(
        "a row's last position predicts its first token",
        (positions + 1) % len(positions),
        ends & (positions < len(positions) - 1),
    )


def counts(case: Case, inputs: Inputs, owners: Tensor) -> Iterator[FaultHypothesis]:
    """Yield the hypotheses that a mean divides by the wrong count of tokens.

    ``owners[B, S]`` says who holds each token, as ``token_shard * micro_batches + micro_batch``.
    """
    for words, part in _parts(case, owners):
        if (number := len(part.unique())) > 1:
            tally = torch.bincount(part[inputs.kept], minlength=int(part.max()) + 1)
            own = 1 / tally[part].clamp(min=1).double()
            # A mean of means may leave out the parts that have no token.
            for how, divisor in dict.fromkeys((("mean", number), ("mean", int(tally.count_nonzero())), ("sum", 1))):
                cause = f"it is a {how} of means over {words}, each by its own count of tokens"
                yield FaultHypothesis(cause, case, inputs=functools.partial(replace, shares=own / max(divisor, 1)))
    if inputs.ids is not None:
        labels = int((inputs.tensors["target"] != inputs.options.get("ignore_index", -100)).sum())
        if (kept := int(inputs.kept.sum())) and labels != kept and not case.narrow_dtype:
            yield FaultHypothesis("the tokens are counted before the shift", case, factor=labels / kept)


def _parts(case: Case, owners: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yield the ways to split the tokens for a mean of means: the parts' name, and each token's part as ``[B, S]``."""
    calls, sp = case.problem.micro_batches, case.partition.mesh["sp"]
    ranks, row = owners // calls, torch.arange(case.tokens[0])[:, None].expand(case.tokens)
    yield from (("ranks", ranks), ("dp", ranks // sp), ("sp", ranks % sp))
    # The suite's own micro-batches, and those into which the loss may split a call's rows by itself.
    own_rows = case.partition.token_sizes[0][0]
    chunked = (row % own_rows // -(-own_rows // count) for count in (2, 3, 4) if count <= own_rows)
    for micro_batch in [owners % calls] if calls > 1 else chunked:
        yield "micro-batches", micro_batch
        if ranks.any():
            yield "ranks and micro-batches", ranks * (int(micro_batch.max()) + 1) + micro_batch
    yield "rows", row
