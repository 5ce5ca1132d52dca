"""A tiny corpus and tokenizer, written without any framework, so that nothing is downloaded."""

import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

VOCABULARY = 256
PAD, START, END = "<pad>", "<s>", "</s>"  # ids 0, 1 and 2
_WORDS = [PAD, START, END, *(f"w{index}" for index in range(3, VOCABULARY))]


def text(seed: int, length: int) -> str:
    """Return ``length`` words, each of which is one token."""
    return " ".join(random.Random(seed).choices(_WORDS[3:], k=length))


def write_json_lines(path: Path, records: Iterable[dict[str, Any]]) -> Path:
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def write_tokenizer(folder: Path) -> Path:
    """Write a Hugging Face tokenizer that splits at white space, and return its folder."""
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": at, "content": word, "special": True, **plain} for at, word in enumerate(_WORDS[:3])],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": {word: at for at, word in enumerate(_WORDS)}, "unk_token": _WORDS[3]},
    }
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": PAD, "bos_token": START, "eos_token": END}
    write_json_lines(folder / "tokenizer.json", [tokenizer])
    write_json_lines(folder / "tokenizer_config.json", [config])
    return folder
