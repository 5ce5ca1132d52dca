"""``replay --test``: a failure as a short pytest file that needs only torch, pytest and the code under test."""

import itertools
import math
import os
import pprint
import re
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from conformance.core.errors import UsageError
from conformance.core.settings import Settings
from conformance.core.wording import printable
from conformance.engine.examiner import plain_torch
from conformance.engine.loading.resolving import Implementation
from conformance.engine.problems import Failure
from conformance.losses import layouts, operations, planning
from conformance.losses.cases import non_finite
from conformance.losses.cases.case import Case
from conformance.losses.cases.problem import Problem
from conformance.losses.cases.tensors import TORCH_DTYPES, Inputs
from conformance.losses.checks import bad_target
from conformance.losses.declaration import Adapter
from conformance.losses.judge import spoiled
from conformance.losses.judge.compare import compare
from conformance.losses.judge.evidence import Evidence
from conformance.losses.layouts.base import local_token
from conformance.losses.operations.base import Judging
from conformance.losses.reproduction import inlining
from conformance.report import markup, summary
from conformance.report.model import Result

MOST_LINES, MOST_ELEMENTS = 78, 400
_CHECKS = ("loss", "gradient", "agreement", "non_mutation", "bad_target", "completes")
# Runs pytest as a machine without this package would.
_WITHOUT_THE_SUITE = "import sys, pytest; sys.modules['conformance'] = None; sys.exit(pytest.main(sys.argv[1:]))"


def render(implementation: Implementation[Adapter], failure: Failure[Problem], settings: Settings, path: str) -> str:
    """Return the source of a pytest file that reproduces the gravest failed check without the ``conformance`` package.

    A draft is first run in the folder of ``path``, to confirm that it fails; the caller saves the file. Raises
    ``UsageError``, with the reason, if the failure cannot be written as such a test.
    """
    case = planning.fit(failure.problem, implementation.declaration)
    result = summary.gravest_first(failure.run.failures)[0]
    folder = Path(path).absolute().parent
    _check_writable(case, result)
    with plain_torch():
        text = _source(implementation, case, failure.seed, result, settings, folder)
    lines = text.count("\n")
    if lines > MOST_LINES:
        raise UsageError(f"the test would take {lines} lines, and the limit is {MOST_LINES}; try --shrink")
    _check_that_it_fails(text, result, folder, settings.timeout)
    return text


def _check_writable(case: Case, result: Result) -> None:
    """Raise ``UsageError`` if this failure cannot be written as a short test without the ``conformance`` package."""
    problem = case.problem
    for is_so, why in (
        (result.check not in _CHECKS, f"the check {result.check} needs the suite to make or watch the calls"),
        (problem.layout == "mesh", "the mesh layout needs the suite to place its DTensors"),
        (problem.micro_batches > 1, "the case has several calls, one for each micro-batch"),
        (problem.copies * case.partition.count * case.partition.columns > MOST_ELEMENTS, "its input is too large"),
    ):
        if is_so:
            raise UsageError(why + (" to show; try --shrink" if "large" in why else ""))


