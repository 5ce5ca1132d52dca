"""Groups of settings of a test case, each of which only some losses or checks read. Defaults are the simplest."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass


class Tag(enum.StrEnum):
    """A mark on a family (a named test case, in all its dtypes), by which a check picks cases for its slower tests."""

    DEVICE = enum.auto()  # the `device` check traces the family in the adapter's first dtype
    DEVICE_EVERY_DTYPE = enum.auto()  # the `device` check traces the family in every dtype
    DEVICE_EVERY_WORLD = enum.auto()  # the `device` check traces the family at each world size, even at level quick
    SWITCHES = enum.auto()  # the `training` check runs the family under each of torch's global switches
    REFILL = enum.auto()  # `reuse` overwrites its labels and masks between forward and backward
    OTHER_OPTIONS = enum.auto()  # `reuse` calls it on the same tensors with other options, before and after
    PRECISION = enum.auto()  # `loss` notes if it passes only because PyTorch's own 16-bit error is allowed


@dataclass(frozen=True)
class Values:
    """How the tensor options of a cross-entropy are drawn."""

    class_weights: str | None = None  # a key of cross_entropy_families.CLASS_WEIGHTS
    soft_labels: str = "sparse"  # see patterns.soft_labels
    biases: str | None = None  # "wide" for a hundred times the usual size
    temperatures: str | None = None  # "wide" for per-token temperatures over several decades
    candidates: str = "top_p"  # which classes sampling kept: one of options.candidates.KINDS
    candidate_count: int = 6  # how many slots each token has for them


@dataclass(frozen=True)
class Teacher:
    """How the teacher of a distillation is drawn. The problem's own fields describe the student."""

    rows: str = "normal"  # "equal", "equal_at_first" or "close" to the student's, or a key of patterns.ROWS
    offset: int | None = None  # None for the student's
    scale: float | None = None  # None for the student's
    masked: str | None = None  # "teacher" or "student", if only that side has the -inf columns
    requires_grad: bool = False
    ties: bool = False  # whether several classes tie for the k-th place
    k: int | None = None  # for a teacher that arrives as its top k
    unsorted: bool = False  # whether those k come in a random order
    padding: int = 0  # how many more slots follow those k, each with the id -1 and a log-prob of -inf
    ragged: bool = False  # whether tokens have from 1 to k classes, and such padding in their other slots
    has_a_sure_student: bool = False  # whether the student all but certainly picks the teacher's likeliest class


@dataclass(frozen=True)
class HiddenStates:
    """The input of a linear head."""

    width: int = 24
    pattern: str | None = None  # "outliers" for a few huge features, or "zero_rows"
    repeated_features: int = 0  # extra features that the benchmark's ranks add by copying drawn ones


@dataclass(frozen=True)
class MeshPlacement:
    """The device mesh, and the placement of the logits on it."""

    shape: Mapping[str, int] | None = None  # size by dimension name; None lets the family's name pick one
    replicated: str | None = None  # a dimension on which the logits are `Replicate`
    partial: str | None = None  # a dimension on which the logits are `Partial`
    averaged: bool = False  # whether `partial` reduces by "avg" instead of "sum"
    order: str | None = None  # "tp_first" for the dimensions in reverse, or "column_major" for the ranks


@dataclass(frozen=True)
class BatchContents:
    """What the rows of a training batch hold."""

    mask: str | None = None  # which additional tokens are ignored: one of batch_families.MASKS, or see Batch._masked
    documents: str | None = None  # where packed documents end: a key of batch_families.DOCUMENTS, "many" or "long"
    micro_batches: int | None = None  # how many calls share the rows; None for one call with no `num_tokens`


@dataclass(frozen=True)
class Compilation:
    """The arguments of ``torch.compile``."""

    backend: str = "aot_eager"
    dynamic: bool = False
