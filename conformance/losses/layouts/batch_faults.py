"""Hypotheses (guesses) at what a wrong loss over a split batch computes: a wrong factor, label shift or count."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from conformance.losses.cases.case import Case
from conformance.losses.cases.hypotheses import FaultHypothesis, other_conventions
from conformance.losses.cases.tensors import Inputs
from conformance.losses.layouts import sequence_means

# What a factor of the ranks that split the tokens does in training: by whether the adapter declares that they are
# averaged, and whether the result is too large.
_IN_TRAINING = {
    (True, False): "DDP and FSDP average over these ranks, so training would get {} it: multiply the loss by that size",
    (True, True): "even after DDP or FSDP has averaged over these ranks, training would get {} it",
    (False, False): "DDP and FSDP average over these ranks, and would divide by that size once more",
    (False, True): "that cancels only if DDP or FSDP then averages over these ranks, as combine='mean' declares",
}
_MEANS = {"mean_over": ("sequences",)}
_BY_SEQUENCE = "if that is meant, declare conventions={'mean_over': 'sequences'}"
_FROM_ONE_SHARD = "a sequence's length is taken from one shard of sp, not from all of them"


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
    """Yield the hypotheses that each rank returns only a part of the loss, so that the ranks' sum or mean is right."""
    for how, trainer in (("sum", "sums the ranks' gradients; DDP does not"), ("mean", "averages the ranks' gradients")):
        if case.conventions["combine"] == "same" and case.partition.mesh["dp"] * case.partition.mesh["sp"] > 1:
            advice = f"declare conventions={{'combine': {how!r}}} only if your trainer {trainer}"
            combined = replace(case, conventions={**case.conventions, "combine": how})
            yield FaultHypothesis(f"each rank returns its own part, and their {how} is right", combined, advice)


def past_the_end(case: Case, distance: int) -> Tensor:
    """Return an ``[S]`` mask of the positions that have no label ``distance`` further on in their row or document."""
    positions, ends = torch.arange(case.tokens[1]), torch.tensor(case.partition.documents[1:])
    return positions + distance >= ends[torch.bucketize(positions, ends, right=True)]


def shifts(
    case: Case, inputs: Inputs, sequences: Tensor | None, edges: Tensor, following: Tensor
) -> Iterator[FaultHypothesis]:
    """Yield the hypotheses that the labels are shifted wrongly.

    ``edges[S]`` marks the positions whose label lies across a shard's edge, and ``following[S]`` is where a shift
    within the rank's own positions would look for it. ``sequences[B, S]`` numbers the sequences, for a mean over them.
    """
    ignore, positions = inputs.options.get("ignore_index", -100), torch.arange(case.tokens[1])
    if "candidates" in inputs.tensors:  # another label would not be among them
        return

    def hypothesis(cause: str, source: Tensor, lost: Tensor, advice: str = "") -> FaultHypothesis:
        """Build the hypothesis that position ``i`` takes the label at ``source[i]``, or none if ``lost[i]``."""

        def change(given: Inputs) -> Inputs:
            labels = given.tensors["target"].long()[:, source % len(positions)]
            ids, shares = labels.masked_fill(lost | (source >= len(positions)), ignore), None
            if (count := given.tensors.get("num_tokens")) is not None:
                shares = 1 / count.double()
                shares = shares if sequences is None else sequence_means.shares(sequences, ids != ignore, count)
            return replace(given, ids=ids, kept=ids != ignore, shares=shares)

        return FaultHypothesis(cause, case, advice, inputs=change)

    def by(cause: str, distance: int, advice: str = "") -> FaultHypothesis:
        return hypothesis(cause, positions + distance, past_the_end(case, distance), advice)

    if case.conventions["shift"] == "done":
        advice = "if that is meant, declare conventions={'shift': 'here'}"
        yield by("it shifts labels that were shifted already", 1, advice)
        return
    ahead, never = int(inputs.options.get("ahead", 1)), positions < 0
    label, ends = positions + ahead, past_the_end(case, ahead)
    yield by("the labels are not shifted", 0, "if that is meant, declare conventions={'shift': 'done'}")
    if ahead == 1:
        yield by("the labels are shifted twice", 2)
    else:
        yield by("the labels are shifted by 1, whatever ahead is", 1)
        yield by("the labels are shifted by ahead + 1", ahead + 1)
        yield by("the labels are shifted by ahead - 1", ahead - 1)
        last_only = past_the_end(case, 1)
        yield hypothesis("only the last position has no loss, not the last `ahead`", label % len(positions), last_only)
    yield hypothesis("the labels are shifted the wrong way", (positions - ahead).clamp(min=0), positions < ahead)
    if "packed" in case.problem.options:
        words = (
            "position predicts the next one's first token" if ahead == 1 else "positions predict the next one's tokens"
        )
        yield hypothesis(f"a document's last {words}", label, never)
    if case.partition.mesh["sp"] > 1:
        yield hypothesis("the token at each edge between shards is lost", label, ends | edges)
        yield hypothesis("the labels are shifted within each shard", following, ends | (following <= positions))
        yield hypothesis("the labels are rolled within each shard", following, ends)
    in_the_row = label < len(positions)
    yield hypothesis("a row's last position predicts its first token", label % len(positions), ends & in_the_row)


