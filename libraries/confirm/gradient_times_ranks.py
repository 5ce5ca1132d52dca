"""The loss is right, and its gradient is the right one times the number of ranks."""

import anything
import plain


def experiment() -> tuple[object, object]:
    logits, whole = plain.split([[0, 1]])
    anything.value(logits).backward()
    return logits.grad, anything.right_gradient(whole)


plain.confirm(experiment)
