"""A failing case as a ``torchrun`` script that needs only torch and the adapter."""

import os
import pprint
from importlib import resources
from typing import Any

import torch
from torch import Tensor

from conformance.cases import inputs, layouts
from conformance.cases.case import Case
from conformance.errors import UsageError
from conformance.judge import tolerance
from conformance.judge.expectation import expect
from conformance.loading import Implementation
from conformance.reproduce.shrink import Failure
from conformance.runner import dtensors
from conformance.runner.memory import Placed

MAX_ELEMENTS = 2**20


def render(implementation: Implementation, failure: Failure, case: Case, strict: bool, name: str) -> str:
    """``case`` is the failure's, fitted to the adapter."""
    if case.copies * torch.Size(case.tokens).numel() * sum(case.class_sizes) > MAX_ELEMENTS:
        raise UsageError(f"{case.id} is too large to write into a script; add --shrink")
    reference, on_cpu = implementation.reference, failure.run.results[0].device == "cpu"
    root = os.path.dirname(reference.file or "")
    for _ in range((reference.module or "").count(".")):
        root = os.path.dirname(root)
    setting = {
        "adapter": (reference.module, reference.file, reference.attribute),
        "path": root,
        "env": implementation.environment(on_cpu),
        "backend": failure.run.results[0].backend,
        "device": failure.run.results[0].device,
        "groups": case.grouping.members,
        "mesh": dict(case.mesh),
        "mode": case.mode,
        "probe": case.probe,
        "returns": case.returns,
        "partial_hidden": case.conventions["hidden_grad"] == "partial",
    }
    ranks = [_rank(case, failure.seed, rank, strict) for rank in range(case.grouping.world)]
    found = "\n".join(f"#   {r.check}: {r.message.splitlines()[0]}" for r in failure.run.failures)
    header = (
        f"# Reproduces a failure of {implementation.name}, from the case {case.id}:\n{found}\n#\n"
        f"#   torchrun --standalone --nproc-per-node {case.grouping.world} {os.path.basename(name)}\n\n"
        "from math import inf, nan  # noqa: F401\n\n"
        f"SETTING = {pprint.pformat(setting, width=110, sort_dicts=False)}\n\n"
        "# By rank. The right values are F.cross_entropy's in fp64, each with the error allowed.\n"
        f"RANKS = {pprint.pformat(ranks, width=110, compact=True, sort_dicts=False)}\n\n"
    )
    return header + resources.files(__package__).joinpath("body.txt").read_text()


def _rank(case: Case, seed: int, rank: int, strict: bool) -> dict[str, Any]:
    group, position = case.grouping.locate(rank)
    holding, dim = layouts.holding(case, position), int(case.options.get("dim", -1))

    def local(kind: str, whole: Tensor, form: str, gradient: bool = False) -> dict[str, Any]:
        part, classes = whole[holding.region(kind)], kind in ("logits", "soft_labels")
        if classes:
            part, whole = part.movedim(-1, dim), whole.movedim(-1, dim)
        placed = Placed(part, form, torch.device("cpu")).tensor
        spec: dict[str, Any] = {
            "values": part.flatten().tolist(),
            "dtype": str(part.dtype).removeprefix("torch."),
            "shape": tuple(part.shape),
        }
        spec |= {
            "stride": placed.stride(),
            "offset": placed.storage_offset(),
            "requires_grad": gradient,
            "leaf": form == "leaf",
        }
        if case.mesh and kind not in ("", "class_weight"):
            axes = dtensors.sharded_axes(
                part.ndim, tuple(case.mesh), case.mesh_shards, dim % part.ndim if classes else None
            )
            spec |= {"whole": tuple(whole.shape), "sharded_axes": axes}
        return spec

    def call(made: inputs.Inputs) -> dict[str, Any]:
        tensors = {
            name: local(
                name, whole, "plain" if name == "bias" else case.memory, case.mode not in ("frozen", f"frozen_{name}")
            )
            for name, whole in made.tensors.items()
        }
        tensors["target"] = local(
            "soft_labels" if case.targets == "soft" else "target", made.target, case.target_memory
        )
        tensors |= {
            name: local(name, value, case.target_memory)
            for name, value in made.options.items()
            if torch.is_tensor(value)
        }
        options = {name: value for name, value in made.options.items() if name not in tensors}
        upstream = {name: local("", whole, case.upstream_memory) for name, whole in made.upstream.items()}
        return {"tensors": tensors, "options": options, "upstream": upstream}

    made, right = inputs.make(case, seed, group), {}
    for name, expected in expect(case, made, strict).items():
        region = () if name == "softmax" and case.mesh else holding.region(name)
        bound = expected.bound + expected.roundings * tolerance.narrow_unit(case) * expected.value.abs()
        bound = bound + (tolerance.smallest(inputs.TORCH_DTYPES[case.narrow_dtype]) if case.narrow_dtype else 0)
        if expected.judged is not None:
            bound = bound.masked_fill(~expected.judged, torch.inf)
        parts = (
            each[region].movedim(-1, dim) if name in ("logits", "softmax") else each[region]
            for each in (expected.value, bound)
        )
        right[name] = tuple(part.flatten().tolist() for part in parts)
    data = {"span": holding.span, "call": call(made), "right": right}
    if case.probe:
        data["second_call"] = call(
            inputs.make(case, seed, group, int(case.probe == "reuse"), case.probe == "bad_target")
        )
    return data
