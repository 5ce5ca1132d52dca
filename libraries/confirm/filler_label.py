"""A position with no label is given class 0 and then multiplied by 0, so its logits can make the loss NaN."""

import further_ahead
import plain
import torch
import torch.nn.functional as F


def experiment() -> tuple[object, object]:
    logits = torch.tensor([[-torch.inf, 0, 1]] * 2, requires_grad=True)
    main_count = 2
    got = further_ahead.backward(logits, [1, 1], [1, 1]) / main_count
    return got, F.cross_entropy(logits[:1], torch.tensor([1]))


plain.confirm(experiment, ranks=1)
