"""The released cases, as text. Users keep case ids in baselines, so neither an id nor its input may ever change.

``python -m tests.released.tables vocab 2`` prints a line for each case of that declaration and edition. When a digest
in ``test_editions.py`` fails, compare this with what the last good commit prints.
"""

import hashlib
import sys

import torch

import conformance
from conformance.core.settings import LEVELS, Settings
from conformance.engine.problems import Unsupported
from conformance.losses import operations
from conformance.losses.checks.bad_target import bad_id
from conformance.training.declared import batches
from tests.subjects import planned

WORLDS = (1, 2, 3, 4, 8)
# Everything that could be declared, so that no case loses an option.
_SHARDS = {"uneven", "padded"}
_LOSS = {"ignore_index", "label_smoothing", "class_weight", "temperature", "softcap", "z_loss", "token_temperature"}
_LOSS |= _SHARDS
_MESH = {"mesh_dims": {"dp", "sp", "tp"}}
_STEP = {"layout": "batch", "supports": _LOSS | {"packed", "num_tokens"}, **_MESH}
_DISTILLING = {"operation": "distillation", "supports": {"temperature", "mask", "beta", "top_k", *_SHARDS}}
DECLARATIONS = {
    "vocab": {"supports": _LOSS | {"bias"}, "returns": ("loss", "log_probs", "entropy", "softmax")},
    "sequence": {"layout": "sequence", "supports": _LOSS},
    "linear": {"layout": "linear", "supports": _LOSS | {"bias"}, "returns": ("loss", "log_probs", "entropy")},
    "mesh": {"layout": "mesh", "supports": _LOSS | {"dim", "soft_labels", "partial"}, **_MESH},
    "batch": _STEP | {"conventions": {"shift": "here"}},
    "zigzag": _STEP | {"conventions": {"order": "zigzag"}},
    "distillation": _DISTILLING,
    "linear_distillation": _DISTILLING | {"layout": "linear"},
    "top_k": {"operation": "top_k_distillation", "supports": {"temperature", "mask", "beta", *_SHARDS}},
}
_ON_A_BATCH = {"layout": "batch", "supports": _DISTILLING["supports"] | {"num_tokens"}, **_MESH}
_SEQUENCES = {"shift": "here", "mean_over": "sequences"}
DECLARATIONS |= {  # these have cases of edition 3 only
    "candidates": {"supports": _LOSS | {"candidates"}, "returns": ("loss", "log_probs", "entropy")},
    "linear_candidates": {"layout": "linear", "supports": _LOSS | {"bias", "candidates"}},
    "ahead": DECLARATIONS["batch"] | {"supports": _STEP["supports"] | {"ahead", "candidates"}},
    "sequence_means": _STEP | {"supports": _STEP["supports"] - {"class_weight"}, "conventions": _SEQUENCES},
    "batch_linear": DECLARATIONS["batch"] | {"head": "linear", "supports": _STEP["supports"] | {"bias"}},
    "capped_distillation": _DISTILLING | {"supports": _DISTILLING["supports"] | {"softcap"}},
    "batch_distillation": _DISTILLING | _ON_A_BATCH,
    "top_k_tail": DECLARATIONS["top_k"] | {"conventions": {"top_k": "tail"}},
}
_TRAINER = {"supports": {"accumulation"}, **_MESH}
TRAINERS = {
    "trainer": _TRAINER,
    "trainer_against_itself": _TRAINER | {"reference": "self"},
    "trainer_with_a_model": _TRAINER | {"model": lambda vocab_size: None},
}


def declared(name):
    if name in TRAINERS:
        return conformance.trainer(**TRAINERS[name])(lambda *given, **options: None)
    return conformance.adapter(reductions={"none", "mean", "sum"}, **DECLARATIONS[name])(lambda *given, **options: None)


def problems(adapter, level, edition, worlds=WORLDS):
    found = planned(adapter).problems(Settings(level=level, world_sizes=worlds))
    return sorted((problem for problem in found if problem.edition == edition), key=lambda problem: str(problem.id))


def ids(name, edition):
    """Yield each case's level and id, and the released checks that judge it."""
    adapter, newest_check = declared(name), max(edition, 2)  # editions 1 and 2 were pinned together
    subject = planned(adapter)
    for level in LEVELS:
        for problem in problems(adapter, level, edition):
            every = subject.checks_of(problem)
            checks = [f"{check.name}@{check.edition}" for check in every if check.edition <= newest_check]
            yield f"{level} {problem.id} {' '.join(checks)}"


def inputs(name, edition):
    """Yield each case's id, and a digest of its inputs. Level full only adds dtypes and ranks, so a few take it."""
    adapter, is_full = declared(name), edition == 1 and name in ("vocab", "sequence", "linear", "mesh")
    for problem in problems(adapter, "full", 1) if is_full else problems(adapter, "standard", edition, (1, 2, 3, 4)):
        yield f"{problem.id} {digest(_values(problem, adapter))}"


def digest(parts):
    state = hashlib.sha256()
    for part in parts:
        state.update(part.encode() if isinstance(part, str) else part)
    return state.hexdigest()[:16]


def _values(problem, adapter):
    try:
        case = planned(adapter).fit(problem)
    except Unsupported:
        return
    values = _of_a_step(case) if isinstance(adapter, conformance.Trainer) else _of_a_loss(case)
    for name, value in sorted(values.items()):
        if not torch.is_tensor(value):
            yield f"{name} {value!r}"
            continue
        yield f"{name} {value.dtype} {list(value.shape)}"
        # A teacher's log-softmax may differ in its last bits from one CPU to another.
        bits = value.double().contiguous().view(torch.int64)
        yield (bits >> 40 if name == "teacher_log_probs" else bits).numpy().tobytes()


def _of_a_step(case):
    recipe, step = batches.Recipe.of(case, 0), case.problem.step
    model = recipe.vocab_size, step.tied, step.frozen
    return batches.draw(recipe) | {"split": (dict(case.mesh), step.micro_batches), "model": model}


def _of_a_loss(case):
    problem, split, last_group = case.problem, case.partition, len(case.grouping.members) - 1
    made = operations.of(case).make(case, 0, last_group, bad_id=bad_id(case) if problem.probe == "bad_target" else None)
    values = made.tensors | made.options | {f"upstream {name}": value for name, value in made.upstream.items()}
    values["shards"] = split.class_sizes, split.token_sizes, dict(split.mesh), split.column_major
    values["forms"] = problem.memory, problem.target_memory, problem.upstream_memory, problem.copies, problem.exotic
    values["mode"] = problem.mode, sorted(problem.frozen), problem.non_finite, sorted(split.mesh_shards)
    return values


if __name__ == "__main__":
    print(*ids(sys.argv[1], int(sys.argv[2])), *inputs(sys.argv[1], int(sys.argv[2])), sep="\n")
