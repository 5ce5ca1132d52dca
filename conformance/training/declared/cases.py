"""The problem and the case of a training step: how it is split, and which batch and model it gets."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from conformance.core.errors import UsageError
from conformance.core.ids import CaseId
from conformance.engine.problems import BaseCase, BaseProblem
from conformance.training.declared.declaration import CASE_PREFIX

WHOLE_UPDATES = 4  # the edition that judges more than the first gradient, and has pipelines


@dataclass(frozen=True)
class TrainingStep:
    """The batch and the model that a trainer gets in one case."""

    mask: str  # which tokens have a label: a key of batches.MASKS
    micro_batches: int = 1
    tied: bool = False  # whether the head shares the embedding's weight
    frozen: bool = False  # whether the first trainable parameter is frozen
    long_rows: bool = False
    nonzero_weights: bool = False  # whether the trainable weights that start at 0, as LoRA's B does, get small values

    @property
    def tests_clip(self) -> bool:
        """Whether the step is also run with a large gradient. A clip's faults depend on the split, not on the mask."""
        return self.mask == "prompts" and self.micro_batches <= 2 and not (self.long_rows or self.frozen)

    @property
    def label(self) -> str:
        """The last part of the case's id."""
        if self.nonzero_weights:
            return f"{self.mask}_nonzero_weights"
        return next((name for name in ("tied", "frozen", "long_rows") if getattr(self, name)), self.mask)


@dataclass(frozen=True)
class StepMesh:
    shape: Mapping[str, int] = field(default_factory=dict)  # size by dimension name; one that is left out has size 1

    def __post_init__(self) -> None:
        if self.shape is None:  # as --change may ask
            raise UsageError('a trainer\'s case needs a mesh.shape, such as {"dp": 2}')


@dataclass(frozen=True)
class StepProblem(BaseProblem):
    """One test of a training step: a kind of batch and model, split over a device mesh and into micro-batches."""

    step: TrainingStep = TrainingStep("even")
    mesh: StepMesh = StepMesh()
    long_skips_interpreter: bool = True

    @property
    def id(self) -> CaseId:
        return CaseId(CASE_PREFIX, self.grouping, self.dtype, self.name)

    @property
    def traits(self) -> tuple[str, ...]:
        flags = {f"{dim} > 1": size > 1 for dim, size in self.mesh.shape.items()}
        flags |= {"uneven counts": self.step.mask != "even", "micro-batches": self.step.micro_batches > 1}
        flags |= {self.step.label: self.step.label not in ("even", "prompts")}
        return self.dtype, *(trait for trait, holds in flags.items() if holds)

    @property
    def features(self) -> frozenset[str]:
        """What a trainer must have in ``supports`` to run it."""
        return frozenset({"accumulation"} if self.step.micro_batches > 1 else ())


@dataclass(frozen=True)
class StepCase(BaseCase[StepProblem]):
    """A problem of a training step, with the sizes of its global batch and of its vocabulary."""

    rows: int
    positions: int
    vocab_size: int

    @property
    def token_count(self) -> int:
        return self.rows * self.positions

    @property
    def mesh(self) -> Mapping[str, int]:
        return self.problem.mesh.shape

    @property
    def is_split(self) -> bool:
        return self.grouping.world > 1 or self.problem.step.micro_batches > 1
