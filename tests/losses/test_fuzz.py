import json
import re
import shlex
from dataclasses import replace

import pytest

from conformance.engine.problems import Unsupported
from conformance.losses import planning
from tests.conftest import ROOT
from tests.corpus.losses.correct import two_collectives
from tests.subjects import planned


@pytest.mark.slow
def test_a_fault_is_shrunk_to_a_command_and_a_script_that_fail(command, python, tmp_path):
    flags = ["--minutes=0.02", "--world-sizes=2", "--scripts", tmp_path]
    code, output = command("fuzz", "tests.corpus.losses.faulty:local_maximum", *flags)
    assert code == 1
    replay = re.search(r"(?m)^conformance (replay .*)", output)[1]
    assert command(*shlex.split(replay))[0] == 1
    assert python(min(tmp_path.glob("*.py")), cwd=ROOT).returncode == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["impls-vocab", "tests.corpus.losses.stepping:plain_batch"])
def test_a_correct_loss_gives_no_failure(command, tmp_path, name):
    code, output = command("fuzz", name, "--minutes=0.2", "--world-sizes=2", "--scripts", tmp_path)
    assert code == 0, output
    assert int(re.search(r"([\d,]+) cases were judged", output)[1].replace(",", "")) > 5


@pytest.mark.parametrize("flags", [["--minutes=0"], ["--minutes=nan"], ["--minutes=0.01", "--world-sizes=2"]])
def test_a_search_that_judges_nothing_is_no_pass(command, tmp_path, flags):
    (tmp_path / "one.py").write_text("import conformance\nloss = conformance.adapter(world_sizes=1)(lambda *given: 0)")
    assert command("fuzz", tmp_path / "one.py", *flags)[0] == 2


@pytest.mark.parametrize(("classes", "amount"), [(1, 0.1), (4, 0.9), (50, 1.0)])
def test_more_smoothing_over_the_others_than_pytorch_can_express_is_unsupported(classes, amount):
    plain = planned(two_collectives).find("vocab-w1-fp32-fuzz")
    problem = replace(plain, width=classes, reduction="mean", options={"label_smoothing": amount})
    with pytest.raises(Unsupported, match="smooths over the other classes"):
        planning.fit(problem, two_collectives)
    assert planning.fit(replace(problem, width=10, options={"label_smoothing": 0.9}), two_collectives)


FP16 = {"dtype": "fp16", "tokens": [1, 1], "width": 1}
ZERO_WEIGHT = {"tokens": [1, 2], "width": 64, "rows": "trained", "ignored": "all_but_the_last", "reduction": "mean"}
ZERO_WEIGHT |= {"options": {"class_weight": True}, "mesh.shape": {"dp": 1, "sp": 2, "tp": 1}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "case", "seed", "change"),
    [
        ("correct:gathered_mesh", "mesh-w2", 35, ZERO_WEIGHT),
        (
            "correct:gathered_linear",
            "linear-w4",
            0,
            FP16 | {"upstream": "scaled", "options": {"softcap": 30.0, "bias": True}},
        ),
        ("styles:checkpointed_chunks", "linear-w2", 0, FP16 | {"offset": 1, "upstream": "large"}),
    ],
    ids=["a mean over weights of 0", "the logits' gradient overflows", "a rank's share overflows"],
)
def test_a_nan_that_correct_arithmetic_makes_is_no_fault(command, name, case, seed, change):
    words = f"tests.corpus.losses.{name}", f"{case}-fp32-fuzz", f"--seed={seed}", f"--change={json.dumps(change)}"
    code, output = command("replay", *words)
    assert code == 0, output


@pytest.mark.slow
def test_the_bound_keeps_its_floor_among_fp64s_subnormals(command):
    change = {"dtype": "fp64", "tokens": [1, 15], "width": 511, "scale": 1000.0, "upstream": "minute"}
    change["options"] = {"class_weight": True, "z_loss": 1e-4, "temperature": 2.0}
    code, output = command("replay", "impls-sequence", "sequence-w4-fp32-fuzz", f"--change={json.dumps(change)}")
    assert code == 0, output
