"""The cases of a trainer: each device mesh that it declares, with each kind of batch and number of micro-batches."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from conformance.core.errors import suggest
from conformance.core.ids import Grouping, meshes
from conformance.engine.problems import BaseFamily, Undeclared, Unsupported
from conformance.training.declared.batches import MASKS
from conformance.training.declared.cases import WHOLE_UPDATES, StepCase, StepMesh, StepProblem, TrainingStep
from conformance.training.declared.declaration import DTYPES, MESH_DIMS, Trainer

BATCH_ROWS = 12  # for each dp rank and pipeline stage: 1, 2, 3 or 6 micro-batches then hold whole pairs of rows
POSITIONS, LONG_POSITIONS, VOCAB_SIZE = 24, 520, 96


class Row(NamedTuple):
    step: TrainingStep
    quick: str = "fp32"  # its dtypes at level quick; the other levels run it in fp32 and bf16
    needs_dim: str | None = None  # a mesh dimension without which it would be the same as another row


_STEPS = (
    Row(TrainingStep("even")),
    Row(TrainingStep("prompts"), quick="fp32 bf16"),
    Row(TrainingStep("short_rows"), needs_dim="dp"),
    Row(TrainingStep("first_rank_idle"), needs_dim="dp"),
    Row(TrainingStep("last_rank_idle"), needs_dim="dp"),
    Row(TrainingStep("first_row"), quick=""),
    Row(TrainingStep("last_row")),
    Row(TrainingStep("late_answers"), needs_dim="sp"),
    Row(TrainingStep("prompts", tied=True)),
    Row(TrainingStep("prompts", frozen=True)),
    Row(TrainingStep("prompts", long_rows=True)),
    Row(TrainingStep("even", 2)),
    Row(TrainingStep("prompts", 2), quick="fp32 bf16"),
    Row(TrainingStep("first_micro_batch_idle", 2)),
    Row(TrainingStep("last_micro_batch_idle", 2)),
    Row(TrainingStep("first_rank_idle", 2), quick="", needs_dim="dp"),
    Row(TrainingStep("last_rank_idle", 2), quick="", needs_dim="dp"),
    Row(TrainingStep("first_row", 2)),
    Row(TrainingStep("last_row", 2), quick=""),
    Row(TrainingStep("late_answers", 2), quick="", needs_dim="sp"),
    Row(TrainingStep("prompts", 2, tied=True), quick=""),
    Row(TrainingStep("prompts", 2, frozen=True), quick=""),
    Row(TrainingStep("prompts", 3)),
    Row(TrainingStep("short_rows", 2)),
    Row(TrainingStep("last_micro_batch_idle", 3), quick=""),
    Row(TrainingStep("prompts", 6), quick=""),
)
# A weight of 0 makes the gradients before it 0 too, so that nothing shows what a step does with those.
_NONZERO_WEIGHTS = (
    Row(TrainingStep("prompts", nonzero_weights=True)),
    Row(TrainingStep("prompts", 2, nonzero_weights=True)),
    Row(TrainingStep("first_rank_idle", nonzero_weights=True), quick="", needs_dim="dp"),
    Row(TrainingStep("last_micro_batch_idle", 2, nonzero_weights=True), quick=""),
)
_TURNS = (
    Row(TrainingStep("turns")),
    Row(TrainingStep("turns", 2), quick=""),
    Row(TrainingStep("turns_one_part_idle", 2)),
)
ROWS_BY_EDITION = {3: _STEPS, 4: (*_NONZERO_WEIGHTS, *_TURNS)}


def families(trainer: Trainer, grouping: Grouping) -> Iterator[BaseFamily[StepProblem]]:
    """Yield the trainer's families of test cases: one for each mesh shape, kind of batch and number of micro-batches.

    Yields nothing if ``grouping`` splits the world into subgroups, since trainers use the default process group.
    """
    if not grouping.whole:
        return
    for shape in meshes(grouping.size, [dim for dim in MESH_DIMS if dim in trainer.mesh_dims]):
        has_stages = shape.get("pp", 1) > 1
        for edition, rows in ROWS_BY_EDITION.items():
            for step, quick, needs_dim in rows:
                if (needs_dim and shape.get(needs_dim, 1) == 1) or _refusal(step, trainer, grouping):
                    continue
                problem = StepProblem(
                    name(shape, step), edition=max(edition, WHOLE_UPDATES * has_stages), step=step, mesh=StepMesh(shape)
                )
                yield BaseFamily(problem, {"quick": quick.split(), "standard": [*DTYPES], "full": [*DTYPES]})


def name(shape: Mapping[str, int], step: TrainingStep) -> str:
    """Return the last part of a case's id, such as "dp2_sp2_micro2_prompts"."""
    sizes = {**shape, "micro": step.micro_batches}
    return "_".join([*(f"{part}{size}" for part, size in sizes.items() if size > 1), step.label])


def fit(problem: StepProblem, trainer: Trainer) -> StepCase:
    """Choose the sizes of the problem's batch and vocabulary, or raise ``Unsupported``."""
    step, sizes = problem.step, dict.fromkeys(MESH_DIMS, 1) | dict(problem.mesh.shape)
    mesh = {dim: size for dim, size in sizes.items() if (dim, size) != ("pp", 1) or dim in trainer.mesh_dims}
    if step.mask not in MASKS:
        raise Unsupported(f"--change has an unknown step.mask (which tokens have labels){suggest(step.mask, MASKS)}")
    if step.micro_batches < 1 or BATCH_ROWS % step.micro_batches:
        raise Unsupported(f"step.micro_batches in --change must divide the {BATCH_ROWS} rows of each dp rank")
    if math.prod(mesh.values()) != problem.grouping.world:
        raise Unsupported(f"the mesh {mesh} does not have {problem.grouping.world} ranks")
    problem.check_declared(trainer)
    if not problem.features <= trainer.supports:
        raise Undeclared(*problem.features)
    refusal = _refusal(step, trainer, problem.grouping)
    if refusal:
        raise Unsupported(refusal)
    undeclared = [dim for dim, size in mesh.items() if size > 1 and dim not in trainer.mesh_dims]
    if undeclared:
        raise Undeclared(f"the mesh dimension {', '.join(undeclared)}")
    pieces = 2 * mesh["sp"]  # as zigzag order cuts a row
    return StepCase(
        problem=replace(problem, mesh=StepMesh(mesh)),
        rows=BATCH_ROWS * mesh["dp"] * sizes["pp"],
        positions=pieces * max(3, math.ceil((LONG_POSITIONS if step.long_rows else POSITIONS) / pieces)),
        vocab_size=mesh["tp"] * math.ceil(VOCAB_SIZE / mesh["tp"]),
    )


def on_one_rank(case: StepCase) -> StepCase:
    """Return the case with the same batch and vocabulary, on a single rank."""
    unsplit = StepMesh(dict.fromkeys(case.mesh, 1))
    return replace(case, problem=replace(case.problem, grouping=Grouping(1, 1), mesh=unsplit))


def _refusal(step: TrainingStep, trainer: Trainer, grouping: Grouping) -> str | None:
    """Return why this kind of step cannot test this trainer on these ranks, or None if it can."""
    if trainer.model and (step.tied or step.long_rows):
        return "the suite cannot tie a model that it did not build, and does not know how many positions it takes"
    if not trainer.model and step.nonzero_weights:
        return "the suite's own model has no weight of 0"
    if trainer.reference == "self" and grouping.size == step.micro_batches == 1:
        return "with reference='self', one rank and one micro-batch is the reference, and shows nothing"
    return None
