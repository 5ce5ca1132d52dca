"""Forward overwrites the caller's logits."""

import anything
import plain


def experiment() -> tuple[object, object]:
    logits, whole = plain.split([[0, 1, 2, 3]])
    logits = logits * 1
    anything.value(logits) if anything.DIVERGENCE else plain.loss(logits, [0])
    return logits, whole[:, 2:]


plain.confirm(experiment)
