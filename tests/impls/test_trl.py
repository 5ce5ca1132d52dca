"""``fuse_trainer`` under trl's own trainers: the same updates and logs, and no whole logits."""

import functools
import sys
from unittest import mock

import pytest
import torch

import conformance
import impls
from impls.huggingface import trl_head
from tests.conftest import ROOT
from tests.impls.tiny_models import model_of, no_warning_from_fuse_head

pytestmark = pytest.mark.slow
NAMES = ["SFT", "DPO", "GRPO"]


@pytest.fixture
def trainer_of(tmp_path):
    for library in ("trl", "peft"):
        pytest.importorskip(library)
    from tests.impls import trl_runs

    return functools.partial(trl_runs.trainer_of, folder=tmp_path, bf16=False, optim="sgd")


def outcome(trainer):
    """Return the trained parameters, and every logged number that is no time."""
    trainer.train()
    trainer.evaluate()
    timed = ("time", "per_second", "flos")
    logs = [{k: v for k, v in log.items() if not any(word in k for word in timed)} for log in trainer.state.log_history]
    return dict(trainer.model.named_parameters()), logs


@pytest.mark.parametrize(
    ("name", "given"),
    [
        *((name, {"lora": lora}) for name in NAMES for lora in (False, True)),
        ("SFT", {"kind": "gemma2", "loss_type": "dft", "gradient_accumulation_steps": 2}),
        ("SFT", {"kind": "inkling_text"}),
        ("DPO", {"kind": "cohere", "use_weighting": True}),
        ("DPO", {"kind": "gemma2", "label_smoothing_factor": 0.1}),
        ("GRPO", {"kind": "gemma2", "entropy_coef": 0.1}),
    ],
    ids=str,
)
def test_the_updates_and_the_logs_are_trls_own(trainer_of, name, given):
    plain = outcome(trainer_of(name, **given))
    with mock.patch.object(trl_head, "linear_log_probs", wraps=trl_head.linear_log_probs) as ours:
        fused = outcome(impls.fuse_trainer(trainer_of(name, **given)))
    assert ours.call_count >= (2 if name == "SFT" else 4)  # each step, and the reference model's too
    assert plain[1][0]["grad_norm"] > 0
    torch.testing.assert_close(fused, plain, rtol=1e-4, atol=2e-5)
    assert isinstance(sys.modules["trl.trainer.utils"]._ChunkedLogProbFunction, type)  # other trainers keep trl's


@pytest.mark.parametrize("name", NAMES)
def test_the_whole_logits_are_never_made(trainer_of, name):
    classes, length = 8192, 64

    def largest_allocation(fuse):
        trainer = fuse(trainer_of(name, lora=True, length=length, max_steps=1, model={"vocab_size": classes}))
        with torch.profiler.profile(profile_memory=True) as recorded:
            trainer.train()
        return max(event.nbytes() for event in recorded.profiler.kineto_results.events())

    one_rows_logits = length * classes * 4  # of four or eight in a batch
    assert largest_allocation(impls.fuse_trainer) < one_rows_logits
    if name == "SFT":
        assert largest_allocation(functools.partial(impls.fuse_trainer, recompute=False)) > 3 * one_rows_logits


def test_parity_passes_it_in_bf16(trainer_of, monkeypatch):
    monkeypatch.chdir(ROOT)
    command = f"{sys.executable} -m tests.impls.trl_runs DPO --lora --bf16"
    report = conformance.parity(command, f"{command} --fused")
    assert report.ok, str(report)


def test_a_step_that_would_make_the_whole_logits_is_an_error(trainer_of):
    with pytest.warns(FutureWarning), pytest.raises(ValueError, match="label_smoothing_factor, SFTTrainer trains on"):
        impls.fuse_trainer(trainer_of("SFT", label_smoothing_factor=0.1))
    trainer = impls.fuse_trainer(trainer_of("SFT"))
    trainer.compute_loss = lambda model, inputs, **_: model(**inputs).loss
    with pytest.raises(RuntimeError, match="made the whole logits"):
        trainer.train()
    trainer = impls.fuse_trainer(trainer_of("SFT"))
    trainer.model.forward = functools.partial(type(trainer.model).forward, trainer.model)
    with pytest.raises(RuntimeError, match="fused nothing"):
        trainer.train()


def test_a_release_that_it_does_not_know_is_an_error(trainer_of, monkeypatch):
    trainer, module = trainer_of("SFT"), sys.modules["trl.trainer.utils"]
    monkeypatch.setattr(module._ChunkedLogProbFunction, "forward", lambda ctx, hidden, scale: None)
    with pytest.raises(RuntimeError, match="takes hidden, scale, which fuse_trainer does not know"):
        impls.fuse_trainer(trainer)
    monkeypatch.delattr(module, "add_fused_lm_head")
    with pytest.raises(RuntimeError, match=r"works with trl 1\.15 to"):
        impls.fuse_trainer(trainer)


def test_it_takes_only_trls_trainers_and_its_own_options(trainer_of):
    with pytest.raises(TypeError, match="got LlamaForCausalLM"):
        impls.fuse_trainer(model_of("llama"))
    with pytest.raises(ValueError, match="chunk_size must be at least 1"):
        impls.fuse_trainer(trainer_of("SFT"), chunk_size=0)


def test_reference_log_probs_from_16_bit_logits_are_refused(trainer_of):
    with pytest.raises(ValueError, match="precompute_ref_log_probs"):
        impls.fuse_trainer(trainer_of("DPO", precompute_ref_log_probs=True, bf16=True))


@pytest.mark.parametrize("name", ["support_ids", "score_ids"])
def test_ids_that_only_trls_own_head_takes_are_refused(trainer_of, name):
    model, ids = impls.fuse_trainer(trainer_of("SFT")).model, torch.arange(5)[None]
    with pytest.raises(ValueError, match=f"no fused head for .*{name}"):
        model(input_ids=ids, labels=ids, fused_lm_head=True, **{name: ids[..., None]})
    assert isinstance(sys.modules["trl.trainer.utils"]._ChunkedLogProbFunction, type)


def test_outside_its_training_steps_the_model_is_as_before(trainer_of):
    trainer = impls.fuse_trainer(trainer_of("SFT"))
    trainer.train()
    assert trainer.model.train()(torch.arange(5)[None]).logits.requires_grad


def test_a_model_that_fuse_head_had_gives_no_false_warning(trainer_of):
    trainer = trainer_of("SFT")
    impls.fuse_head(trainer.model)
    with no_warning_from_fuse_head():
        impls.fuse_trainer(trainer).train()
