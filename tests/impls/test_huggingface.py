"""The losses inside small transformers models with random weights, against the models' own."""

import copy
import functools

import pytest
import torch

import impls
from tests.impls.tiny_models import IDS, KINDS, LABELS, LORAS, model_of, no_warning_from_fuse_head, with_lora

pytestmark = pytest.mark.slow

assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


@pytest.fixture(autouse=True)
def fused_unless_a_test_expects_a_warning():
    with no_warning_from_fuse_head():
        yield


def step(model, **keywords):
    torch.manual_seed(1)  # for dropout
    loss = model(input_ids=IDS, labels=LABELS, use_cache=False, **keywords).loss
    trained = [each for each in model.parameters() if each.requires_grad]
    return loss, torch.autograd.grad(loss, trained, allow_unused=True)


@pytest.mark.parametrize(
    "keywords", [{}, {"num_items_in_batch": torch.tensor(23)}, {"shift_labels": LABELS, "num_items_in_batch": 5}]
)
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "bamba"])
def test_both_give_the_models_own_loss_and_gradients(kind, keywords):
    model = model_of(kind)
    right, fused = step(model, **keywords), copy.deepcopy(model)
    model.loss_function = impls.causal_lm_loss
    assert impls.fuse_head(fused) is fused
    for ours in (model, fused, fused, copy.deepcopy(fused)):
        assert_close(step(ours, **keywords), right)


def test_bambas_z_loss_gets_real_logits_and_a_warning():
    with pytest.warns(UserWarning, match="fuse_head: the whole logits were made .* `logsumexp`"):
        assert_close(step(impls.fuse_head(model_of("bamba"))), step(model_of("bamba")))


def test_a_training_step_has_no_logits_and_the_model_keeps_its_names():
    model = model_of("llama")
    right, names = model(IDS).logits, list(model.state_dict())
    impls.fuse_head(model)
    assert model(IDS, labels=LABELS).logits is None
    assert model(IDS, labels=LABELS, return_dict=False)[1] is None
    assert torch.equal(model.eval()(IDS).logits, right)
    assert torch.equal(model(IDS, labels=LABELS).logits, right)
    assert list(model.state_dict()) == names


def test_generation_is_as_before():
    right = model_of("gemma2").generate(IDS, max_new_tokens=3)
    assert torch.equal(impls.fuse_head(model_of("gemma2")).generate(IDS, max_new_tokens=3), right)


def test_what_the_model_does_counts_and_not_what_its_config_said():
    plain, fused = model_of("granite"), impls.fuse_head(model_of("granite"))
    for model in (plain, fused):
        model.config.logits_scaling, model.config.final_logit_softcapping = 3.0, 2.0
    assert_close(step(fused), step(plain))


def test_the_options_of_the_loss_that_it_replaces_are_kept():
    model, with_a_partial = model_of("llama"), model_of("llama")
    model.loss_function = impls.CausalLMLoss(label_smoothing=0.5)
    with_a_partial.loss_function = functools.partial(impls.causal_lm_loss, label_smoothing=0.5)
    right = step(model)
    assert_close(step(impls.fuse_head(model)), right)
    assert_close(step(impls.fuse_head(with_a_partial)), right)
    assert_close(step(impls.unfuse_head(model)), right)


def test_a_hook_on_the_head_is_followed():
    plain, fused = model_of("llama"), impls.fuse_head(model_of("llama"))
    for model in (plain, fused):
        model.lm_head.register_forward_hook(lambda module, given, logits: logits * 3)
    assert_close(step(fused), step(plain))


def test_a_head_whose_forward_was_replaced_gets_real_logits_and_a_warning():
    plain, fused = model_of("llama"), model_of("llama")
    for model in (plain, fused):
        model.lm_head.forward = lambda hidden, forward=model.lm_head.forward: forward(hidden) * 3
    with pytest.warns(UserWarning, match="did not come from the head's own forward"):
        assert_close(step(impls.fuse_head(fused)), step(plain))


def test_an_fp32_lora_on_a_bf16_head_gets_real_logits_and_a_warning():
    plain, fused = (with_lora(model_of("llama").bfloat16(), **LORAS["only on the head"]) for _ in range(2))
    with pytest.warns(UserWarning, match="uses the logits in `add`"):
        assert_close(step(impls.fuse_head(fused))[0], step(plain)[0])


def test_a_vocabulary_can_be_resized_after_fusing():
    plain, fused = model_of("llama"), impls.fuse_head(model_of("llama"))
    for model in (plain, fused):
        torch.manual_seed(0)
        model.resize_token_embeddings(64, mean_resizing=False)
    assert_close(step(fused), step(plain))


def test_a_routers_loss_is_not_added_to_every_token():
    model = impls.fuse_head(model_of("mixtral"), reduction="none")
    with pytest.raises(ValueError, match="MixtralForCausalLM adds a term of its own"):
        step(model)


@pytest.mark.parametrize("kind", ["granite", "gemma2"])
def test_a_first_step_can_be_one_graph(kind):
    model = model_of(kind)
    right = step(model)
    impls.fuse_head(model).compile(fullgraph=True, backend="eager")
    assert_close(step(model), right)


