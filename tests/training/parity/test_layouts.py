"""Parameters that a framework keeps as plain slices or in flat buffers. test_programs has the other packages."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance.training.recorder.parts import Block, Stepped
from conformance.training.recorder.plan import Refusal
from tests.marks import slow_after
from tests.training.parity.conftest import EVALUATION, failures


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.integers(1, 4), max_size=4), st.integers(-3, 70), st.integers(0, 70), st.integers(0, 2))
def test_the_parts_of_any_stretch_hold_its_values_in_their_places(shape, first, length, corner):
    whole = torch.arange(math.prod(size + corner for size in shape)).view([size + corner for size in shape])
    flat = whole[tuple(slice(corner, None) for _ in shape)].flatten()
    span = range(first, first + length)
    buffer = torch.tensor([-1, -1, *(flat[index] if 0 <= index < len(flat) else -1 for index in span)])
    parts = list(Block(whole.shape, shape, [corner] * len(shape), True).parts(lambda: buffer, 2, span))
    for part in parts:
        assert torch.equal(part.values, whole[tuple(slice(*ranges[0]) for ranges in part.region)])
    assert [value for part in parts for value in part.values.flatten().tolist()] == buffer[buffer >= 0].tolist()
    assert len(parts) <= max(1, 2 * len(shape) - 1)


def test_a_buffer_may_have_padding_but_no_gradient_that_belongs_to_no_parameter():
    buffer = torch.zeros(8, requires_grad=True)
    parts = list(Block.all_of([2, 3], True).parts(lambda: buffer, 1, range(6)))
    buffer.grad = torch.tensor([0.0, 1, 2, 3, 4, 5, 6, 0])
    assert [part.grad.values.tolist() for part in Stepped(parts).bind(buffer)] == [[[1, 2, 3], [4, 5, 6]]]
    buffer.grad[7] = 1
    with pytest.raises(Refusal, match="belongs to no known parameter"):
        Stepped(parts).bind(buffer)


FSDP1 = [
    ("Script ", "FSDP1"),
    ("Script ", "FSDP1 original=True strategy=SHARD_GRAD_OP micro_batches=2"),
    ("Script ", "FSDP1 strategy=NO_SHARD"),
    ("Script tied=True", "FSDP1 tied=True"),
    ("Script lora=True", "FSDP1 lora=True original=True"),
    ("Script dtype=bf16", "FSDP1 mixed=bf16"),
    ("FSDP1", "DDP"),
    ("FSDP1WithATemperature", "FSDP1WithATemperature original=True"),
]


@pytest.mark.parametrize(("reference", "candidate"), slow_after(1, FSDP1))
def test_fsdp1_is_judged_as_any_other_split(reference, candidate, scripts):
    report = scripts.compare(reference, candidate, steps=3, logged=EVALUATION)
    assert report.ok, str(report)
    assert {"gradient", "update", "agreement"} <= {r.check for r in report.results if r.status == "passed"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "check", "cause"),
    [("FSDP1ClipsItsShard", "gradient", "clip"), ("FSDP1DecaysNothing", "update", "settings")],
)
def test_a_fault_under_fsdp1_fails_with_its_cause(name, check, cause, scripts):
    report = scripts.judge(name, steps=3)
    assert {result.check for result in report.failures} == {check}, str(report)
    assert cause in failures(report, check)[0].cause


@pytest.mark.slow
def test_a_gradient_that_both_commands_leave_over_fails_under_fsdp1(scripts):
    report = scripts.compare("FSDP1KeepsItsGradient steps=3", "FSDP1KeepsItsGradient steps=3")
    assert "left over" in failures(report, "gradient")[0].cause


@pytest.mark.slow
def test_a_layout_that_is_not_understood_is_neither_a_pass_nor_a_failure(scripts):
    report = scripts.judge("FlatByHand", steps=2)
    assert report.exit_code == 2, str(report)
    assert "must be a DTensor, or Megatron's, DeepSpeed's or FSDP1's" in report.problems[0]


@pytest.mark.slow
@pytest.mark.parametrize(("options", "code"), [("pieces=64", 0), ("pieces=64 clip_error=0.01", 1)])
def test_only_what_a_cpus_norm_loses_is_excused_in_a_clip(options, code, scripts):
    report = scripts.compare("LongGradient", f"LongGradient {options}")
    assert report.exit_code == code, str(report)
    assert ("which a CPU's norm in fp32 loses" in str(report)) == (code == 0)
