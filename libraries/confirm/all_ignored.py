"""A mean over only ignored tokens has a NaN gradient."""

import plain


def experiment() -> tuple[object, object]:
    logits, whole = plain.split([[0, 1]])
    plain.loss(logits, [-100], reduction="mean").backward()
    return logits.grad, plain.right_gradient(whole, [-100], "mean")


plain.confirm(experiment)
