"""The gradient of fp32 logits is rounded to bf16."""

import plain


def experiment() -> tuple[object, object]:
    logits, whole = plain.split([[0, 0, 0, 1]])
    plain.loss(logits * 1, [0]).backward()
    return logits.grad, plain.right_gradient(whole, [0])


plain.confirm(experiment)