def _source(
    implementation: Implementation[Adapter], case: Case, seed: int, result: Result, settings: Settings, folder: Path
) -> str:
    """Return the source of the stand-alone test, with every rank's inputs and the expected values as literals."""
    operation, problem = operations.of(case), case.problem
    specs, bad_id = operation.specs(case), bad_target.bad_id(case) if result.check == "bad_target" else None
    groups = [operation.make(case, seed, group, bad_id=bad_id) for group in range(len(case.grouping.members))]
    groups = [non_finite.plant(case, specs, each).given if problem.non_finite else each for each in groups]
    passed = [spec for spec in specs.values() if not spec.returned]
    learns = [s.name for s in passed if s.differentiable and s.name not in problem.frozen and problem.mode != "frozen"]
    judged = (result.worst or {}).get("tensor")
    backward = result.check in ("gradient", "non_mutation", "completes") and problem.differentiates
    judging = Judging(settings.strict or implementation.strict)
    compared = [judged] if judged else {"loss": list(case.returns), "gradient": learns}.get(result.check, [])
    evidence = Evidence(case, {}, seed, judging)
    arguments = [f"{spec.name}=" * spec.keyword + f'given["{spec.name}"]' for spec in passed]
    arguments.insert(sum(not spec.keyword for spec in passed), "shard")
    arguments += [f"{name}={value!r}" for name, value in groups[0].options.items()]
    ranks = [_of_rank(case, groups, rank, backward) for rank in range(case.grouping.world)]
    not_finite = list(_not_finite(evidence, compared))
    if bad_id is not None:
        held = bad_target.results_with_the_token(case)
        not_finite = [(spec.name, [(rank, at) for rank in members]) for spec, members, at in held]
        valid = [evidence.inputs(group) for group in range(len(groups))]
        for rank, own in enumerate(ranks):
            inputs = _of_rank(case, valid, rank, backward=False)["inputs"]
            own["valid"] = {name: values for name, values in inputs.items() if values != own["inputs"][name]}
    found = printable(f"{implementation.name}, {result.case}: {result.message.splitlines()[0]}")
    return markup.render(
        "test.py.jinja",
        found=textwrap.wrap(" ".join(found.split()), 116, max_lines=3),
        case=case,
        check=result.check,
        backend=result.backend,
        on_gpus=result.device == "cuda",
        ranks=[_literal(own) for own in ranks],
        dtypes=", ".join(f'"{spec.name}": {groups[0].tensors[spec.name].dtype}' for spec in passed),
        learns=learns,
        is_leaf=problem.memory == "leaf",
        strided=_strided(case),
        arguments=", ".join(arguments),
        backward=backward,
        right=[_literal(each) for each in _right_values(evidence, compared)],
        not_finite=_literal(not_finite) if not_finite else None,
        all_hold_the_token=bad_id is not None
        and all(bad_target.holds_the_token(case, rank) for rank in range(len(ranks))),
        replicas=_replicas(case) if result.check == "agreement" else None,
        env=implementation.environment(on_cpu=result.device == "cpu"),
        adapter=implementation.declaration,
        **_code(implementation, folder),
    )


def _code(implementation: Implementation[Adapter], folder: Path) -> dict[str, Any]:
    """Return the template variables that tell the generated test how to load the loss.

    A user's adapter is imported, so that the test sees later fixes to it. The source of a built-in or inferred adapter
    is copied into the test.
    """
    reference = implementation.reference
    if reference.pickled is not None:
        raise UsageError(f"the test could not import {implementation.name}: define it at the top of a module")
    code = {"root": reference.root and os.path.relpath(reference.root, folder), "inlined": None}
    if reference.source is None and not str(reference.module).startswith("conformance."):
        return code | {"module": reference.module, "attribute": reference.attribute}
    source = reference.source or Path(reference.file or "").read_text()
    return code | {"inlined": inlining.standalone(source, reference.attribute)}


def _of_rank(case: Case, groups: list[Inputs], rank: int, backward: bool) -> dict[str, Any]:
    """Return a rank's range of classes, its inputs and its upstream gradients, as plain data."""
    (group, position), layout = case.grouping.locate(rank), layouts.of(case)
    specs, holding = operations.of(case).specs(case), layout.holding(case, position)

    def own(tensors: dict[str, Tensor]) -> dict[str, Any]:
        return {name: _short(each[layout.region(case, specs[name], position)]) for name, each in tensors.items()}

    data: dict[str, Any] = {"span": holding.span, "inputs": own(groups[group].tensors)}
    data |= {} if holding.steps is None else {"steps": holding.steps.tolist()}
    return data | ({"upstream": own(groups[group].upstream)} if backward else {})


def _right_values(evidence: Evidence, names: list[str]) -> Iterator[tuple[str, list[int], Any, Any, Any]]:
    """Yield (label, global ranks, reference values, tolerances, lenience) for each shard of the tensors in ``names``.

    The generated test sums those ranks' tensors, and compares the sum with the reference values. The lenience is 1
    where a NaN or an infinity is right too, as one number or for each element.
    """
    case, layout = evidence.case, layouts.of(evidence.case)
    dtype = TORCH_DTYPES[case.narrow_dtype or "fp64"]  # a mended loss may round its results to 16 bits
    for group, members in enumerate(case.grouping.members):
        for spec in (evidence.specs[name] for name in names):
            for piece in layout.pieces(case, spec):
                whole = evidence.expected(group)[spec.name].times(piece.factor)
                region = layout.region(case, spec, piece.ranks[0])
                part = compare(case, spec, 0, group, region, [whole.value[region].to(dtype)], whole)
                free = ~part.value.isfinite() | (False if whole.judged is None else ~whole.judged[region])
                tolerance = _rounded(1.1 * part.tolerance.masked_fill(free, math.inf), 2)
                right = _rounded(part.value, 17 if case.problem.dtype == "fp64" else 9)
                lenient = torch.tensor(0) if whole.lenient is None else whole.lenient[region].int()
                lenience = lenient.unique().item() if lenient.unique().numel() == 1 else lenient.tolist()
                yield spec.label, [members[rank] for rank in piece.ranks], right, tolerance, lenience


