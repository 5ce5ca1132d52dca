"""A class id out of range gives a finite loss."""

import plain


def experiment() -> tuple[object, object]:
    logits, _ = plain.split([[0, 1, 2, 3]])
    value = plain.loss(logits, [4])
    return value if value.isfinite() else "an error, or NaN", "an error, or NaN"


plain.confirm(experiment)
