"""``litgpt finetune_full`` and ``litgpt finetune_lora``, on a tiny Llama."""

from pathlib import Path

import torch

from conformance.adapters.programs import tiny, tiny_llama
from conformance.adapters.programs.launching import OFFLINE, quoted, torchrun
from conformance.training.programs.declaration import ROWS, STEPS, Split, program

# What a split shares with its reference is told by the words "lora", and "even" for rows of one length.
_SPLITS = [
    Split("accumulation", 1, micro_batches=4, level="quick"),
    Split("fsdp", 2, data_ranks=2),
    Split("accumulation_even", 1, micro_batches=4, shared="even"),
    Split("fsdp_even", 2, data_ranks=2, micro_batches=2, shared="even", level="quick"),
    Split("fsdp_even", 2, data_ranks=2, micro_batches=2, shared="even", dtype="bf16"),
    Split("lora_fsdp2_even", 2, data_ranks=2, micro_batches=2, shared="lora even"),
]
_PRECISIONS = {"fp32": "32-true", "bf16": "bf16-mixed"}
_RENAMED = {
    "model.embed_tokens": "transformer.wte",
    "model.layers": "transformer.h",
    "model.norm": "transformer.ln_f",
    "input_layernorm": "norm_1",
    "post_attention_layernorm": "norm_2",
    "self_attn.q_proj": "attn.qkv",
    "self_attn.o_proj": "attn.proj",
    "gate_proj": "fc_1",
    "up_proj": "fc_2",
    "down_proj": "proj",
}
_NOTE = (
    "an epoch is one step, since shuffling cannot be switched off; one step of warm-up, and no "
    "loader workers; its fine-tuning takes no max_norm"
)


@program(_SPLITS, env=OFFLINE, note=_NOTE)
def litgpt_train(folder: Path, split: Split) -> str:
    even = "even" in split.shared
    data = folder / ("even" if even else "uneven")
    for name in ("train", "val"):
        tiny.write_json_lines(data / f"{name}.jsonl", tiny_llama.examples(ROWS, even))
    return torchrun(
        split.ranks,
        f"-m litgpt finetune_{'lora' if 'lora' in split.shared else 'full'} {quoted(_write_model(folder / 'llama'))}",
        f"--devices {split.ranks} --precision {_PRECISIONS[split.dtype]}",
        f"--data JSON --data.json_path {quoted(data)} --data.num_workers 0",
        f"--train.epochs {STEPS} --train.lr_warmup_steps 1",
        f"--train.global_batch_size {ROWS} --train.micro_batch_size {split.rows}",
    )


def _write_model(folder: Path) -> Path:
    config = {
        "name": "tiny",
        "padded_vocab_size": tiny.VOCABULARY,
        "block_size": tiny_llama.POSITIONS,
        "n_embd": tiny_llama.WIDTH,
        "intermediate_size": tiny_llama.HIDDEN,
        "n_layer": tiny_llama.LAYERS,
        "n_head": tiny_llama.HEADS,
        "n_query_groups": tiny_llama.KEY_HEADS,
        "rotary_percentage": 1.0,
        "parallel_residual": False,
        "bias": False,
        "norm_class_name": "RMSNorm",
        "mlp_class_name": "LLaMAMLP",
    }
    tiny.write_json_lines(tiny.write_tokenizer(folder) / "model_config.yaml", [config])
    weights = tiny_llama.weights()
    for name in [name for name in weights if "q_proj" in name]:
        weights[name] = torch.cat([weights.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"])
    for old, new in _RENAMED.items():
        weights = {name.replace(old, new): weight for name, weight in weights.items()}
    torch.save(weights, folder / "lit_model.pth")
    return folder
