"""A *problem* is a test input that is not yet fitted to a loss. A *family* repeats it over dtypes and world sizes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from conformance.core.declaration import DTYPES
from conformance.core.ids import CaseId
from conformance.core.settings import LEVELS
from conformance.engine.problems import UNDATED, BaseFamily, BaseProblem
from conformance.losses.cases.choices import (
    BatchContents,
    Compilation,
    HiddenStates,
    MeshPlacement,
    Tag,
    Teacher,
    Values,
)
from conformance.losses.declaration import case_prefix

NON_CONTIGUOUS = ("transposed", "class_major", "sliced", "stepped", "shifted", "broadcast", "row_broadcast")
EVERY_DTYPE = " ".join(DTYPES)


@dataclass(frozen=True)
class FileBlock:
    """The tokens ``start:stop`` of a user's ``--logits`` file."""

    path: str
    start: int
    stop: int
    ignored: int  # how many of them have the target -100


@dataclass(frozen=True)
class Problem(BaseProblem):
    """One row of the table of test inputs: their sizes, their values, and how the loss is called on them."""

    FIXED = (*BaseProblem.FIXED, "layout", "head", "file", "tags")

    layout: str = "vocab"
    head: str = "logits"

    # Sizes
    tokens: tuple[int, ...] = (5, 7)
    width: int = 11  # classes per rank, unless `classes` gives the whole vocabulary
    classes: int | None = None
    split: str = "even"  # or ragged, empty_first, empty_last
    padding: str | None = None  # few, shard, aligned
    copies: int = 1  # the ranks repeat the first token axis, to reach sizes that the reference cannot

    # Values
    rows: str = "normal"  # see patterns.ROWS
    scale: float = 1.0  # inf: as large as the dtype allows
    offset: int = 0  # the sign of the dtype's large offset
    targets: str = "random"  # see patterns.TARGETS, or "soft"
    ignored: str | float | None = None  # see patterns.ignored
    int32: bool = False
    upstream: str = "random"  # see patterns.UPSTREAM
    non_finite: tuple[str, ...] | None = None  # see non_finite.plant
    dtypes: Mapping[str, str] = field(default_factory=dict)  # of the inputs whose dtype is not the problem's
    file: FileBlock | None = None
    values: Values = Values()
    teacher: Teacher = Teacher()
    hidden: HiddenStates = HiddenStates()
    mesh: MeshPlacement = MeshPlacement()
    batch: BatchContents = BatchContents()
    bad_id: str | None = None  # the kind of class id out of range that a check plants; see bad_target.bad_id

    # The call
    options: Mapping[str, float | int | bool] = field(default_factory=dict)  # True stands for a tensor
    optional: bool = False  # drop the features that the adapter doesn't declare, except those in `needs`
    needs: frozenset[str] = frozenset()
    reduction: str = "none"
    only_output: str | None = None  # back-propagate through this returned value alone
    mode: str = "train"  # or no_grad, inference, autocast, and frozen for all inputs
    frozen: frozenset[str] = frozenset()
    memory: str = "plain"  # see calls.memory.InputBuffer
    target_memory: str = "plain"
    upstream_memory: str = "plain"
    compilation: Compilation = Compilation()

    probe: str | None = None  # the name of the check that this problem was made for
    tags: frozenset[Tag] = frozenset()

    @property
    def id(self) -> CaseId:
        return CaseId(case_prefix(self.layout, self.head), self.grouping, self.dtype, self.name)

    @property
    def report_fields(self) -> dict[str, Any]:
        return {"scale": self.scale}

    @property
    def is_empty(self) -> bool:
        return 0 in self.tokens

    @property
    def is_from_file(self) -> bool:
        return self.file is not None

    @property
    def micro_batches(self) -> int:
        """The number of calls over which each rank's rows are split."""
        return (self.batch.micro_batches if "num_tokens" in self.options else None) or 1

    @property
    def differentiates(self) -> bool:
        return self.mode not in ("no_grad", "inference", "frozen")

    @property
    def exotic(self) -> str | None:
        """A description of what is unusual about the input if a loss may refuse it, otherwise None."""
        if {self.memory, self.target_memory, self.upstream_memory}.intersection(NON_CONTIGUOUS):
            return "a non-contiguous tensor"
        if self.int32:
            return "int32 targets"
        if self.is_empty:
            return "an input with no tokens"
        if self.dtypes and self.mode != "autocast":
            return "inputs of different dtypes"
        if self.padding and "class_weight" in self.options:
            return "class weights that don't cover the padding"
        if self.mode == "inference":  # in which gloo refuses some collectives
            return "inference mode"
        if self.teacher.padding or self.teacher.ragged:
            return "a top k that is padded with the id -1"
        if self.mesh.replicated:
            return "logits that are replicated on a mesh dimension"
        if self.mesh.averaged:
            return "logits that are a mean over a mesh dimension"
        if self.mesh.order == "tp_first":
            return "a mesh whose first dimension shards the classes"
        return None if len(self.tokens) == 2 else f"{len(self.tokens) + 1}-D input"

    @property
    def traits(self) -> tuple[str, ...]:
        flags = {
            "several ranks": self.grouping.size > 1,
            "a subgroup": not self.grouping.whole,
            "16-bit input": self.dtype in ("bf16", "fp16"),
            "uneven shards": self.split != "even",
            "padding": self.padding is not None,
            "-inf columns": self.rows.startswith("masked"),
            "a large scale or offset": self.scale > 10 or self.offset != 0,
            "ignored tokens": self.ignored is not None,
            "a NaN or an infinity": self.non_finite is not None,
            "soft labels": self.targets == "soft",
            f"reduction={self.reduction}": self.reduction != "none",
            self.mode: self.mode != "train",
            **{f"frozen_{name}": True for name in sorted(self.frozen)},
            str(self.exotic): self.exotic is not None,
        }
        options = [name for name in self.options if name != "ignore_index"]
        return (self.dtype, *options, *(trait for trait, holds in flags.items() if holds))


