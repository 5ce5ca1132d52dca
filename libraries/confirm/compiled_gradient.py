"""Under torch.compile, the gradient is the eager one times the number of ranks."""

import anything
import plain
import torch


def experiment() -> tuple[object, object]:
    logits, _ = plain.split([[0, 1]])
    (eager,) = torch.autograd.grad(anything.value(logits), logits)
    (compiled,) = torch.autograd.grad(torch.compile(anything.value, backend="aot_eager")(logits), logits)
    return compiled, eager


plain.confirm(experiment)
