"""The losses inside small transformers models with random weights, against the models' own."""

import copy
import functools

import pytest
import torch

import impls

pytestmark = pytest.mark.slow

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {
    "num_key_value_heads": 2,
    "intermediate_size": 8,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.5,
}
KINDS = {"llama": {}, "gemma2": {"final_logit_softcapping": 2.0}, "cohere": {}, "granite": {"logits_scaling": 4.0}}
IDS = torch.randint(3, 50, (2, 9), generator=torch.Generator().manual_seed(0))
LABELS = IDS.masked_fill(torch.arange(9) < torch.tensor([[2], [6]]), -100)


def model_of(kind):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **SIZES, **KINDS[kind])
    )


def step(model, **keywords):
    loss = model(input_ids=IDS, labels=LABELS, **keywords).loss
    return loss, torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize(
    "keywords", [{}, {"num_items_in_batch": torch.tensor(23)}, {"shift_labels": LABELS, "num_items_in_batch": 5}]
)
@pytest.mark.parametrize("kind", KINDS)
def test_both_give_the_models_own_loss_and_gradients(kind, keywords):
    model = model_of(kind)
    right, fused = step(model, **keywords), copy.deepcopy(model)
    model.loss_function = impls.causal_lm_loss
    impls.fuse_head(fused)
    for ours in (model, fused, fused, copy.deepcopy(fused)):
        torch.testing.assert_close(step(ours, **keywords), right, rtol=1e-4, atol=1e-5)


def test_a_fused_model_has_logits_only_without_labels_and_keeps_its_names():
    model = model_of("llama")
    right, names = model(IDS).logits, list(model.state_dict())
    impls.fuse_head(model)
    assert model(IDS, labels=LABELS).logits is None
    assert model(IDS, labels=LABELS, return_dict=False)[1] is None
    assert torch.equal(model(IDS).logits, right)
    assert list(model.state_dict()) == names


def test_a_change_to_the_logits_that_is_not_known_is_refused():
    model = model_of("granite")
    impls.fuse_head(model)
    model.config.logits_scaling = 3.0
    with pytest.raises(RuntimeError, match="changes its logits"):
        step(model)


def test_a_step_that_the_config_names_and_the_model_does_not_take_is_left_out():
    model = model_of("llama")
    right, model.config.final_logit_softcapping = step(model), 2.0
    impls.fuse_head(model)
    torch.testing.assert_close(step(model), right, rtol=1e-4, atol=1e-5)


def test_the_options_of_the_loss_that_it_replaces_are_kept():
    model = model_of("llama")
    model.loss_function = functools.partial(impls.causal_lm_loss, label_smoothing=0.5)
    right = step(model, z_loss=0.1)
    impls.fuse_head(model)
    torch.testing.assert_close(step(model, z_loss=0.1), right, rtol=1e-4, atol=1e-5)


def test_a_hook_on_the_head_is_not_left_out_in_silence():
    model = model_of("llama")
    impls.fuse_head(model)
    model.lm_head.register_forward_hook(lambda module, given, logits: logits * 3)
    with pytest.raises(RuntimeError, match="the head has a hook"):
        step(model)


def test_a_first_step_can_be_one_graph():
    model = model_of("granite")
    right = step(model)
    impls.fuse_head(model)
    model.compile(fullgraph=True, backend="eager")
    torch.testing.assert_close(step(model, use_cache=False), right, rtol=1e-4, atol=1e-5)


def test_sharded_logits_with_no_group_are_refused():
    with pytest.raises(ValueError, match="25 of the 50 classes"):
        impls.causal_lm_loss(torch.zeros(2, 9, 25), LABELS.clamp(max=3), 50)