@pytest.mark.parametrize("fused_first", [False, True])
@pytest.mark.parametrize("lora", LORAS)
def test_a_peft_model_trains_fused(lora, fused_first):
    plain = with_lora(model_of("gemma2", tie_word_embeddings=False), **LORAS[lora])
    fused = model_of("gemma2", tie_word_embeddings=False)
    if fused_first:
        fused = with_lora(impls.fuse_head(fused), **LORAS[lora])
    else:
        fused = impls.fuse_head(with_lora(fused, **LORAS[lora]))
    assert_close(step(fused), step(plain))
    with torch.no_grad():
        assert torch.equal(fused.eval()(IDS, labels=LABELS).logits, plain.eval()(IDS).logits)
        with fused.disable_adapter(), plain.disable_adapter():
            assert_close(fused(IDS, labels=LABELS).loss, plain(IDS, labels=LABELS).loss)
    assert_close(step(impls.unfuse_head(fused)), step(plain), rtol=0, atol=0)


def test_a_lora_on_the_head_can_be_one_graph():
    plain, fused = (with_lora(model_of("llama"), **LORAS["only on the head"]) for _ in range(2))
    assert_close(step(torch.compile(impls.fuse_head(fused), fullgraph=True, backend="eager")), step(plain))


@pytest.mark.parametrize("lora", [None, "only on the head"])
def test_under_autocast_it_is_as_close_to_fp32_as_the_model_itself(lora):
    def make_model():
        return with_lora(model_of("gemma2"), **LORAS[lora]) if lora else model_of("gemma2")

    def error_of(model):
        with torch.autocast("cpu"):
            loss = model(input_ids=IDS, labels=LABELS).loss
        gradients = torch.autograd.grad(loss, [each for each in model.parameters() if each.requires_grad])
        return sum((got - right).square().sum() for got, right in zip(gradients, in_fp32, strict=True)).sqrt()

    in_fp32 = step(make_model())[1]
    assert error_of(impls.fuse_head(make_model())) < 2 * error_of(make_model())


def test_a_dora_on_the_head_gets_real_logits_and_a_warning():
    plain, fused = (with_lora(model_of("llama"), target_modules=["lm_head"], use_dora=True) for _ in range(2))
    with pytest.warns(UserWarning, match="fuse_head: the whole logits were made"):
        assert_close(step(impls.fuse_head(fused)), step(plain))


def test_a_peft_model_that_skips_the_hooks_inside_it_is_fused_or_warns(monkeypatch):
    tuner = pytest.importorskip("peft").tuners.tuners_utils.BaseTuner
    monkeypatch.setattr(tuner, "forward", lambda self, **keywords: self.model.forward(**keywords))  # as in peft 0.18
    plain = with_lora(model_of("llama"), **LORAS["off the head"])
    plain.get_base_model().loss_function = impls.CausalLMLoss(z_loss=0.1)
    outside = impls.fuse_head(with_lora(model_of("llama"), **LORAS["off the head"]), z_loss=0.1)
    inside = with_lora(impls.fuse_head(model_of("llama"), z_loss=0.1), **LORAS["off the head"])
    assert_close(step(outside), step(plain))
    with pytest.warns(UserWarning, match="call fuse_head on the PEFT model"):
        assert_close(step(inside), step(plain))


def test_a_loss_set_on_a_peft_wrapper_is_taken_before_fusing_and_refused_after():
    plain, fused = (with_lora(model_of("llama"), **LORAS["off the head"]) for _ in range(2))
    plain.get_base_model().loss_function = fused.loss_function = impls.CausalLMLoss(z_loss=0.1)
    assert_close(step(impls.fuse_head(fused)), step(plain))
    fused.loss_function = impls.causal_lm_loss
    with pytest.raises(RuntimeError, match="replaced after fuse_head"):
        step(fused)


@pytest.mark.parametrize("fused_first", [False, True])
@pytest.mark.parametrize("head_on", ["cpu", "disk"])
def test_accelerates_device_map_hooks_are_followed(head_on, fused_first, tmp_path):
    accelerate = pytest.importorskip("accelerate")

    def dispatched(model):
        places = {"model": "cpu", "lm_head": head_on}
        return accelerate.dispatch_model(model, places, main_device="cpu", offload_dir=tmp_path, force_hooks=True)

    def trunks_step(model):  # an offloaded head has no gradient
        model.lm_head.requires_grad_(head_on == "cpu")
        return step(model)

    plain, fused = model_of("llama"), model_of("llama")
    fused = dispatched(impls.fuse_head(fused)) if fused_first else impls.fuse_head(dispatched(fused))
    assert_close(trunks_step(fused), trunks_step(plain))
    with torch.no_grad():
        assert torch.equal(fused(IDS, labels=LABELS).logits, plain(IDS).logits)
    assert_close(trunks_step(impls.unfuse_head(fused)), trunks_step(plain), rtol=0, atol=0)


def test_sharded_logits_with_no_group_are_refused():
    with pytest.raises(ValueError, match="25 of the 50 classes"):
        impls.causal_lm_loss(torch.zeros(2, 9, 25), LABELS.clamp(max=3), 50)
