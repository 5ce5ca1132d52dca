"""One table of scenarios, which the command, pytest and ``check()`` must each end with the same exit code."""

import textwrap
from importlib import metadata

import pytest
import torch

import conformance
from tests.conftest import ROOT

pytestmark = pytest.mark.slow

ADAPTERS = f"""
    import sys
    sys.path.append({str(ROOT)!r})
    import conformance
    from tests.corpus.losses.gathered import gathered as right, gathered_sequence as sequence
    from tests.corpus.losses.faulty import no_log_sum as wrong

    def like(adapter, **declaration):
        return conformance.adapter(adapter.layout, **declaration)(lambda *a, **k: adapter(*a, **k))

    def failing_teardown(shard):
        yield
        raise OSError("the licence was not returned")

    one_rank = like(right, world_sizes={{1}})
    soft_labels = like(right, supports={{"soft_labels"}})
    biased = like(sequence, supports={{"bias"}})
    for_gpus = like(right, devices="cuda")
    tears_down = like(right, setup=failing_teardown)
"""
KNOWN = 'format = 1\n[[known]]\nimplementation = "{}"\ncheck = "loss"\ncases = "*"\nreason = "Known"\n'

# What is checked, the options, the exit code, and words of the report.
SCENARIOS = {
    "a right loss": (["right"], {}, 0, "CONFORMS"),
    "a wrong loss": (["wrong"], {}, 1, "failed (loss)"),
    "only cases without a gradient": (["right"], {"k": "fp32-no_grad"}, 2, "no gradient was judged"),
    "only cases without tokens": (["right"], {"k": "no_tokens"}, 2, "the selected cases have no tokens"),
    "only undeclared cases": (["right"], {"k": "fp32-bias"}, 2, "does not declare bias"),
    "a named loss is left out": (
        ["right", "sequence"],
        {"k": "vocab-w2-fp32-classic"},
        2,
        "gathered_sequence: no loss",
    ),
    "only subgroups of one": (["one_rank"], {}, 2, "nothing was judged at a world size that was asked for"),
    "an undeclared world size": (["one_rank"], {"world_sizes": "1,2"}, 0, "the undeclared world size 2 of one_rank"),
    "soft labels in vocab": (["soft_labels"], {}, 2, "declares soft_labels, which no case"),
    "a bias in sequence": (["biased"], {}, 2, "declares bias, which no case"),
    "missing hardware": (["for_gpus"], {"device": "cpu"}, 2, "runs only on cuda"),
    "a file that nothing uses": (["right"], {"logits": "logits.pt"}, 2, "nothing was checked on logits.pt"),
    "a teardown that raises": (["tears_down"], {}, 2, "the licence was not returned"),
    "a known failure": (
        ["wrong"],
        {"baseline": "no_log_sum.toml", "k": "fp32-unit_scale"},
        0,
        "BUT FOR KNOWN FAILURES",
    ),
    "a stale baseline": (["right"], {"baseline": "gathered.toml"}, 1, "XPASSED loss"),
    "another's baseline": (["right"], {"baseline": "no_log_sum.toml"}, 2, "records nothing of 'gathered'"),
    "a name that is not there": (["nothing"], {}, 2, "has no adapter 'nothing'"),
}


@pytest.fixture(params=SCENARIOS)
def scenario(request, tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(textwrap.dedent(ADAPTERS))
    for name in ("no_log_sum", "gathered"):
        (tmp_path / f"{name}.toml").write_text(KNOWN.format(name))
    torch.save({"logits": torch.zeros(2, 4), "target": torch.tensor([0, 1])}, tmp_path / "logits.pt")
    names, options, code, words = SCENARIOS[request.param]
    return (
        [f"mine.py:{name}" for name in names],
        {"level": "quick", "world_sizes": "2", "k": "fp32-classic"} | options,
        code,
        words,
    )


def flags(options, prefix):
    return [
        f"-k={value}" if key == "k" else f"{prefix}{key.replace('_', '-')}={value}" for key, value in options.items()
    ]


def test_the_command(scenario, command):
    specs, options, code, words = scenario
    exit_code, output = command("check", *specs, *flags(options, "--"))
    assert exit_code == code, output
    assert words in output


def test_python(scenario):
    specs, options, code, words = scenario
    try:
        report = conformance.check(specs, **options)
        exit_code, output = report.exit_code, str(report)
    except conformance.UsageError as error:
        exit_code, output = 2, str(error)
    assert exit_code == code, output
    assert words in output


def test_pytest(scenario, capsys):
    specs, options, code, words = scenario
    arguments = [
        "--pyargs",
        "conformance.suite",
        "-q",
        *(f"--xent-impl={spec}" for spec in specs),
        *flags(options, "--xent-"),
    ]
    installed = any(point.name == "conformance.plugin" for point in metadata.entry_points(group="pytest11"))
    exit_code = pytest.main(
        [*arguments, "-p", "no:cacheprovider", *([] if installed else ["-p", "conformance.plugin"])]
    )
    output = capsys.readouterr().out
    assert exit_code == code, output
    assert words in output


@pytest.mark.parametrize("scenario", ["a named loss is left out", "a teardown that raises"], indirect=True)
def test_pytest_with_workers(scenario, python, tmp_path):
    specs, options, code, words = scenario
    arguments = [
        "--pyargs",
        "conformance.suite",
        "-n1",
        *(f"--xent-impl={spec}" for spec in specs),
        *flags(options, "--xent-"),
    ]
    done = python("-m", "pytest", *arguments, cwd=tmp_path)
    assert done.returncode == code, done.stdout
    assert words in done.stdout