@dataclass(frozen=True)
class Family(BaseFamily[Problem]):
    """A named problem of a loss, with the dtypes, layouts, heads and numbers of ranks at which it runs."""

    layouts: tuple[str, ...] | None = None  # None for all
    head: str | None = None  # None for all
    least_ranks: int = 1
    subgroups: bool = False  # whether it also runs on every subgroup size that divides the world


def family(
    name: str,
    quick: str = "fp32",
    standard: str = EVERY_DTYPE,
    full: str = EVERY_DTYPE,
    *,
    layouts: tuple[str, ...] | None = None,
    head: str | None = None,
    least_ranks: int = 1,
    subgroups: bool = False,
    one_world: str | None = None,
    tags: Iterable[Tag] = (),
    **fields: Any,
) -> Family:
    """Define a family. ``quick``, ``standard`` and ``full`` list its dtypes at each level, separated by spaces.

    An empty list leaves the family out of that level. ``fields`` go to ``Problem``. The name is part of case ids, which
    users keep in baselines, so a released family must never change.
    """
    dtypes = {"quick": quick.split(), "standard": standard.split(), "full": full.split()}
    problem = Problem(name, tags=frozenset(tags), **fields)
    return Family(problem, dtypes, one_world, layouts=layouts, head=head, least_ranks=least_ranks, subgroups=subgroups)


def edition(number: int, *families: Family, **fields: Any) -> list[Family]:
    """Return copies of ``families`` marked as added in release ``number`` of the suite, with ``fields`` set on each."""
    return [replace(entry, problem=replace(entry.problem, edition=number, **fields)) for entry in families]


def also_at_quick(families: Iterable[Family], **dtypes: str) -> list[Family]:
    """Return a copy, named ``<name>_quick``, of each family given as ``name=dtype``, which runs even at level quick.

    It runs in that dtype at one world size, and still needs an ``edition``. The originals keep their levels, since a
    user's baseline of known failures records what each level ran.
    """
    by_name, copies = {entry.problem.name: entry for entry in families}, []
    for name, dtype in dtypes.items():
        problem = replace(by_name[name].problem, name=f"{name}_quick", tags=frozenset(), edition=UNDATED)
        problem = replace(problem, slow_network=True)  # as every new case has, whatever the original was released with
        by_level = {level: [dtype] for level in LEVELS}
        copies.append(replace(by_name[name], problem=problem, dtypes=by_level, one_world="full"))
    return copies
