import json
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

import conformance
from conformance.report.report import load
from tests.corpus.losses.faulty import FAULTS
from tests.corpus.losses.gathered import gathered
from tests.corpus.losses.reference.vocab import Vocab

FIXTURES = Path(__file__).parents[1] / "released" / "fixtures"
NASTY = "<script>alert(1)</script> ]]> ``` [a](b) & \x00\x1b[2J \ud800"
FEW = {"level": "quick", "world_sizes": [2], "k": "edge_targets or int32"}


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *dict(attributes).keys() & {"src", "href"}}

    def handle_data(self, data):
        self.text += data


def test_text_from_a_loss_stays_text_in_every_form(tmp_path):
    @conformance.adapter(name="<b>|name")
    def nasty(logits, target, shard):
        raise ValueError(f"\n```\n{NASTY}"[::-1][::-1] if target.dtype.itemsize == 8 else NASTY)

    report = conformance.check(nasty, **FEW)
    for form in ("json", "junit", "markdown", "html"):
        report.write(tmp_path / form, form)
    assert NASTY in json.loads((tmp_path / "json").read_text())["results"][0]["message"]
    junit = ElementTree.parse(tmp_path / "junit").getroot()
    assert [junit.get(key) for key in ("tests", "failures", "skipped")] == ["3", "2", "1"]
    assert NASTY[:40] in next(junit.iter("failure")).text
    for source in (
        (tmp_path / "html").read_text(),
        MarkdownIt().enable("table").render((tmp_path / "markdown").read_text()),
    ):
        page = Page(source)
        assert page.tags.isdisjoint({"script", "b", "a", "src", "href"})
        assert (page.text.count(NASTY[:40]), "<b>|name" in page.text, "table" in page.tags) == (2, True, True)


def test_a_run_that_judged_nothing_is_an_error_in_junit(tmp_path):
    conformance.check("impls-vocab", k="bias", world_sizes=[1]).write(tmp_path / "r.xml", "junit")
    assert ElementTree.parse(tmp_path / "r.xml").getroot().get("errors") == "1"


def test_a_failure_has_a_map_of_its_wrong_elements(tmp_path):
    class Wrong(Vocab):
        def backward(self, *given):
            return super().backward(*given) + (self.columns == self.shard.start)

    adapter = Wrong.adapter()
    report = conformance.check(adapter, **FEW)
    grid = report.failures[0].worst["map"]
    assert {f"{int(row, 16):022b}" for row in grid["rows"]} == {("1" + "0" * 10) * 2}
    assert grid["column_edges"] == [0.5]
    report.write(tmp_path / "page.html", "html")
    assert 'd="M150.0 0v180"' in (tmp_path / "page.html").read_text()


def test_compare_shows_verdicts_shares_and_collectives(command, tmp_path):
    for name, adapter in {"old": gathered, "new": FAULTS["softmax_saved_in_fp16"][0]}.items():
        conformance.check(adapter, **FEW).write(tmp_path / name)
    code, output = command("compare", tmp_path / "old", tmp_path / "new")
    assert code == 0
    assert all(
        words in output for words in ("gradient: passed -> failed", "loss: error over the tolerance", "forward: 1 -> 3")
    )
    assert command("compare", tmp_path / "old", tmp_path / "old")[1].startswith("no change")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{", "cut short"),
        ('{"schema": 2}', "schema 1"),
        ('{"schema": 1}', "missing or malformed"),
        ("[" * 3000, "too deeply"),
    ],
    ids=range(4),
)
def test_compare_names_a_bad_file(command, tmp_path, text, words):
    (tmp_path / "bad").write_text(text)
    code, output = command("compare", tmp_path / "bad", tmp_path / "bad")
    assert (code, words in output) == (2, True)


@pytest.mark.parametrize("edition", [1, 3])
def test_a_released_report_opens_whole(edition):
    path = FIXTURES / f"report-{edition}.json"
    report = load(path)
    assert report.to_dict() == json.loads(path.read_text())
    assert (report.exit_code, "FAILED loss" in str(report)) == (1, True)
