"""The global batch on which a training step is tested. Its masks give ranks and micro-batches unequal token counts."""

import zlib
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from conformance.training.declared.cases import StepCase, TrainingStep

IGNORED = -100
# Each mask, and what it means for a report.
MASKS = {
    "even": "every rank and micro-batch has the same number of tokens",
    "prompts": "prompts and padding are masked, unevenly",
    "short_rows": "the later rows are much shorter, so each rank and micro-batch has another longest row",
    "first_rank_idle": "the rows of the first dp rank have nothing to learn",
    "last_rank_idle": "the rows of the last dp rank have nothing to learn",
    "first_micro_batch_idle": "each rank's first micro-batch has nothing to learn",
    "last_micro_batch_idle": "each rank's last micro-batch has nothing to learn",
    # These two leave ranks and micro-batches idle however the trainer deals out the rows.
    "first_row": "only the first row has anything to learn",
    "last_row": "only the last row has anything to learn",
    "late_answers": "only the last positions have anything to learn",
    "turns": "each row is a conversation, in which only every other turn has labels",
    "turns_one_part_idle": "the last dp rank's first micro-batch has nothing to learn",
}
IDLE = MASKS.keys() - {"even", "prompts", "short_rows", "turns"}  # those that leave some part with nothing to learn


@dataclass(frozen=True)
class Recipe:
    """The sizes, dtype and seed that determine a training step's test model and batch, whichever ranks run it.

    The label masks are designed for a split into ``dp`` data-parallel ranks, ``sp`` sequence-parallel ranks and
    ``step.micro_batches`` micro-batches.
    """

    step: TrainingStep
    rows: int
    positions: int
    vocab_size: int
    dp: int
    sp: int
    dtype: str
    seed: int

    @classmethod
    def of(cls, case: StepCase, seed: int) -> Self:
        sizes = {"rows": case.rows, "positions": case.positions, "vocab_size": case.vocab_size}
        return cls(
            case.problem.step, **sizes, dp=case.mesh["dp"], sp=case.mesh["sp"], dtype=case.problem.dtype, seed=seed
        )


def draw(recipe: Recipe) -> dict[str, Tensor]:
    """Return ``input_ids``, unshifted ``labels`` and ``attention_mask``, each ``[B, S]``, and ``advantages[B]``."""
    rng = np.random.default_rng([recipe.seed, zlib.crc32(recipe.step.label.encode()), recipe.step.micro_batches])
    ids = rng.integers(recipe.vocab_size, size=(recipe.rows, recipe.positions))
    attended, labelled = _masks(recipe, rng)
    # Class 0 is the padding and also a real token, as where a tokenizer pads with its end-of-text token.
    ids[~attended] = ids[np.arange(recipe.rows), attended.sum(1) - 1] = 0
    return {
        "input_ids": torch.from_numpy(ids),
        "labels": torch.from_numpy(np.where(labelled, ids, IGNORED)),
        "attention_mask": torch.from_numpy(attended).long(),
        "advantages": torch.from_numpy(rng.choice([-1, 1], recipe.rows) * rng.uniform(0.5, 1.5, recipe.rows)).float(),
    }


def answers(labels: Tensor) -> Tensor:
    """Return the mask of each row's positions from its first label to its last."""
    labelled = labels != IGNORED
    return (labelled.cumsum(1) > 0) & (labelled.flip(1).cumsum(1).flip(1) > 0)


def _masks(recipe: Recipe, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return two ``[B, S]`` masks: of the tokens that are not padding, and of those that have a label."""
    rows, length, mask = recipe.rows, recipe.positions, recipe.step.mask
    row, position, piece = np.arange(rows)[:, None], np.arange(length), length // (2 * recipe.sp)
    everything = np.ones((rows, length), bool)
    if mask == "even":
        # A row's last position predicts nothing. With sp, each other piece of the row loses one inner token to match.
        return everything, everything & ~((recipe.sp > 1) & (position % piece == 2) & (position < length - piece))
    if mask == "late_answers":
        return everything, position >= length - rng.integers(1, piece, (rows, 1))
    if mask in ("first_row", "last_row"):
        return everything, (row == (0 if mask == "first_row" else rows - 1)) & (position >= 3)

    end = length - rng.integers(0, length // 4, (rows, 1)) * (row % 3 != 0)
    if mask == "short_rows":
        end = length - row * (length - 5) // rows
    # Prompts grow from row to row, and alternate, so that counts differ for rows dealt out in blocks or in turn.
    prompt = (row / rows * 0.6 + row % 2 * 0.3) * rng.uniform(0.7, 1, (rows, 1)) * (end - 2)
    rank, own_row = np.divmod(row, rows // recipe.dp)
    micro_batch = own_row // (rows // recipe.dp // recipe.step.micro_batches)
    idle = {
        "first_rank_idle": rank == 0,
        "last_rank_idle": rank == recipe.dp - 1,
        "first_micro_batch_idle": micro_batch == 0,
        "last_micro_batch_idle": micro_batch == recipe.step.micro_batches - 1,
        "turns_one_part_idle": (rank == recipe.dp - 1) & (micro_batch == 0),
    }.get(mask, row < 0)
    is_answer = position >= prompt.astype(int)
    if mask.startswith("turns"):  # the first row has no prompt, so that a label stands where nothing predicts it
        is_answer = (position // rng.integers(2, 6, (rows, 1)) + (row == 0)) % 2 == 1
    return position < end, is_answer & (position < end) & ~idle
