"""The batch layout, for the loss of a language model's training step on plain tensors.

dp splits the rows of the batch, sp the positions along the sequence, and tp the classes.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.core.declaration import Shard
from conformance.engine.problems import Undeclared, Unsupported
from conformance.losses.cases.case import Case, Partition
from conformance.losses.cases.hypotheses import FaultHypothesis
from conformance.losses.cases.problem import Family, Problem
from conformance.losses.cases.tensors import PER_TOKEN, Axis, Inputs, Spec
from conformance.losses.declaration import MESH_DIMS, Adapter
from conformance.losses.layouts import batch_families, batch_faults, sequence_means, splitting
from conformance.losses.layouts.base import ALL, Holding, Layout, Piece, Region, indices
from conformance.losses.layouts.batch_families import DOCUMENTS, MASKS, ZIGZAG_DOCUMENTS
from conformance.losses.layouts.mesh import coordinates

CU_SEQLENS, NUM_TOKENS = Spec("cu_seqlens", (Axis.WHOLE,), keyword=True), Spec("num_tokens", (), keyword=True)


class Batch(Layout):
    name = "batch"
    features = Layout.features | {"packed", "num_tokens", "ahead"}
    conventions: Mapping[str, tuple[str, ...]] = {
        **Layout.conventions,
        "shift": ("done", "here"),
        "order": ("contiguous", "zigzag"),
        "target": ("local", "whole"),
        "result": ("local", "whole"),
        "combine": ("same", "sum", "mean"),
        "mean_over": ("tokens", "sequences"),
    }
    takes_files = False

    def without(self, adapter: Adapter) -> frozenset[str]:
        has_labels, by_sequence = adapter.operation == "cross_entropy", adapter.conventions["mean_over"] == "sequences"
        means_something = {
            "bias": adapter.head != "logits",
            "packed": has_labels or by_sequence,
            "ahead": has_labels,
            "class_weight": not by_sequence,  # libraries agree on no length for a sequence of weighted tokens
        }
        return frozenset(word for word, does in means_something.items() if not does)

    def refusal(self, adapter: Adapter) -> str | None:
        for key in ("shift", "target") if adapter.operation != "cross_entropy" else ():
            if adapter.conventions[key] != self.conventions[key][0]:
                return (
                    f"{adapter.operation} has no labels, so the convention {key!r} means nothing for it: the student, "
                    "the teacher and the mask are each the rank's own rows and positions"
                )
        if "ahead" in adapter.supports and adapter.conventions["shift"] != "here":
            return "'ahead' says how far the loss shifts its labels, so it needs conventions={'shift': 'here'}"
        if adapter.conventions["mean_over"] == "sequences" and "mean" not in adapter.reductions:
            return "the convention mean_over='sequences' is about the reduction 'mean', which is not in reductions"
        return None

    def families(self, ranks: int) -> Iterable[Family]:
        return batch_families.families(ranks)

    def fuzzed_fields(self, adapter: Adapter, ranks: int) -> dict[str, tuple[Any, ...]]:
        return {
            "mesh.shape": tuple(splitting.mesh_shapes(ranks, adapter.mesh_dims)),
            "batch.mask": (None, *MASKS, "empty_rows"),
            "batch.documents": (None, *(DOCUMENTS if "packed" in adapter.supports else ())),
            "options.ahead": (None, *((1, 2, 5, 40) if "ahead" in adapter.supports else ())),
            "batch.micro_batches": (None, *((1, 2, 3) if "num_tokens" in adapter.supports else ())),
        }

    def can_run(self, problem: Problem) -> bool:
        return len(problem.tokens) == 2 and problem.copies == 1

    def needs(self, problem: Problem) -> Problem:
        if problem.optional and problem.options.get("z_loss"):  # where the table asks for many options
            problem = problem.with_fields({"batch.documents": problem.batch.documents or "ragged"})
        used = dict.fromkeys(sorted(batch_families.features(problem.batch)), True)
        return replace(problem, options={**problem.options, **used})

    def partition(self, problem: Problem, adapter: Adapter) -> Partition:
        if "num_tokens" in problem.options and problem.reduction != "mean":
            raise Undeclared("the reduction 'mean'")
        if "num_tokens" in problem.options and "class_weight" in problem.options:
            raise Unsupported("divides by num_tokens, but a mean with class_weight must divide by the sum of weights")
        shape = splitting.mesh_shape(problem, adapter.mesh_dims)
        mesh = {name: shape.get(name, 1) for name in MESH_DIMS}
        classes = splitting.classes(problem, adapter, mesh["tp"], adapter.split)
        even = splitting.tokens(replace(problem, split="even"), classes, [mesh["dp"], mesh["sp"]], None)
        (rows, *_), (positions, *_) = even.token_sizes
        rows, zigzag = max(rows, problem.micro_batches if rows else 0), adapter.conventions["order"] == "zigzag"
        positions += positions % 2 if zigzag else positions == 1 and adapter.conventions["shift"] == "here"
        kind = (problem.batch.documents if "packed" in problem.options else None) or "one"
        return replace(
            classes,
            tokens=(rows * mesh["dp"] // problem.copies, positions * mesh["sp"]),
            token_sizes=((rows,) * mesh["dp"], (positions,) * mesh["sp"]),
            mesh=mesh,
            documents=_documents(kind, positions, mesh["sp"], zigzag),
        )

    def extra_inputs(self, case: Case) -> list[Spec]:
        return [
            spec for word, spec in (("packed", CU_SEQLENS), ("num_tokens", NUM_TOKENS)) if word in case.problem.options
        ]

    def can_have_loss(self, case: Case) -> Tensor:
        """Return a ``[B, S]`` mask of the tokens whose label lies within their own row or document."""
        return (~batch_faults.past_the_end(case, _distance(case))).expand(case.tokens)

    def sequences(self, case: Case) -> Tensor | None:
        by_sequence = case.conventions["mean_over"] == "sequences" and case.problem.reduction == "mean"
        return sequence_means.numbered(case) if by_sequence else None

    def arrange(self, case: Case, inputs: Inputs, rng: np.random.Generator) -> Inputs:
        """Mask more tokens, as prompts and padding do, and add the documents' boundaries and the count of tokens."""
        kept = inputs.kept & self.can_have_loss(case) & ~self._masked(case, rng)
        if inputs.ids is not None:
            inputs = self._with_labels(case, inputs, kept, rng)
        count = kept.sum() if (sequences := self.sequences(case)) is None else sequence_means.count(sequences, kept)
        more = {"cu_seqlens": torch.tensor(case.partition.documents, dtype=torch.int32), "num_tokens": count}
        tensors = inputs.tensors | {spec.name: more[spec.name] for spec in self.extra_inputs(case)}
        tensors |= {"mask": kept} if "mask" in tensors else {}
        upstream = {name: each if name == "loss" else each * kept for name, each in inputs.upstream.items()}
        return replace(inputs, tensors=tensors, upstream=upstream, kept=kept)

    def _with_labels(self, case: Case, inputs: Inputs, kept: Tensor, rng: np.random.Generator) -> Inputs:
        """Return ``inputs`` with the ``[B, S]`` labels that the loss receives, which are ignored outside ``kept``.

        If the loss shifts its labels (shift="here"), they are moved right, so that its shift gives the drawn targets.
        """
        assert inputs.ids is not None
        ignore, target = inputs.options.get("ignore_index", -100), inputs.tensors["target"]
        ids = labels = inputs.ids.masked_fill(~kept, ignore)
        if case.conventions["shift"] == "here":
            # Nothing predicts a document's first tokens. They have labels all the same, unless a prompt is masked.
            first = torch.from_numpy(rng.integers(case.partition.classes, size=case.tokens))
            has_prompt = (torch.arange(case.tokens[0]) % 2 == 1) | (case.problem.batch.mask == "long_prompts")
            prompted = ~kept & self.can_have_loss(case) & has_prompt[:, None]
            is_predicted, moved = (each.roll(_distance(case), 1) for each in (self.can_have_loss(case), ids))
            labels = torch.where(is_predicted, moved, first.masked_fill(prompted, ignore))
        return replace(inputs, tensors=inputs.tensors | {"target": labels.to(target.dtype)}, ids=ids)

    def holding(self, case: Case, rank: int) -> Holding:
        at, partition = coordinates(case, rank), case.partition
        rows, positions = (
            splitting.part(sizes, at[dim]) for sizes, dim in zip(partition.token_sizes, MESH_DIMS, strict=False)
        )
        held = indices(positions, case.tokens[1])
        if case.conventions["order"] == "zigzag":
            documents = (
                torch.arange(*ends).view(2 * partition.mesh["sp"], -1)
                for ends in itertools.pairwise(partition.documents)
            )
            held = torch.cat([pieces[[at["sp"], -1 - at["sp"]]].flatten() for pieces in documents])
        classes = splitting.part(partition.class_sizes, at["tp"])
        return Holding((rows, held), classes, (classes.start, classes.stop, partition.columns), held)

    def region(self, case: Case, spec: Spec, rank: int) -> Region:
        if spec.axes != PER_TOKEN:
            return super().region(case, spec, rank)
        rows, positions = self.holding(case, rank).tokens
        convention = "result" if spec.returned else spec.name
        return rows, ALL if case.conventions.get(convention) == "whole" else positions

    def pieces(self, case: Case, spec: Spec) -> list[Piece]:
        combine, mesh = case.conventions["combine"] if case.problem.reduction != "none" else "same", case.partition.mesh
        factor = mesh["dp"] * mesh["sp"] if combine == "mean" else 1
        # A parameter's gradient covers only the rank's own tokens, and so does a loss that the trainer combines.
        is_partial_sum = not spec.has_tokens and (combine != "same" or not spec.returned)
        unsummed_dims = [dim for dim in MESH_DIMS if not (spec.partial if dim == "tp" else is_partial_sum)]
        return [
            Piece(tuple(ranks), factor if is_partial_sum or not spec.returned else 1)
            for ranks in _group_ranks(case, *unsummed_dims)
        ]

    def replicas(self, case: Case, spec: Spec) -> list[list[int]]:
        if spec.partial or Axis.CLASSES in spec.axes:
            return []
        if spec.has_tokens and case.conventions["result"] == "whole":
            return _group_ranks(case, "dp")
        return _group_ranks(case, *(("dp", "sp") if spec.has_tokens or case.conventions["combine"] != "same" else ()))

    def call(
        self,
        case: Case,
        function: Callable[..., Any],
        tensors: Mapping[Spec, Tensor],
        shard: Shard,
        options: Mapping[str, Any],
    ) -> Any:
        """Call the loss ``function`` once for each micro-batch of rows, and join the results."""
        call, count = super().call, case.problem.micro_batches
        if count == 1:
            return call(case, function, tensors, shard, options)

        def rows(index: int) -> dict[Spec, Tensor]:
            return {
                s: whole.tensor_split(count)[index].clone() if s.has_tokens else whole for s, whole in tensors.items()
            }

        each = [call(case, function, rows(index), shard, options) for index in range(count)]
        return tuple(map(_joined, zip(*each, strict=True))) if isinstance(each[0], tuple | list) else _joined(each)

    def unwrap(self, case: Case, spec: Spec, result: Any, shard: Shard) -> Tensor:
        """Return the result as a plain tensor, padded to ``[B, S]`` if the shift dropped the last positions."""
        plain, length = super().unwrap(case, spec, result, shard), case.tokens[1]
        whole = case.conventions["result"] == "whole" or case.partition.mesh["sp"] == 1
        dropped = min(_distance(case), length)
        is_shorter = spec.axes == PER_TOKEN and plain.shape[1:] == (length - dropped,)
        return F.pad(plain, (0, dropped), value=-1 if spec.integer else 0) if whole and is_shorter else plain

    def factors(self, case: Case, what: str) -> Iterable[FaultHypothesis]:
        return batch_faults.factors(case, what)

    def hypotheses(self, case: Case, inputs: Inputs) -> Iterable[FaultHypothesis]:
        if inputs.ids is not None:
            yield from batch_faults.shifts(case, inputs, self.sequences(case), *self._at_edges(case, _distance(case)))
        if case.problem.reduction != "none":
            yield from batch_faults.shares(case)
        if (sequences := self.sequences(case)) is not None:
            yield from batch_faults.lengths(case, inputs, sequences, self._owners(case))
        elif case.problem.reduction == "mean":
            yield from batch_faults.counts(case, inputs, self._owners(case))

    def _owners(self, case: Case) -> Tensor:
        """Return who holds each of the ``[B, S]`` tokens, as ``(dp_rank * sp + sp_rank) * micro_batches + call``."""
        owners, count = torch.zeros(case.tokens, dtype=torch.int64), case.problem.micro_batches
        for number, (rank, *_) in enumerate(_group_ranks(case, "dp", "sp")):
            rows, positions = self.holding(case, rank).tokens
            for index, some in enumerate(indices(rows, case.tokens[0]).tensor_split(count)):
                owners[some[:, None], positions] = number * count + index
        return owners

    def _at_edges(self, case: Case, distance: int = 1) -> tuple[Tensor, Tensor]:
        """Return two ``[S]`` tensors: a mask of the positions at shard edges, and each position's local successor.

        The local successor lies ``distance`` further on among the positions that the same rank holds, wrapping round at
        the end of the shard. A position is at an edge if that is not ``distance`` further on in the sequence.
        """
        following = torch.arange(case.tokens[1])
        for rank, *_ in _group_ranks(case, "sp"):
            positions = indices(self.holding(case, rank).tokens[1], case.tokens[1])
            following[positions] = positions.roll(-distance)
        return following != torch.arange(case.tokens[1]) + distance, following

    def _masked(self, case: Case, rng: np.random.Generator) -> Tensor:
        """Return a ``[B, S]`` mask of more tokens to ignore, so that rows, ranks and micro-batches differ in count."""
        (rows, positions), count = case.tokens, case.problem.micro_batches
        match case.problem.batch.mask if case.problem.ignored else None:
            case "prompts":  # longer from row to row, and with padding after some answers
                prompt = np.linspace(0, 0.85, rows) * positions * rng.uniform(0.7, 1, rows)
                end = positions - rng.integers(0, positions // 6 + 1, rows)
                return torch.from_numpy(
                    (np.arange(positions) < prompt[:, None]) | (np.arange(positions) >= end[:, None])
                )
            case "first_rank" | "last_rank" as which if len(ranks := _group_ranks(case, "dp", "sp")) > 1:
                return self._owners(case) // count == (0 if which == "first_rank" else len(ranks) - 1)
            case "first_micro_batch" if count > 1:
                return self._owners(case) % count == 0
            case "all_but_the_edges" if case.partition.mesh["sp"] > 1:
                return ~self._at_edges(case)[0].expand(case.tokens)
            case "empty_rows":
                return (torch.arange(rows) % 3 == 1)[:, None].expand(case.tokens)
            case "long_prompts":  # the first shard has no label, yet its last position predicts the next one's first
                return (self._at_edges(case, max(_distance(case), 1))[0].cumsum(0) == 0).expand(case.tokens)
        return torch.zeros(case.tokens, dtype=torch.bool)


def _distance(case: Case) -> int:
    """Return by how many positions the loss must shift the labels."""
    return int(case.problem.options.get("ahead", 1)) if case.conventions["shift"] == "here" else 0


def _documents(kind: str, positions: int, ranks: int, zigzag: bool) -> tuple[int, ...]:
    """Return the document boundaries, from 0 to the sequence length, for ``positions`` on each of ``ranks``."""
    length = positions * ranks
    if zigzag:
        lengths = itertools.islice(itertools.cycle(ZIGZAG_DOCUMENTS.get(kind, (positions,))), positions)
        ends = {2 * ranks * units for units in itertools.accumulate(lengths)}
    elif kind == "long":
        ends = {2, length - 3}
    else:
        edges = range(0, length + 1, positions if ranks > 1 else math.ceil(positions / 2))
        distances = range(3, positions, 7) if kind == "many" else DOCUMENTS[kind]
        ends = {edge + distance for edge in edges for distance in distances}
    return 0, *sorted(end for end in ends if 0 < end < length), length


def _group_ranks(case: Case, *dims: str) -> list[list[int]]:
    """Group the ranks that have the same coordinates on the mesh dimensions ``dims``."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for rank in range(case.grouping.size):
        groups.setdefault(tuple(coordinates(case, rank)[dim] for dim in dims), []).append(rank)
    return list(groups.values())


def _joined(parts: Any) -> Any:
    """Concatenate the micro-batches' per-token results, or sum their scalars.

    If any is not a tensor, return that one unchanged, for ``unwrap`` to check.
    """
    if others := [part for part in parts if not isinstance(part, Tensor)]:
        return others[0]
    return torch.cat(parts) if parts[0].ndim else torch.stack(parts).sum()
