import pytest
import torch

import conformance
from tests.corpus.losses.gathered import gathered
from tests.corpus.losses.on_the_host import BREAKS, RUNS, UNDECIDED
from tests.marks import slow_but

ONE_CASE = {"level": "quick", "world_sizes": [2], "k": "fp32-unit_scale", "device": "cpu"}


def statuses(report):
    return {result.check: result.status for result in report.results}


@pytest.mark.parametrize("name", slow_but(BREAKS, list(BREAKS)[::5]))
def test_a_loss_that_would_break_on_a_gpu_fails_only_device(name):
    report = conformance.check(BREAKS[name], **ONE_CASE)
    assert {check: status for check, status in statuses(report).items() if status != "passed"} == {"device": "failed"}


@pytest.mark.parametrize("name", slow_but(RUNS, list(RUNS)[::5]))
def test_its_correct_look_alike_passes(name):
    report = conformance.check(RUNS[name], **ONE_CASE)
    assert set(statuses(report).values()) == {"passed"}, str(report)
    assert "device" in statuses(report)


def test_the_failure_names_where_the_tensor_was_made_and_where_it_is_used():
    @conformance.adapter()
    def loss(logits, target, shard):
        columns = torch.arange(logits.shape[-1])
        return gathered(logits + 0 * columns, target, shard)

    (failure,) = conformance.check(loss, **ONE_CASE).failures
    first = loss.function.__code__.co_firstlineno
    assert (
        f"in add, at test_device.py:{first + 3}; it is on the host since test_device.py:{first + 2}" in failure.message
    )


@pytest.mark.parametrize("name", UNDECIDED)
def test_a_branch_that_a_gpu_would_not_take_is_not_blamed(name):
    report = conformance.check(UNDECIDED[name], **ONE_CASE)
    assert statuses(report)["device"] == "skipped"
    assert f"device in 1 case(s) of {name}" in str(report).splitlines()[-1]


def test_a_loss_for_cpus_only_is_not_asked():
    report = conformance.check(conformance.adapter(devices="cpu")(BREAKS["from_numpy"].function), **ONE_CASE)
    assert report.ok


def syncing(logits, target, shard):
    logits.sum().item()
    target[target > 0]
    target.nonzero()
    target.tolist()
    torch.tensor([1.0], device=logits.device)
    target.clone()[target > 0] = 0  # becomes a masked_fill
    torch.ones(1).item()  # on the host already
    logits.register_hook(lambda gradient: gradient if gradient.isfinite().all() else None)
    return gathered(logits, target, shard)


def test_host_syncs_are_reported_with_their_lines_and_compared(command, tmp_path):
    before, after = (conformance.check(conformance.adapter()(each), **ONE_CASE) for each in (gathered, syncing))
    first = syncing.__code__.co_firstlineno
    assert [(s.what, int(s.where.partition(":")[2]) - first, s.phase) for s in after.runs[0].host_syncs] == [
        (".item()", 1, "forward"),
        ("a boolean mask", 2, "forward"),
        ("nonzero", 3, "forward"),
        (".tolist()", 4, "forward"),
        ("a copy from the host", 5, "forward"),
        (".item()", 8, "backward"),
    ]
    assert "host syncs on a GPU: none" in str(before)
    assert f"host syncs on a GPU: 6 in a call, from .item() at test_device.py:{first + 1} (forward)" in str(after)
    before.write(tmp_path / "old.json")
    after.write(tmp_path / "new.json")
    assert "host syncs: 0 -> 6 (new: .item() at" in command("compare", tmp_path / "old.json", tmp_path / "new.json")[1]


@pytest.mark.slow
def test_our_losses_make_no_host_sync():
    report = conformance.check(**ONE_CASE | {"k": "w2-fp32-every_option or w2-bf16-every_option"})
    assert report.ok, str(report)
    assert {run.host_syncs for run in report.runs} == {()}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["arange_with_no_device", "host_tensor_in_a_collective", "read_through_numpy"])
def test_a_gpu_refuses_what_a_cpu_predicts(name):
    report = conformance.check(BREAKS[name], **ONE_CASE | {"world_sizes": [1], "device": "cuda"})
    assert {failure.check for failure in report.failures} >= {"completes", "device"}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["moved", "zero_dimensional_operands", "host_tensors_as_indices"])
def test_a_gpu_takes_what_a_cpu_lets_pass(name):
    report = conformance.check(RUNS[name], **ONE_CASE | {"world_sizes": [1], "device": "cuda"})
    assert report.ok, str(report)


def test_a_path_for_many_tokens_is_watched_too():
    @conformance.adapter()
    def loss(logits, target, shard):
        return gathered(logits + torch.zeros(1) if target.numel() > 1024 else logits, target, shard)

    assert statuses(conformance.check(loss, **ONE_CASE | {"k": "fp32-many_tokens"}))["device"] == "failed"
