"""An ordinary script for transformers' ``Trainer``, from 4.45 on. Its rows have different lengths."""

import argparse
from pathlib import Path

import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("--out", required=True)
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--steps", type=int, default=5)
parser.add_argument("--words", type=int, default=24, help="in the longest row")
parser.add_argument("--layers", type=int, help="make a random model of this depth, in place of the pretrained one")
parser.add_argument("--width", type=int, default=768, help="of that model")
parser.add_argument("--fuse", action="store_true")
arguments = parser.parse_args()

NAME = "distilbert/distilgpt2"
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
if arguments.layers:
    config = transformers.AutoConfig.from_pretrained(NAME, n_layer=arguments.layers, n_embd=arguments.width)
    model = transformers.AutoModelForCausalLM.from_config(config)
else:
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
if arguments.fuse:
    import impls

    impls.fuse_head(model)

words = (Path(__file__).parents[3] / "examples/text.txt").read_text().split()
generator = torch.Generator().manual_seed(0)
starts = torch.randint(len(words) - arguments.words, (256,), generator=generator)
lengths = torch.randint(4, arguments.words, (256,), generator=generator)
rows = [tokenizer(" ".join(words[start : start + length])) for start, length in zip(starts, lengths, strict=True)]

settings = transformers.TrainingArguments(
    arguments.out,
    per_device_train_batch_size=arguments.batch,
    gradient_accumulation_steps=arguments.accumulate,
    max_steps=arguments.steps,
    logging_steps=1,
    use_cpu=not torch.cuda.is_available(),
    report_to=[],
)
collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
transformers.Trainer(model, settings, collator, rows).train()
