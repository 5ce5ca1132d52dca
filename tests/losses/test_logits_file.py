import argparse
import collections
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import conformance
from conformance.losses.cases import logits_file
from tests.corpus.losses.faulty import FAULTS
from tests.corpus.losses.gathered import gathered

LOGITS = torch.randn(2, 3, 7, generator=torch.Generator().manual_seed(0)) * 5 - 90
TARGET = torch.tensor([[0, 6, -100], [3, 4, 1]])


def check(adapter, path):
    return conformance.check(adapter, logits=path, k="file", world_sizes=[2], level="quick")


@pytest.fixture
def file(tmp_path):
    torch.save({"logits": LOGITS, "target": TARGET}, tmp_path / "real.pt")
    return tmp_path / "real.pt"


@pytest.mark.parametrize("name", ["impls-vocab", "impls-sequence", "impls-mesh"])
def test_a_file_is_split_unevenly_for_those_that_can(file, name):
    report = check(name, file)
    assert (report.ok, "padded" in str(report)) == (True, False)


@pytest.mark.parametrize(("supports", "words"), [((), "too low to count"), (("padded",), "vocab_size")])
def test_a_file_is_padded_for_even_shards_and_the_report_says_so(file, supports, words):
    report = check(conformance.adapter(supports=supports)(gathered), file)
    assert report.ok, str(report)
    assert "7 classes were padded to 8" in str(report)
    assert words in str(report)


def test_an_npz_file_finds_a_fault(tmp_path):
    np.savez(tmp_path / "real.npz", logits=LOGITS.numpy().astype(">f4") * 2, target=TARGET.int().numpy())
    assert "loss" in {failure.check for failure in check(FAULTS["no_maximum"][0], tmp_path / "real.npz").failures}


def test_every_row_of_a_large_file_is_in_some_case(file, monkeypatch):
    monkeypatch.setattr(logits_file, "BLOCK_ELEMENTS", 28)
    assert [(f.problem.file.start, f.problem.file.stop) for f in logits_file.families(str(file))] == [(0, 4), (4, 6)]


def test_a_file_that_was_not_used_is_no_pass(file):
    report = conformance.check("impls-linear", logits=file, k="file or classic", world_sizes=[1], level="quick")
    assert report.exit_code == 2


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (LOGITS, "must hold a dict"),
        ({"logits": LOGITS, "ids": TARGET}, "has no key 'target' or 'targets' or 'labels'; it has 'logits', 'ids'"),
        ((LOGITS, TARGET, TARGET), "holds a tuple of 3"),
        ({"logits": LOGITS, "target": "text"}, "dense tensor"),
        ({"logits": LOGITS, "target": TARGET.T}, "shape [2, 3, 7] and a target of shape [3, 2]"),
        ({"logits": LOGITS.long(), "target": TARGET}, "dtype torch.int64"),
        ({"logits": LOGITS, "target": TARGET + 0.5}, "which is no whole number"),
        ({"logits": torch.zeros(1, 400), "target": torch.tensor([301]).bfloat16()}, "that large exactly"),
        ({"logits": LOGITS[:0], "target": TARGET[:0]}, "has no logits"),
        ({"logits": LOGITS[..., :6], "target": TARGET}, "class id 6"),
        ({"logits": LOGITS, "target": TARGET * 0 - 100}, "only ignored"),
        ({"logits": LOGITS * torch.nan, "target": TARGET}, "no finite loss at token 0"),
        ({"logits": torch.zeros(1).expand(2, 3, 2**30), "target": TARGET}, "too big"),
    ],
)
def test_bad_content_is_named(command, tmp_path, content, words):
    torch.save(content, tmp_path / "bad.pt")
    code, output = command("check", "--logits", tmp_path / "bad.pt")
    assert (code, words in output) == (2, True), output


class Output(collections.OrderedDict):
    """As a Hugging Face model's."""


