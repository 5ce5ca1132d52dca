"""Compare ``fuse_head`` with the model's own loss on every causal architecture of the installed transformers.

    python -m tests.impls.architectures [MODEL_TYPE ...]

Each is built small, with random weights and with the options that touch its logits switched on. A training step's loss
and gradients, and an evaluation's loss and logits, must match. A refusal's reason is checked against the model. The
exit code is 1 if any architecture differs, fails only when fused, or is refused for a false reason.
"""

import collections
import multiprocessing
import resource
import sys
import warnings

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import impls

CLASSES, UNPADDED_CLASSES, MOST_PARAMETERS, SECONDS, BYTES = 128, 120, 100_000_000, 120, 12 * 2**30
FAULTS = ("DIFFERS", "FAILS WHEN FUSED", "REFUSED FALSELY")

# Each value, and the names by which configs know it. A config gets those that it has.
SIZES = {
    CLASSES: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd embed_dim emb_dim embedding_dim word_embed_proj_dim embedding_size lru_width "
    "attention_hidden_size input_embedding_size output_embedding_size",
    32: "intermediate_size ffn_dim ffn_hidden_size n_inner d_ff dff d_inner decoder_ffn_dim encoder_ffn_dim "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size moe_shared_expert_intermediate_size",
    16: "head_dim d_head v_head_dim kv_lora_rank q_lora_rank mamba_d_state state_size ssm_state_size chunk_size "
    "mamba_chunk_size linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts linear_num_key_heads "
    "linear_num_value_heads",
    2: "num_experts_per_tok moe_k moe_topk top_k_experts",
    1: "n_group topk_group n_groups",
}
LAYERS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks depth"
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ON_THE_LOGITS = {
    "final_logit_softcapping": 0.7,
    "logits_soft_cap": 0.7,
    "output_logit_soft_cap": 0.7,
    "logit_scale": 1.7,
    "logits_scaling": 0.6,
    "lm_head_multiplier": 1.7,
    "output_multiplier": 1.7,
    "logits_mup_width_multiplier": 0.6,
    "unpadded_vocab_size": UNPADDED_CLASSES,
    "z_loss_coefficient": 0.01,
    "output_router_logits": True,
    "router_aux_loss_coef": 0.1,
    "lm_head_bias": True,
    "is_decoder": True,
}
# What the rules above get wrong, where sizes depend on each other.
SPECIAL = {
    "mamba2": {"num_heads": 8},
    "axk1": {"head_dim": 8},
    "deepseek_v3": {"head_dim": 8},
    "longcat_flash": {"head_dim": 8},
    "big_bird": {"attention_type": "original_full"},
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "kimi_linear": {"num_experts_per_token": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "reformer": {
        "axial_pos_embds": False,
        "local_attn_chunk_length": 16,
        "lsh_attn_chunk_length": 16,
        "hash_seed": 0,
        "hidden_dropout_prob": 0.0,
        "local_attention_probs_dropout_prob": 0.0,
    },
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
    "kolibri1_1": {"index_num_heads": 1},
    "zamba": {"num_hidden_layers": 8, "attention_head_dim": 32, "attention_hidden_size": 128},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "attention_hidden_size": 128},
    "dbrx": {
        "attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64},
    },
    "blt": {"encoder_hash_byte_group_vocab": 32},
}


def small_config(default, layers, keeps_heads):
    """Return the keywords that shrink a default config, and its sub-configs."""
    sizes = {name: size for size, names in SIZES.items() for name in names.split()}
    if keeps_heads:  # some sizes are tied to those of the heads
        sizes = {name: size for name, size in sizes.items() if "head" not in name and size != 64}
    sizes |= dict.fromkeys(LAYERS.split(), layers) if layers else {}
    values = vars(default)
    keywords = {name: size for name, size in sizes.items() if name in values and not isinstance(values[name], list)}
    keywords |= {name: value for name, value in (TOKENS | ON_THE_LOGITS).items() if name in values}
    for name, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            keywords[name] = type(value)(**small_config(value, layers, keeps_heads))
    return keywords


