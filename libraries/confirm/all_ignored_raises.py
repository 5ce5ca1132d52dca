"""A mean over only ignored tokens raises in backward."""

import plain
import torch


def experiment() -> tuple[object, object]:
    hidden = torch.ones(1, 1, dtype=torch.float16, requires_grad=True)
    try:
        plain.linear_loss(hidden, torch.ones(2, 1, dtype=torch.float16), [-100]).backward()
    except ZeroDivisionError as error:
        return f"ZeroDivisionError: {error}", torch.zeros(())
    return hidden.grad, torch.zeros(())


plain.confirm(experiment, ranks=1)