Pair, Swapped = (collections.namedtuple(*each) for each in (("Pair", "logits labels"), ("Swapped", "labels logits")))
CLEAN = {"logits": LOGITS, "target": TARGET}
EXTRAS = {
    "step": 3,
    "flags": argparse.Namespace(lr=0.1),
    "mask": np.ones(3),
    "seen": {1},
    "score": np.float32(0.5),
}
SAVED = {
    "labels.safetensors": lambda path: save_file({"logits": LOGITS, "labels": TARGET, "mask": TARGET > 0}, path),
    "targets.pt": lambda path: torch.save({"logits": torch.nn.Parameter(LOGITS), "targets": TARGET.tolist()}, path),
    "pair.pt": lambda path: torch.save((LOGITS.transpose(0, 1).contiguous().transpose(0, 1), TARGET.float()), path),
    "pair.npz": lambda path: np.savez(path, LOGITS.numpy(), TARGET.double().numpy()),
    "output.pt": lambda path: torch.save(Output(logits=LOGITS, labels=TARGET, cache=argparse.Namespace()), path),
    "inner.pt": lambda path: torch.save({"outputs": Output(loss=None, logits=LOGITS), "labels": TARGET}, path),
    "output_pair.pt": lambda path: torch.save([Output(logits=LOGITS), TARGET], path),
    "lists.pt": lambda path: torch.save({"logits": list(LOGITS), "labels": list(TARGET)}, path),
    "ragged.pt": lambda path: torch.save([list(each.flatten(0, 1).split([2, 4])) for each in (LOGITS, TARGET)], path),
    "object.pt": lambda path: torch.save(argparse.Namespace(**CLEAN), path),
    "named.pt": lambda path: torch.save(Pair(LOGITS, TARGET), path),
    "swapped.pt": lambda path: torch.save(Swapped(TARGET, LOGITS), path),
    "older.pt": lambda path: torch.save(CLEAN, path, _use_new_zipfile_serialization=False),
    "extras.pt": lambda path: torch.save(CLEAN | EXTRAS, path),
    "numpy.pt": lambda path: torch.save((LOGITS.numpy(), TARGET.numpy()), path),
    "extras.npz": lambda path: np.savez(
        path, logits=LOGITS.numpy(), labels=TARGET.numpy(), names=np.array(["a"], object)
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_each_way_of_saving_gives_the_clean_files_tensors(tmp_path, name):
    SAVED[name](tmp_path / name)
    logits, target = logits_file.load(str(tmp_path / name))
    assert torch.equal(logits, LOGITS.flatten(0, 1))
    assert torch.equal(target, TARGET.flatten())


@pytest.mark.parametrize(
    "save",
    [
        lambda path: torch.save(CLEAN, path, pickle_protocol=5),
        lambda path: path.write_bytes(pickle.dumps(CLEAN)),
        lambda path: torch.save(CLEAN | {"names": np.array(["a"], object)}, path),
    ],
)
def test_what_torch_will_not_load_safely_is_refused_with_how_to_save_it(tmp_path, save):
    save(tmp_path / "odd.pt")
    with pytest.raises(conformance.UsageError, match="Save just the tensors"):
        logits_file.load(str(tmp_path / "odd.pt"))


def test_reading_leaves_the_callers_safe_globals(file):
    with torch.serialization.safe_globals([np.ndarray]):
        before = set(torch.serialization.get_safe_globals())
        logits_file.load(str(file))
        assert set(torch.serialization.get_safe_globals()) == before


def test_a_models_own_output_is_read(tmp_path):
    outputs = pytest.importorskip("transformers.modeling_outputs")
    torch.save({"outputs": outputs.CausalLMOutputWithPast(logits=LOGITS), "labels": TARGET}, tmp_path / "real.pt")
    assert torch.equal(logits_file.load(str(tmp_path / "real.pt"))[0], LOGITS.flatten(0, 1))


def test_a_list_of_bf16_tensors_with_nan_at_an_ignored_token_is_read_and_described(tmp_path):
    logits = LOGITS.bfloat16().masked_fill(TARGET.eq(-100)[..., None], torch.nan)
    torch.save({"logits": list(logits), "labels": TARGET}, tmp_path / "real.pt")
    report = check("impls-vocab", tmp_path / "real.pt")
    assert report.ok, str(report)
    assert "has 6 tokens, 1 of them ignored, and 7 classes in bfloat16" in str(report)


def test_a_damaged_file_never_gives_a_traceback(tmp_path):
    rng, outcomes = np.random.default_rng(0), collections.Counter()
    for name in ("older.pt", "extras.pt", "numpy.pt", "labels.safetensors"):
        SAVED[name](tmp_path / name)
        for index in range(100):
            data = bytearray((tmp_path / name).read_bytes())
            data[rng.integers(len(data))] = rng.integers(256)
            (tmp_path / f"{index}{name}").write_bytes(data)
            try:
                outcomes[len(logits_file.load(str(tmp_path / f"{index}{name}")))] += 1
            except conformance.UsageError:
                outcomes["refused"] += 1
    assert set(outcomes) == {2, "refused"}


def test_a_missing_cut_or_swollen_file_is_named(command, file, tmp_path, monkeypatch):
    np.savez(tmp_path / "whole.npz", logits=LOGITS.numpy(), target=TARGET.numpy())
    (tmp_path / "cut.pt").write_bytes(file.read_bytes()[:500])
    (tmp_path / "cut.npz").write_bytes((tmp_path / "whole.npz").read_bytes()[:300])
    with zipfile.ZipFile(tmp_path / "swollen.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("logits.npy", bytes(10**6))
    monkeypatch.setattr(logits_file, "MAX_BYTES", 10**5)
    expected = {"none.pt": "does not exist", "cut.pt": "cut short", "cut.npz": "cut short", "swollen.npz": "too big"}
    for name, words in expected.items():
        code, output = command("check", "--logits", tmp_path / name)
        assert (code, words in output) == (2, True), output


@pytest.mark.parametrize("name", ["trap.pt", "trap.npz"])
def test_a_file_never_runs_code(command, tmp_path, name):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    if name.endswith(".pt"):
        torch.save({"logits": Trap(), "target": TARGET}, tmp_path / name)
    else:
        np.savez(tmp_path / name, logits=np.array([Trap()]), target=TARGET.numpy())
    assert command("check", "--logits", tmp_path / name)[0] == 2
    assert not (tmp_path / "ran").exists()
