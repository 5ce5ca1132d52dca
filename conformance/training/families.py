"""The cases of a trainer: each device mesh that it declares, with each kind of batch and number of micro-batches."""

import math
from collections.abc import Iterator
from dataclasses import replace

from conformance.core.declaration import MESH_DIMS, Trainer
from conformance.core.ids import Grouping
from conformance.losses.cases.case import Case, Partition
from conformance.losses.cases.choices import MeshPlacement, TrainingStep
from conformance.losses.cases.problem import Family, Problem, Undeclared, Unsupported, edition, family
from conformance.losses.layouts import splitting
from conformance.training.batches import MASKS
from conformance.training.model import TinyModel

FIRST_EDITION = 3
CHECKS = ("completes", "loss", "gradient", "agreement", "collectives")
ROWS = 12  # for each dp rank: 1, 2, 3 or 6 micro-batches then hold whole pairs of rows
POSITIONS, LONG_POSITIONS, VOCAB_SIZE = 24, 520, 96

# Each row: the step, its dtypes at level quick, and a mesh dimension that must exceed 1 for it to differ from others.
_STEPS = (
    (TrainingStep("even"), "fp32", None),
    (TrainingStep("prompts"), "fp32 bf16", None),
    (TrainingStep("short_rows"), "fp32", "dp"),
    (TrainingStep("first_rank_idle"), "fp32", "dp"),
    (TrainingStep("last_rank_idle"), "fp32", "dp"),
    (TrainingStep("first_row"), "", None),
    (TrainingStep("last_row"), "fp32", None),
    (TrainingStep("late_answers"), "fp32", "sp"),
    (TrainingStep("prompts", tied=True), "fp32", None),
    (TrainingStep("prompts", frozen=True), "fp32", None),
    (TrainingStep("prompts", long_rows=True), "fp32", None),
    (TrainingStep("even", 2), "fp32", None),
    (TrainingStep("prompts", 2), "fp32 bf16", None),
    (TrainingStep("first_micro_batch_idle", 2), "fp32", None),
    (TrainingStep("last_micro_batch_idle", 2), "fp32", None),
    (TrainingStep("first_rank_idle", 2), "", "dp"),
    (TrainingStep("last_rank_idle", 2), "", "dp"),
    (TrainingStep("first_row", 2), "fp32", None),
    (TrainingStep("last_row", 2), "", None),
    (TrainingStep("late_answers", 2), "", "sp"),
    (TrainingStep("prompts", 2, tied=True), "", None),
    (TrainingStep("prompts", 2, frozen=True), "", None),
    (TrainingStep("prompts", 3), "fp32", None),
    (TrainingStep("short_rows", 2), "fp32", None),
    (TrainingStep("last_micro_batch_idle", 3), "", None),
    (TrainingStep("prompts", 6), "", None),
)
# A weight of 0 makes the gradients before it 0 too, so that nothing shows what a step does with those.
_NONZERO_WEIGHTS = (
    (TrainingStep("prompts", nonzero_weights=True), "fp32", None),
    (TrainingStep("prompts", 2, nonzero_weights=True), "fp32", None),
    (TrainingStep("first_rank_idle", nonzero_weights=True), "", "dp"),
    (TrainingStep("last_micro_batch_idle", 2, nonzero_weights=True), "", None),
)
_BY_EDITION = [(number, row) for number, rows in ((FIRST_EDITION, _STEPS), (4, _NONZERO_WEIGHTS)) for row in rows]


