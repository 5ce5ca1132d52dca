"""The released cases as tables. Users keep case ids in baselines, so neither an id nor its input may ever change."""

import hashlib
from collections import defaultdict

import torch

import conformance
from conformance import operations, planning
from conformance.cases.problem import Unsupported
from conformance.checks.bad_target import bad_id
from conformance.settings import LEVELS, Settings

# Everything that could be declared in edition 1, so that no case loses an option.
SUPPORTS = {"ignore_index", "label_smoothing", "class_weight", "temperature", "softcap", "z_loss"}
SUPPORTS |= {"token_temperature", "uneven", "padded"}
DECLARATIONS = {
    "vocab": {"supports": SUPPORTS | {"bias"}, "returns": ("loss", "log_probs", "entropy", "softmax")},
    "sequence": {"supports": SUPPORTS},
    "linear": {"supports": SUPPORTS | {"bias"}, "returns": ("loss", "log_probs", "entropy")},
    "mesh": {"supports": SUPPORTS | {"dim", "soft_labels"}, "mesh_dims": {"dp", "sp", "tp"}},
}


def declared(layout):
    declare = conformance.adapter(layout, reductions={"none", "mean", "sum"}, **DECLARATIONS[layout])
    return declare(lambda *arguments, **options: None)


def cases(adapter, level):
    problems = planning.problems(adapter, Settings(level=level, world_sizes=(1, 2, 3, 4, 8)))
    return [problem for problem in problems if problem.edition == 1]


def ids(layout):
    """A line for each family: its dtypes at each level, and its groupings of ranks."""
    seen = defaultdict(lambda: {level: set() for level in LEVELS})
    for level in LEVELS:
        for case in cases(declared(layout), level):
            prefix, ranks, dtype, family = str(case.id).split("-")
            assert prefix == layout
            seen[family][level].add((dtype, ranks))
    lines = []
    for family, by_level in sorted(seen.items()):
        groupings = sorted({ranks for _, ranks in by_level["full"]})
        dtypes = [sorted({dtype for dtype, _ in by_level[level]}) for level in LEVELS]
        # The line stands for every combination, so it must be so.
        assert [len(by_level[level]) for level in LEVELS] == [len(each) * len(groupings) for each in dtypes]
        lines.append(" | ".join([f"{family:26}", *(f"{' '.join(each):19}" for each in dtypes), " ".join(groupings)]))
    return "\n".join([*lines, ""])


def hashes(layout):
    """A line for each family and dtype, with a hash of the inputs at each grouping of ranks."""
    adapter, found = declared(layout), defaultdict(list)
    for case in cases(adapter, "full"):
        _, ranks, dtype, family = str(case.id).split("-")
        found[f"{family:26} {dtype}"].append(f"{ranks}={digest(case, adapter)}")
    return "".join(f"{name} {' '.join(sorted(each))}\n" for name, each in sorted(found.items()))


def digest(problem, adapter):
    try:
        case = planning.fit(problem, adapter)
    except Unsupported:
        return "-"
    problem, split, last_group = case.problem, case.partition, len(case.grouping.members) - 1
    made = operations.of(case).make(case, 0, last_group, bad_id=bad_id(case) if problem.probe == "bad_target" else None)
    values = made.tensors | made.options | {f"upstream {name}": value for name, value in made.upstream.items()}
    values["shards"] = split.class_sizes, split.token_sizes, dict(split.mesh)
    mode = "".join(f"frozen_{name}" for name in problem.frozen) or problem.mode
    values["forms"] = problem.memory, problem.target_memory, problem.upstream_memory, mode, problem.copies
    state = hashlib.sha256()
    for name, value in sorted(values.items()):
        if torch.is_tensor(value):
            state.update(f"{name} {value.dtype} {list(value.shape)}".encode())
            state.update(value.double().contiguous().numpy().tobytes())
        else:
            state.update(f"{name} {value!r}".encode())
    return state.hexdigest()[:6]
