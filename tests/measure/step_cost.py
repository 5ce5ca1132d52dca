"""Print what checking a declared step costs in memory; exit 1 if that is over 20 times the model's weights.

python -m tests.measure.step_cost
"""

import functools
import subprocess
import sys
import time

import psutil
import torch
from torch import nn

from tests.corpus.steps.correct import declared
from tests.corpus.steps.faulty import MeanOfMicroBatchMeans

CASE = "trainer-w2-fp32-dp2_micro2_prompts"
WIDTHS = {"small": 16, "large": 1088}


def model(vocab_size, width):
    layers = [each for _ in range(4) for each in (nn.Linear(width, width), nn.GELU())]
    return nn.Sequential(nn.Embedding(vocab_size, width), *layers, nn.Linear(width, vocab_size))


class WithAdamW(MeanOfMicroBatchMeans):
    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters())


small, large = (
    declared(WithAdamW, model=functools.partial(model, width=width), name=name) for name, width in WIDTHS.items()
)


def peak(name):
    """Return the most memory that all processes of one failing case held together, with shared pages counted once."""
    command = [sys.executable, "-m", "conformance", "replay", f"{__file__}:{name}", CASE]
    runner, most = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), 0
    while runner.poll() is None:
        try:
            most = max(most, sum(each.memory_full_info().pss for each in [runner, *runner.children(recursive=True)]))
        except psutil.Error:
            continue
        time.sleep(0.002)
    assert runner.returncode == 1
    return most


if __name__ == "__main__":
    weights = sum(each.nbytes for each in model(96, WIDTHS["large"]).parameters())
    extra = peak("large") - peak("small")
    print(f"{weights / 4e6:.1f}M parameters take {extra / 2**20:.0f} MiB more: {extra / weights:.1f} x the weights")
    sys.exit(extra > 20 * weights)
