"""The docs' snippets run, their links lead somewhere, and the API reference is current."""

import doctest
import inspect
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard

import conformance
import impls
from conformance.engine.subject import Subject
from tests.conftest import ROOT
from tests.docs import api, mylib

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
ADAPTERS = re.search(r"```python\n(import conformance.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]


def snippets(language):
    for page in PAGES:
        for number, text in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)):
            yield f"{page.stem}-{number}", text


# The others are recipes for a trainer, which tests/impls/test_trainer_recipes.py runs.
PLAIN_SNIPPETS = [
    (name, text) for name, text in snippets("python") if "trainer.train()" not in text or "huggingface" not in name
]


@pytest.fixture
def project(tmp_path, monkeypatch, command):
    """The files that the docs name. A run has only its first few cases, on two ranks."""
    shutil.copy(mylib.__file__, tmp_path)
    (tmp_path / "my_adapters.py").write_text(f"import mylib\n{ADAPTERS}")
    torch.save({"logits": torch.randn(3, 8), "target": torch.arange(3)}, tmp_path / "logits.pt")
    for name in ("old.json", "new.json"):
        shutil.copy(ROOT / "tests/released/fixtures/report-1.json", tmp_path / name)
    (tmp_path / "xent-baseline.toml").write_text("format = 1\n")
    for name in ("train.py", "text.txt"):
        shutil.copy(ROOT / "examples" / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    every = Subject.problems
    monkeypatch.setattr(Subject, "problems", lambda *given: [p for p in every(*given) if p.grouping.size == 2][:2])


@pytest.mark.slow
@pytest.mark.parametrize("text", [pytest.param(text, id=name) for name, text in PLAIN_SNIPPETS])
def test_python(text, project):
    hidden, weight, target = torch.randn(2, 4, 6, requires_grad=True), torch.randn(80, 6), torch.randint(8, (2, 4))
    logits = hidden @ weight.T
    names = {
        "conformance": conformance,
        "impls": impls,
        "torch": torch,
        "F": torch.nn.functional,
        "mylib": mylib,
        "Shard": Shard,
        "Replicate": Replicate,
    }
    names |= {"hidden": hidden, "weight": weight, "logits": logits, "student": logits, "teacher": logits.flip(-1)}
    names |= {"target": target, "labels": target, **dict.fromkeys(("tp_group", "cp_group", "dp_group"))}
    names |= {"mask": target > 1, "teacher_logits": logits.detach().flip(-1)}
    names |= {"kept_ids": torch.arange(8).expand(2, 4, 8), "ratio": logits[..., 0].exp(), "advantages": logits[..., 1]}
    exec(ADAPTERS, names)
    before = dict(names)
    if ">>>" in text:
        assert not doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(text, names, "docs", None, 0)).failed
        return
    exec(text, names)
    made = {name: value for name, value in names.items() if value is not before.get(name)}
    assert made
    for name, value in made.items():
        if isinstance(value, conformance.Adapter | conformance.Trainer):
            assert (report := conformance.check(value, level="quick")).ok, str(report)
        elif name.startswith("test_"):
            value()
        elif isinstance(value, torch.Tensor):
            assert value.isfinite().all()


def commands():
    """Each call of ``conformance``, but for benchmarks and whole runs, which have tests of their own."""
    lines = (line for _, text in snippets("sh") for line in text.replace("\\\n", " ").splitlines())
    found = (re.search(r"(?:^|&& |bin/)conformance (.*)", line) for line in lines)
    calls = (each[1] for each in found if each and not re.match(r"bench|parity|record|check \S+-train\b", each[1]))
    return list(dict.fromkeys(shlex.join(shlex.split(call, comments=True)) for call in calls))


@pytest.mark.slow
@pytest.mark.parametrize("line", commands())
def test_a_command(line, project, command):
    code, output = command(*shlex.split(line.replace("--minutes 30", "--minutes 0.1").replace("$(date +%j)", "7")))
    assert code == 0, output


@pytest.mark.slow
def test_the_commands_for_a_recording(project, command):
    text = next(text for _, text in snippets("sh") if text.startswith("conformance record"))
    for line in text.splitlines():
        code, output = command(*shlex.split(line)[1:])
        assert code == 0, output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor and target.exists() else []
        anchors = {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}
        broken += [] if target.exists() and anchor in {"", *anchors} else [link]
    assert not broken


def test_the_api_reference_is_current():
    assert Path(api.PAGE).read_text() == api.render(), f"run {sys.executable} -m tests.docs.api"


@pytest.mark.parametrize("record", api.RECORDS)
def test_the_api_reference_explains_each_field(record):
    assert [name for name, meaning in api.fields_of(record).items() if not meaning] == []


@pytest.mark.parametrize("function", [conformance.adapter, conformance.trainer, conformance.check, conformance.parity])
def test_the_api_reference_explains_each_keyword(function):
    explained = function.__doc__ + (conformance.adapter.__doc__ if function is conformance.trainer else "")
    keywords = inspect.signature(function).parameters.keys() - {"unknown", "misplaced"}
    assert [keyword for keyword in keywords if f"  {keyword}: " not in explained] == []
