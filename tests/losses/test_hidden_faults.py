"""A fault of a loss that a side effect could hide, where ``--fail-on`` tolerates the side effect."""

import pytest
import torch

import conformance
from tests.corpus.losses.gathered import gathered
from tests.marks import slow


def caching_labels(key, side_effect):
    """A loss with a side effect, which keeps its last labels under ``key(logits, target)`` unless that is None."""
    cache = {}

    @conformance.adapter(world_sizes={1})
    def loss(logits, target, shard):
        side_effect(logits)
        if key is None or cache.get("key") != key(logits, target):
            # The tensors are kept too, so that no other gets their address.
            cache.update(key=key and key(logits, target), labels=target.clone(), tensors=(logits, target))
        return gathered(logits, cache["labels"], shard)

    return conformance.check(loss, level="quick", world_sizes=1, k="fp32-training_quick", fail_on="wrong")


KEYS = {
    "no cache": None,
    "the labels' address": lambda logits, target: target.data_ptr(),
    "the labels' identity": lambda logits, target: id(target),
    "the logits' address": lambda logits, target: logits.data_ptr(),
}
LOSSES_SIDE_EFFECTS = {
    "in place": lambda logits: logits.sub_(logits.detach().amax(-1, keepdim=True)),
    "through data": lambda logits: logits.data.sub_(logits.data.amax(-1, keepdim=True)),
    "the RNG": lambda logits: torch.rand(1),
}


@pytest.mark.parametrize(
    ("key", "side_effect"),
    [
        ("the labels' address", "through data"),
        ("no cache", "through data"),
        slow("the labels' address", "in place"),
        slow("the labels' identity", "in place"),
        slow("the logits' address", "in place"),
        slow("the labels' address", "the RNG"),
        slow("no cache", "the RNG"),
    ],
)
def test_a_side_effect_does_not_excuse_a_stale_cache(key, side_effect):
    report = caching_labels(KEYS[key], LOSSES_SIDE_EFFECTS[side_effect])
    assert {(result.check, result.severity) for result in report.failures} == (
        {("training", "wrong")} if KEYS[key] else set()
    ), str(report)
    assert (report.exit_code, bool(report.tolerated)) == (bool(KEYS[key]), True)
