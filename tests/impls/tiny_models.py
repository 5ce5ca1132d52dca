"""Small transformers models with random weights, and rows to train them on."""

import contextlib
import warnings

import pytest
import torch

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 2, "intermediate_size": 8, "initializer_range": 0.5}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2}
MAMBA = {"mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 4}
KINDS = {
    "llama": {},
    "gemma2": {"final_logit_softcapping": 2.0},
    "cohere": {},
    "granite": {"logits_scaling": 4.0},
    "mixtral": {"num_local_experts": 4, "output_router_logits": True},
    "falcon_h1": {"lm_head_multiplier": 0.3, "mamba_d_ssm": 32, **MAMBA},
    "bamba": {"z_loss_coefficient": 0.01, **MAMBA},
    "inkling_text": {"unpadded_vocab_size": 45, "moe_intermediate_size": 8, "n_routed_experts": 8},
}
# Eight rows, whose prompts are masked unevenly.
ROW_IDS = torch.randint(3, 45, (8, 9), generator=torch.Generator().manual_seed(0))
ROW_LABELS = ROW_IDS.masked_fill(torch.arange(9) < torch.tensor([2, 6, 1, 7, 3, 3, 8, 1])[:, None], -100)
ROWS = [{"input_ids": ids, "labels": labels} for ids, labels in zip(ROW_IDS, ROW_LABELS, strict=True)]
IDS, LABELS = ROW_IDS[:2], ROW_LABELS[:2]

LORAS = {
    "off the head": {"target_modules": ["q_proj", "v_proj"]},
    "on the head": {"target_modules": ["q_proj", "lm_head"], "lora_dropout": 0.2},
    "only on the head": {"target_modules": ["lm_head"]},
    "a trained copy of the head": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
}


def model_of(kind, **config):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | KINDS[kind] | config)
    return transformers.AutoModelForCausalLM.from_config(config)


def with_lora(model, **config):
    """Wrap the model in LoRAs whose two factors are both random, so that both have a gradient."""
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", r=2, init_lora_weights=False, **config))


@contextlib.contextmanager
def no_warning_from_fuse_head():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fuse_head")
        yield