def _not_finite(evidence: Evidence, names: list[str]) -> Iterator[tuple[str, list[tuple[int, tuple[int, ...]]]]]:
    """Yield (label, places) for each NaN or infinity that the tensors in ``names`` must show in one of those places.

    A place is a global rank, and the index of a token there, or () for the whole tensor.
    """
    case, layout = evidence.case, layouts.of(evidence.case)
    for group, members in enumerate(case.grouping.members):
        for spec in (evidence.specs[name] for name in names):
            whole, pieces = evidence.expected(group)[spec.name], [piece.ranks for piece in layout.pieces(case, spec)]
            if not spoiled.is_judged_by_rows(spec):
                must = ~whole.value.isfinite() & (True if whole.judged is None else whole.judged)
            elif case.problem.non_finite:
                must = spoiled.spoiled_rows(spec, whole.value, evidence.inputs(group).kept)
                pieces = [tuple(rank for ranks in pieces for rank in ranks)]
            else:
                continue
            for token, ranks in itertools.product(map(tuple, must.nonzero().tolist()), pieces):
                held = [(rank, token and local_token(case, token, layout.region(case, spec, rank))) for rank in ranks]
                if places := [(members[rank], at) for rank, at in held if at is not None]:
                    yield spec.label, places


def _replicas(case: Case) -> list[tuple[str, list[int]]]:
    """Return (result name, global ranks) for each set of ranks that must return identical values of that result."""
    specs, layout = operations.of(case).specs(case), layouts.of(case)
    sets = ((name, ranks) for name in case.returns for ranks in layout.replicas(case, specs[name]))
    return [(name, [members[rank] for rank in ranks]) for name, ranks in sets for members in case.grouping.members]


def _strided(case: Case) -> list[str]:
    """Return the names of the inputs that the generated test must pass as non-contiguous views."""
    specs, problem = operations.of(case).specs(case).values(), case.problem
    forms = {spec.name: problem.memory if spec.factor else problem.target_memory for spec in specs if spec.has_tokens}
    return [name for name, form in forms.items() if form not in ("plain", "leaf") and name not in case.returns]


def _short(tensor: Tensor) -> Any:
    """Return nested lists with the fewest digits that give exactly this tensor again."""
    if not tensor.is_floating_point():
        return tensor.tolist()
    lists = (_rounded(tensor, digits) for digits in (3, 5, 9, 17))
    return next(
        each for each in lists if torch.tensor(each, dtype=tensor.dtype).view_as(tensor).allclose(tensor, 0, 0, True)
    )


def _rounded(tensor: Tensor, digits: int) -> Any:
    values = [float(f"{value:.{digits}g}") for value in tensor.flatten().tolist()]
    return torch.tensor(values, dtype=torch.float64).view(tensor.shape).tolist()


def _literal(value: Any) -> str:
    return textwrap.indent(pprint.pformat(value, width=114, compact=True, sort_dicts=False), "    ").replace("'", '"')


def _check_that_it_fails(text: str, result: Result, folder: Path, timeout: float) -> None:
    """Run the test source ``text`` under pytest in ``folder``, with ``conformance`` made unimportable.

    Raises ``UsageError`` if the test passes, hangs, or fails with another kind of error than ``result`` calls for.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", suffix=".py", prefix="test_draft_", dir=folder) as draft:
        draft.write(text)
        draft.flush()
        command = [sys.executable, "-B", "-c", _WITHOUT_THE_SUITE, draft.name, "--tb=short", "--noconftest"]
        command += ["-p", "no:cacheprovider", "-c", os.devnull, "--rootdir", str(folder)]
        variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
        try:
            done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60 + 5 * timeout)
        except subprocess.TimeoutExpired:
            raise UsageError("the test hangs, since only the suite can detect ranks that wait for each other") from None
    if done.returncode == 0:
        raise UsageError("the test passes: the fault shows only with the suite's own memory layouts and tracing")
    errors = [line for line in re.findall(r"(?m)^E {3}(\S.*)", done.stdout) if re.match(r"[\w.]+(: |$)", line)]
    raised = re.search(r"raised in \w+: (\w+)", result.message)
    wanted = "AssertionError"
    if result.check == "completes" and result.kinds == ("crash",):
        wanted = "ProcessExitedException"
    elif result.check == "completes":
        wanted = raised[1] if raised and result.kinds == ("exception",) else ""
    if not errors or wanted not in errors[-1] or re.match("ModuleNotFound|ImportError", errors[-1]):
        raise UsageError(f"without this package the test fails for another reason ({(errors or ['?'])[-1][:200]})")
