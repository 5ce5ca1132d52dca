"""Save a language model's real logits and next-token targets, for ``conformance check --logits``.

pip install ".[examples]"
python examples/save_logits.py logits.pt
conformance check --logits logits.pt -k file
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXT = Path(__file__).with_name("text.txt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", nargs="?", default="logits.pt", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", default=TEXT, type=Path, help="a UTF-8 text file")
    parser.add_argument("--tokens", default=80, type=int)
    arguments = parser.parse_args()
    if arguments.output.exists():
        parser.error(f"{arguments.output} exists already: name another file, or delete this one")

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model).eval()
    ids = tokenizer(arguments.text.read_text(encoding="utf-8"), return_tensors="pt").input_ids
    ids = ids[:, : arguments.tokens + 1]
    with torch.no_grad():
        logits = model(ids[:, :-1]).logits
    torch.save({"logits": logits, "target": ids[:, 1:].clone()}, arguments.output)
    print(f"{arguments.output}: logits {list(logits.shape)}, from {logits.min():.1f} to {logits.max():.1f}")


if __name__ == "__main__":
    main()
