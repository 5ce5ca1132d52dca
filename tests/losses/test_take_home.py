"""``replay --test``: the written test fails without this package, and passes once the fault is mended."""

import os

import pytest

pytestmark = pytest.mark.slow
WITHOUT_THE_SUITE = "import sys, pytest; sys.modules['conformance'] = None; sys.exit(pytest.main(sys.argv[1:]))"
ADAPTER = """
import torch, torch.distributed as dist, torch.nn.functional as F
import conformance

@conformance.adapter({declaration})
def my_loss(logits, target, shard: conformance.Shard, **options):
{body}
"""
GATHERED = """
    parts = [torch.empty_like(logits) for _ in range(shard.world_size)]
    dist.all_gather(parts, logits.detach().contiguous(), shard.group)
    parts[shard.rank] = logits  # gathered
    losses = F.cross_entropy(torch.cat(parts, -1).flatten(0, 1), target.flatten(), reduction="none", **options)
    return losses.view(target.shape)
"""
BATCH = """
    total = F.cross_entropy(logits.flatten(0, 1), target.flatten(), reduction="sum")
    dist.all_reduce(count := (target != -100).sum(), group=shard.group)
    return total / count * shard.world_size
"""
CRASHES_ONLY_IN_THE_SUITE = """
    import os, sys
    if "conformance.ranks" in sys.modules:
        os.abort()
    raise KeyError
"""
SMALL = '{"tokens": [1, 2], "width": 2}'
ON_A_BATCH = '"batch", mesh_dims={"dp"}, reductions={"mean"}, conventions={"combine": "mean"}'
# The declaration, the right body, an edit that breaks it, and a case that shows that.
FAULTS = {
    "loss": ('supports={"label_smoothing"}', GATHERED, (", **options)", ")"), "vocab-w2-bf16-smoothing"),
    "gradient": (ON_A_BATCH, BATCH, ("total /", "(2 * total - total.detach()) /"), "batch-w2-fp32-dp2_sp1_tp1"),
    "non_mutation": (
        "",
        GATHERED,
        ("  # gathered", "; logits.data.sub_(0).add_(1e-3).sub_(1e-3)"),
        "vocab-w2-fp32-ties",
    ),
    "bad_target": (
        "",
        GATHERED,
        ("target.flatten()", "target.flatten().clamp(min=0)"),
        "vocab-w2-fp32-bad_target_negative",
    ),
    "loss: a module that the ranks import": (
        'supports={"label_smoothing"}, imports="colorsys"',
        GATHERED.replace("  # gathered", '; __import__("sys").modules["colorsys"]'),
        (", **options)", ")"),
        "vocab-w2-fp32-smoothing",
    ),
    "loss: a swallowed NaN": (
        "",
        GATHERED,
        ("losses.view(target.shape)", "losses.view(target.shape).nan_to_num()"),
        "vocab-w2-fp32-nan_logits",
    ),
    "gradient: a swallowed NaN": (
        "",
        GATHERED,
        ("  # gathered", "; logits.register_hook(torch.nan_to_num)"),
        "vocab-w2-fp32-nan_logits",
    ),
}


def run_without_the_suite(python, test):
    variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return python("-B", "-c", WITHOUT_THE_SUITE, test, cwd=test.parent, env=variables)


@pytest.mark.parametrize("fault", FAULTS)
def test_it_fails_while_the_fault_is_there(fault, command, python, tmp_path):
    check, (declaration, body, edit, case) = fault.partition(":")[0], FAULTS[fault]
    adapter, test = tmp_path / "my_loss.py", tmp_path / "test_bug.py"
    adapter.write_text(ADAPTER.format(declaration=declaration, body=body.replace(*edit)))
    code, output = command("replay", adapter, case, "--shrink", "--test", test)
    assert (code, "wrote a test, which was seen to fail" in output) == (1, True), output
    assert f"def test_{check}(" in test.read_text()
    assert len(test.read_text().splitlines()) < 80

    adapter.write_text(ADAPTER.format(declaration=declaration, body=body))
    done = run_without_the_suite(python, test)
    assert done.returncode == 0, done.stdout


def test_a_bad_id_must_show_on_every_rank_and_a_valid_one_on_none(command, python, tmp_path):
    declaration, body, edit, case = FAULTS["bad_target"]
    adapter, test = tmp_path / "my_loss.py", tmp_path / "test_bug.py"
    adapter.write_text(ADAPTER.format(declaration=declaration, body=body.replace(*edit)))
    command("replay", adapter, case, "--change", SMALL, "--test", test)
    only_rank_0_raises = body.replace("target.flatten()", "target.flatten().clamp(min=0 if shard.rank else -1)")
    for faulty, words in ((only_rank_0_raises, "must raise or give NaN"), ("    raise KeyError", "KeyError")):
        adapter.write_text(ADAPTER.format(declaration=declaration, body=faulty))
        done = run_without_the_suite(python, test)
        assert (done.returncode, words in done.stdout) == (1, True), done.stdout


@pytest.mark.parametrize(
    ("name", "case", "words"),
    [
        (
            "tests.corpus.losses.faulty:target_is_kept_as_an_attribute",
            "vocab-w2-fp32-reuse_refilled",
            "the check reuse needs",
        ),
        ("tests.corpus.losses.faulty:local_maximum", "vocab-w2-fp32-classic", "try --shrink"),
        ("tests/corpus/steps/faulty.py:never_syncs", "trainer-w2-fp32-dp2_even", "a trainer's case"),
    ],
)
def test_what_cannot_be_written_says_why_and_writes_nothing(name, case, words, command, tmp_path):
    code, output = command("replay", name, case, "--test", tmp_path / "test_bug.py")
    assert (code, words in output) == (1, True), output
    assert not list(tmp_path.iterdir())


def test_an_exception_does_not_pass_for_a_crash(command, tmp_path):
    adapter, test = tmp_path / "my_loss.py", tmp_path / "test_bug.py"
    adapter.write_text(ADAPTER.format(declaration="", body=CRASHES_ONLY_IN_THE_SUITE))
    code, output = command("replay", adapter, "vocab-w1-fp32-ties", "--change", SMALL, "--test", test)
    assert (code, "fails for another reason" in output, test.exists()) == (1, True, False), output


def test_another_file_is_never_overwritten(command, tmp_path):
    (tmp_path / "test_mine.py").write_text("mine")
    assert command("replay", "impls-vocab", "vocab-w2-fp32-classic", "--test", tmp_path / "test_mine.py")[0] == 2
    assert (tmp_path / "test_mine.py").read_text() == "mine"