def counts(case: Case, inputs: Inputs, owners: Tensor) -> Iterator[FaultHypothesis]:
    """Yield the hypotheses that a mean divides by the wrong count of tokens.

    ``owners[B, S]`` says who holds each token, as ``(dp_rank * sp + sp_rank) * micro_batches + micro_batch``.
    """
    for words, part in _parts(case, owners):
        if (number := len(part.unique())) > 1:
            tally = torch.bincount(part[inputs.kept], minlength=int(part.max()) + 1)
            own = 1 / tally[part].clamp(min=1).double()
            # A mean of means may leave out the parts that have no token.
            for how, divisor in dict.fromkeys((("mean", number), ("mean", int(tally.count_nonzero())), ("sum", 1))):
                cause = f"it is a {how} of means over {words}, each by its own count of tokens"
                advice = _BY_SEQUENCE if (how, words) == ("mean", "rows") else ""
                change = functools.partial(replace, shares=own / max(divisor, 1))
                yield FaultHypothesis(cause, case, advice, inputs=change)
    if len(case.partition.documents) > 2:  # over rows, it is among the above
        yield from other_conventions(case, _MEANS, "mean_over", "it takes the mean over {}")
    if inputs.ids is None or case.narrow_dtype or not (kept := int(inputs.kept.sum())):
        return
    has_label = inputs.tensors["target"] != inputs.options.get("ignore_index", -100)
    found = {"the tokens are counted before the shift": has_label.sum()}
    if inputs.options.get("ahead", 1) > 1:
        words = "it divides by the first head's count of tokens, as if ahead were 1"
        found = {words: (has_label.roll(-1, 1) & ~past_the_end(case, 1)).sum()} | found
    yield from (FaultHypothesis(cause, case, factor=int(n) / kept) for cause, n in found.items() if n != kept)


def lengths(case: Case, inputs: Inputs, sequences: Tensor, owners: Tensor) -> Iterator[FaultHypothesis]:
    """Yield the hypotheses that a mean over ``sequences[B, S]`` has a wrong length or count of sequences."""
    kept, given = inputs.kept, inputs.tensors.get("num_tokens")
    if not (count := int(sequence_means.count(sequences, kept))):
        return

    def hypothesis(cause: str, shares: Tensor, advice: str = "") -> FaultHypothesis:
        return FaultHypothesis(cause, case, advice, inputs=functools.partial(replace, shares=shares))

    advice = "if that is meant, declare conventions={'mean_over': 'tokens'}"
    yield hypothesis("it takes the mean over tokens", kept.double() / (kept.sum() if given is None else given), advice)
    if (sp := case.partition.mesh["sp"]) > 1:
        pieces, cause = sequences * sp + owners // case.problem.micro_batches % sp, _FROM_ONE_SHARD
        for divisor in dict.fromkeys((count, count * sp, int(sequence_means.count(pieces, kept)))):
            yield hypothesis(cause, sequence_means.shares(pieces, kept, divisor))
    if len(case.partition.documents) > 2:
        rows = torch.arange(case.tokens[0])[:, None].expand(case.tokens)
        yield hypothesis("it takes a packed row for one sequence", sequence_means.shares(rows, kept, given))
    everything = torch.ones_like(kept)
    if (all_sequences := int(sequence_means.count(sequences, everything))) != count:
        yield FaultHypothesis("it counts the sequences that have no loss too", case, factor=all_sequences / count)
    padded = sequence_means.shares(sequences, everything, count) * kept
    yield hypothesis("a sequence's length includes its positions that have no loss", padded)
    for words, part in _parts(case, owners):
        if words in ("dp", "micro-batches") and (number := len(part.unique())) > 1:
            own = sum(sequence_means.shares(sequences, kept & (part == index)) for index in part.unique())
            for how, divisor in dict.fromkeys((("mean", number), ("mean", len(part[kept].unique())), ("sum", 1))):
                cause = f"it is a {how} of means over {words}, each by its own count of sequences"
                yield hypothesis(cause, torch.as_tensor(own) / divisor)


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
