"""With an fp32 weight under autocast, forward runs and backward raises."""

import plain
import torch


def experiment() -> tuple[object, object]:
    from verl.utils.experimental.torch_functional import FusedLinearForPPO

    hidden = torch.ones(1, 1, dtype=torch.bfloat16, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        log_probs, _ = FusedLinearForPPO()(hidden, torch.zeros(2, 1, requires_grad=True), torch.tensor([0]))
    try:
        log_probs.sum().backward()
    except RuntimeError as error:
        return f"RuntimeError: {error}", "a gradient"
    return "a gradient", "a gradient"


plain.confirm(experiment, ranks=1)