def build(model_type):
    """Return the first small model that takes a step of its own, and the results of that step."""
    default, errors = transformers.AutoConfig.for_model(model_type), []
    for layers, keeps_heads in ((2, False), (4, False), (None, False), (2, True)):
        try:
            config = type(default)(**small_config(default, layers, keeps_heads) | SPECIAL.get(model_type, {}))
            with torch.device("meta"):
                parameters = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
            if parameters > MOST_PARAMETERS:
                raise ValueError(f"it has {parameters:,} parameters")
            torch.manual_seed(0)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
            for parameter in getattr(model.get_output_embeddings(), "parameters", list)():
                torch.nn.init.normal_(parameter, std=0.2)  # so that a scale or a cap makes a difference
            results = run(model)
            torch.testing.assert_close(run(model), results, rtol=0, atol=0)  # repeatable, and no NaN
            return model, results
        except Exception as error:
            errors.append(error)
    raise errors[0]


def run(model):
    """Take a training step and an evaluation, and return all their results."""
    torch.manual_seed(1)
    ids = torch.randint(3, UNPADDED_CLASSES, (2, 16))
    labels = ids.masked_fill(torch.arange(16) < torch.tensor([[2], [9]]), -100)
    model.zero_grad()
    loss = model.train()(input_ids=ids, labels=labels, use_cache=False).loss
    loss.backward()
    results = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    with torch.no_grad():
        outputs = model.eval()(input_ids=ids, labels=labels, use_cache=False)
    return results | {"loss": loss.detach(), "evaluation's loss": outputs.loss, "logits": outputs.logits.clone()}


def is_true(reason, model):
    if "does not call its loss_function" in reason:
        calls, own = [], model.loss_function
        model.loss_function = lambda *arguments, **keywords: calls.append(1) or own(*arguments, **keywords)
        run(model)
        return not calls
    if "loss_function of its own" in reason:
        return model.loss_function is not transformers.loss.loss_utils.ForCausalLMLoss
    return "plain nn.Linear" in reason and type(model.get_output_embeddings()) is not torch.nn.Linear


def judge(model_type):
    """Return the architecture's verdict, and the details."""
    try:
        model, right = build(model_type)
    except Exception as error:
        return "not built", repr(error)
    try:
        impls.fuse_head(model)
    except (TypeError, ValueError) as error:
        return "refused" if is_true(str(error), model) else "REFUSED FALSELY", str(error)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            got = run(model)
        except Exception as error:
            return "FAILS WHEN FUSED", repr(error)
    if got.keys() != right.keys():
        return "DIFFERS", f"only one has a gradient for {sorted(got.keys() ^ right.keys())}"
    largest_gradient = max(each.abs().max() for name, each in right.items() if "." in name)
    for name, value in right.items():
        # A gradient that is 0 in exact arithmetic, such as that of a key's bias, is all rounding.
        tolerance = 0 if name == "logits" else 1e-4 * value.abs().max() + 1e-6 * largest_gradient * ("." in name)
        if not (difference := (got[name] - value).abs().max()) <= tolerance:
            return "DIFFERS", f"{name}: by {difference:.3g}, where the largest is {value.abs().max():.3g}"
    ours = [str(each.message) for each in caught if "fuse_head" in str(each.message)]
    return ("matches with real logits and a warning", ours[0]) if ours else ("matches fused", "")


def judge_within_limits(model_type):
    resource.setrlimit(resource.RLIMIT_AS, (BYTES, BYTES))
    warnings.simplefilter("ignore")
    return judge(model_type)


def main():
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.LlamaForCausalLM  # noqa: B018 (import what all models share once, before the forks)
    counts = collections.Counter()
    for model_type in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with multiprocessing.get_context("fork").Pool(1) as pool:
            try:
                verdict, details = pool.apply_async(judge_within_limits, [model_type]).get(SECONDS)
            except multiprocessing.TimeoutError:
                verdict, details = "NO ANSWER", f"within {SECONDS} s"
        counts[verdict] += 1
        print(f"{model_type}: {verdict}. {' '.join(details.split())[:200]}", flush=True)
    print(f"\ntransformers {transformers.__version__}, {counts.total()} architectures")
    for verdict, count in counts.most_common():
        print(f"{count:4} {verdict}")
    return int(any(counts[fault] for fault in (*FAULTS, "NO ANSWER")))


if __name__ == "__main__":
    sys.exit(main())
