"""Train a tiny Llama with one of trl's trainers, and print the peak resident memory in MiB, before and after.

python -m tests.impls.trl_runs SFT|DPO|GRPO [--fused] [--lora] [--bf16] [--large]
"""

import argparse
import tempfile

import datasets
import peft
import tokenizers
import torch
import transformers
import trl

import impls
from tests.impls.peak_memory import peak
from tests.impls.tiny_models import model_of

SETTINGS = {"max_steps": 2, "learning_rate": 0.01, "per_device_train_batch_size": 4, "logging_steps": 1}
SETTINGS |= {"use_cpu": True, "save_strategy": "no", "report_to": [], "disable_tqdm": True}


def tokenizer_of(classes):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(each): each for each in range(classes)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", bos_token="1", eos_token="2")


def rows_of(name, length):
    generator = torch.Generator().manual_seed(0)

    def text(count):
        return "".join(f" {each}" for each in torch.randint(3, 45, (count,), generator=generator).tolist())

    columns = {"SFT": ["completion"], "DPO": ["chosen", "rejected"], "GRPO": []}[name]
    return [{"prompt": text(2 + row % 3)} | {each: text(length - row % 4) for each in columns} for row in range(8)]


def trainer_of(name, folder, kind="llama", lora=False, length=8, model=None, **settings):
    """Build trl's trainer of this name. ``model`` has keywords for the model's config."""
    policy, reference = (model_of(kind, **model or {}) for _ in range(2))
    policy.save_pretrained(folder)
    policy.config._name_or_path = str(folder)  # from which GRPO loads its reference
    dataset = datasets.Dataset.from_list(rows_of(name, length))
    given = {"train_dataset": dataset, "eval_dataset": dataset}
    given |= {"processing_class": tokenizer_of(policy.config.vocab_size)}
    if lora:
        given["peft_config"] = peft.LoraConfig("CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"])
    elif name == "DPO":
        given["ref_model"] = reference
    if name == "GRPO":
        settings = {"num_generations": 2, "max_completion_length": length, "beta": 0.1, "temperature": 0.7} | settings
        given["reward_funcs"] = lambda completion_ids, **_: [sum(ids) % 7 / 7 for ids in completion_ids]
    config = getattr(trl, f"{name}Config")(output_dir=str(folder), **SETTINGS | settings)
    return getattr(trl, f"{name}Trainer")(policy, args=config, **given)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["SFT", "DPO", "GRPO"])
    for flag in ("--fused", "--lora", "--bf16", "--large"):
        parser.add_argument(flag, action="store_true")
    flags = parser.parse_args()
    large = {"length": 256, "model": {"vocab_size": 128_256, "hidden_size": 64}} if flags.large else {}
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_of(flags.name, folder, lora=flags.lora, bf16=flags.bf16, **large)
        before = peak()
        (impls.fuse_trainer(trainer) if flags.fused else trainer).train()
    print(before, peak())
