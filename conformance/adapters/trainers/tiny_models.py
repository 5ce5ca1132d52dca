"""Tiny Hugging Face models and a tokenizer, built in code so that nothing is downloaded."""

from typing import Any

from torch import nn

# trl reports each trainer that is built to the Hub, unless it is told not to.
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
END_OF_TEXT = "<end>"  # class 0, which also pads

_SIZES: dict[str, Any] = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "use_cache": False,
}


def llama(vocab_size: int) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, **_SIZES))


def mixtral(vocab_size: int) -> nn.Module:
    """Build a Mixtral of four experts, whose loss includes the router's auxiliary loss."""
    from transformers import MixtralConfig, MixtralForCausalLM

    router: dict[str, Any] = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.02}
    return MixtralForCausalLM(MixtralConfig(vocab_size=vocab_size, **router, **_SIZES))


def tokenizer(vocab_size: int) -> Any:
    """Build a Hugging Face tokenizer with one word for each token id, which inverts this module's ``text(ids)``."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({_word(each): each for each in range(vocab_size)}, END_OF_TEXT))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token=END_OF_TEXT, pad_token=END_OF_TEXT)


def text(ids: list[int]) -> str:
    """Return a string with a space and a word for each token id, such as " w5 w9". Id 0 is the end-of-text word."""
    return "".join(f" {_word(each)}" for each in ids)


def _word(class_id: int) -> str:
    return f"w{class_id}" if class_id else END_OF_TEXT