def families(trainer: Trainer, grouping: Grouping) -> Iterator[Family]:
    """Yield the trainer's families of test cases: one for each mesh shape, kind of batch and number of micro-batches.

    Yields nothing if ``grouping`` splits the world into subgroups, since trainers use the default process group.
    """
    for shape in splitting.mesh_shapes(grouping.size, trainer.mesh_dims) if grouping.whole else ():
        split = [f"{dim}{size}" for dim, size in shape.items() if size > 1]
        for number, (step, quick, dim) in _BY_EDITION:
            if (dim and shape.get(dim, 1) == 1) or _unfit_model(step, trainer):
                continue
            if trainer.reference == "self" and grouping.size == step.micro_batches == 1:  # which is the reference
                continue
            name = "_".join([*split, *[f"micro{step.micro_batches}"] * (step.micro_batches > 1), step.label])
            made = family(name, quick, "fp32 bf16", "fp32 bf16", mesh=MeshPlacement(shape), step=step, reduction="mean")
            yield from edition(number, made)


def widest(trainer: Trainer) -> list[Trainer]:
    """Return declarations whose cases together are all that a trainer can have: with its own model, and without."""
    wide = replace(trainer, mesh_dims=frozenset(MESH_DIMS), reference="next_token")
    return [replace(wide, model=None), replace(wide, model=TinyModel)]


def features(problem: Problem) -> frozenset[str]:
    """Return what a trainer must declare in ``supports`` to run the problem: "accumulation" if it has micro-batches."""
    return frozenset(["accumulation"] if problem.step and problem.step.micro_batches > 1 else [])


def fit(problem: Problem, trainer: Trainer) -> Case:
    """Choose the sizes of the problem's batch and vocabulary, or raise ``Unsupported``."""
    step = problem.step
    assert step is not None
    if step.mask not in MASKS or step.micro_batches < 1 or ROWS % step.micro_batches:
        raise Unsupported(f"a step needs a mask among {', '.join(MASKS)}, and micro-batches that divide {ROWS} rows")
    if problem.dtype not in trainer.dtypes:
        raise Undeclared(f"the dtype {problem.dtype}")
    if trainer.world_sizes is not None and problem.grouping.size not in trainer.world_sizes:
        raise Undeclared(f"world size {problem.grouping.size}")
    if missing := features(problem) - trainer.supports:
        raise Undeclared(*missing)
    if why := _unfit_model(step, trainer):
        raise Unsupported(why)
    if trainer.reference == "self" and problem.grouping.size == step.micro_batches == 1:
        raise Unsupported("with reference='self', one rank and one micro-batch is the reference, and shows nothing")
    shape = splitting.mesh_shape(problem, trainer.mesh_dims)
    mesh = {dim: shape.get(dim, 1) for dim in MESH_DIMS}
    pieces = 2 * mesh["sp"]  # as zigzag order cuts a row
    positions = pieces * max(3, math.ceil((LONG_POSITIONS if step.long_rows else POSITIONS) / pieces))
    vocab_size = mesh["tp"] * math.ceil(VOCAB_SIZE / mesh["tp"])
    return _case(problem, mesh, ROWS * mesh["dp"], positions, vocab_size)


def on_one_rank(case: Case) -> Case:
    """Return the case with the same sizes, on a single rank."""
    problem = replace(case.problem, grouping=Grouping(1, 1))
    return _case(problem, dict.fromkeys(MESH_DIMS, 1), case.tokens[0], case.tokens[1], case.partition.columns)


def _unfit_model(step: TrainingStep, trainer: Trainer) -> str | None:
    """Return why the trainer's model does not suit this step, or None if it does."""
    if trainer.model and (step.tied or step.long_rows):
        return "the suite cannot tie a model that it did not build, and does not know how many positions it takes"
    if not trainer.model and step.nonzero_weights:
        return "the suite's own model has no weight of 0"
    return None


def _case(problem: Problem, mesh: dict[str, int], rows: int, positions: int, vocab_size: int) -> Case:
    classes, own_rows, own_positions = (
        (total // mesh[dim],) * mesh[dim] for total, dim in ((vocab_size, "tp"), (rows, "dp"), (positions, "sp"))
    )
    partition = Partition(
        (rows, positions), classes, token_sizes=(own_rows, own_positions), mesh=mesh, documents=(0, positions)
    )
    return Case(problem, partition, "training_step", ("loss",), {"order": "contiguous"}, None)
