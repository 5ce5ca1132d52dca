"""A tiny Llama with random weights, and prompts and answers to tune it on, written without transformers."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from conformance.adapters.programs import tiny
from conformance.training.programs.declaration import STEPS, Split

WIDTH, HIDDEN, LAYERS, HEADS, KEY_HEADS, POSITIONS = 32, 48, 2, 4, 2, 256
_CHAT = "{% for turn in messages %}{{ turn.content }} {% if turn.role == 'assistant' %}</s> {% endif %}{% endfor %}"


def weights() -> dict[str, Tensor]:
    """Return the weights under the names that transformers gives them."""
    keys = WIDTH // HEADS * KEY_HEADS
    layer: dict[str, tuple[int, ...]] = {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    layer |= {f"self_attn.{name}_proj": (keys if name in "kv" else WIDTH, WIDTH) for name in "qkvo"}
    layer |= {"mlp.gate_proj": (HIDDEN, WIDTH), "mlp.up_proj": (HIDDEN, WIDTH), "mlp.down_proj": (WIDTH, HIDDEN)}
    shapes = {f"model.layers.{index}.{name}": shape for index in range(LAYERS) for name, shape in layer.items()}
    shapes |= dict.fromkeys(("model.embed_tokens", "lm_head"), (tiny.VOCABULARY, WIDTH)) | {"model.norm": (WIDTH,)}
    generator = torch.Generator().manual_seed(0)
    return {
        f"{name}.weight": 0.1 * torch.randn(shape, generator=generator) + (len(shape) == 1)
        for name, shape in shapes.items()
    }


def write_model(folder: Path) -> Path:
    """Write what ``from_pretrained`` reads, for the model and its tokenizer, and return its folder."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": tiny.VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": HIDDEN,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KEY_HEADS,
        "max_position_embeddings": POSITIONS,
        "torch_dtype": "float32",
    }
    tiny.write_json_lines(tiny.write_tokenizer(folder) / "config.json", [config])
    (folder / "chat_template.jinja").write_text(_CHAT)
    save_file(weights(), folder / "model.safetensors", {"format": "pt"})
    return folder


def examples(count: int, even: bool = False) -> list[dict[str, str]]:
    """Return prompts and answers in Alpaca's form. All have the same lengths if ``even``."""
    sizes = [(6, 9) if even else (2 + 5 * row % 7, 1 + 7 * row % 17) for row in range(count)]
    return [
        {"instruction": tiny.text(2 * row, prompt), "input": "", "output": tiny.text(2 * row + 1, answer)}
        for row, (prompt, answer) in enumerate(sizes)
    ]


def trainer_flags(split: Split) -> str:
    """Return the arguments that every program on transformers' Trainer takes."""
    batch = f"--per_device_train_batch_size {split.rows} --gradient_accumulation_steps {split.micro_batches}"
    precision = f"--bf16 {split.dtype == 'bf16'} --fp16 False"
    return f"{batch} {precision} --max_steps {STEPS} --output_dir out --save_strategy no --report_to none"
