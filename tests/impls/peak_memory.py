"""Print the peak resident memory, in MiB, before and after one training step of a tiny Llama with a real vocabulary.

python -m tests.impls.peak_memory fused
python -m tests.impls.peak_memory unfused
"""

import re
import sys
from pathlib import Path

import torch

import impls
from tests.impls.tiny_models import model_of

TOKENS, CLASSES = 2048, 128_256


def peak():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024


if __name__ == "__main__":
    model, ids = model_of("llama", vocab_size=CLASSES, hidden_size=64), torch.randint(CLASSES, (1, TOKENS))
    before = peak()
    {"fused": impls.fuse_head, "unfused": lambda model: model}[sys.argv[1]](model)(ids, labels=ids).loss.backward()
    print(before, peak())
