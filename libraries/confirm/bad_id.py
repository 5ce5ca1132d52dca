"""A class id out of range neither raises nor gives NaN."""

import plain


def experiment() -> tuple[object, object]:
    logits, _ = plain.split([[0, 1, 2, 3]])
    value = plain.loss(logits, [4])
    return "an error, or NaN" if value.isnan() else value, "an error, or NaN"


plain.confirm(experiment)
