"""The suite's cases for ``token_weight`` and ``return_predictions``, on a plain loss with one fault at a time."""

import functools

import pytest
import torch
import torch.nn.functional as F

import conformance
import impls


def plain(
    fault, logits, target, shard, reduction="none", token_weight=None, return_predictions=False, ignore_index=-100
):
    start = shard.start
    loss = impls.vocab_parallel_cross_entropy(
        logits, target, group=shard.group, vocab_start=start, ignore_index=ignore_index
    )
    kept = target != ignore_index
    weight = torch.ones_like(loss) if token_weight is None or fault == "unweighted" else token_weight.to(loss)
    weighted = loss + (loss * (weight - 1)).detach() if fault == "weighs_only_the_value" else loss * weight
    count = {"divides_by_the_weights": (weight * kept).sum(), "drops_weight_0": (kept & (weight != 0)).sum()}
    loss = {"none": weighted, "sum": weighted.sum(), "mean": weighted.sum() / count.get(fault, kept.sum())}[reduction]
    if not return_predictions:
        return loss

    whole = F.pad(logits.detach().double(), (start, shard.total - shard.stop))
    torch.distributed.all_reduce(whole, group=shard.group)
    ids = whole.shape[-1] - 1 - whole.flip(-1).argmax(-1) if fault == "highest_of_a_tie" else whole.argmax(-1)
    if fault == "local_ids":
        ids = ids % logits.shape[-1]
    elif fault == "ids_in_the_inputs_dtype":
        ids = ids.to(logits.dtype).long()
    kept = {"predicts_by_minus_100": target != -100, "predicts_no_weight_0": kept & (weight != 0)}.get(fault, kept)
    return loss, ids if fault == "predicts_when_ignored" else ids.where(kept, -1)


CAUSES = {
    "unweighted": "leaves token_weight out",
    "weighs_only_the_value": "leaves token_weight out",
    "divides_by_the_weights": "divides by the sum of token_weight",
    "drops_weight_0": "whose weight is not 0",
    "highest_of_a_tie": "predicts the highest",
    "local_ids": "local class ids",
    "predicts_when_ignored": "not -1",
    "predicts_by_minus_100": "not -1",
    "predicts_no_weight_0": "got -1",
    "ids_in_the_inputs_dtype": "",
}
for _name in ("correct", *CAUSES):
    globals()[_name] = conformance.adapter(
        supports={"ignore_index", "token_weight", "return_predictions"}, reductions={"none", "mean", "sum"}, name=_name
    )(functools.partial(plain, _name))


def checked(name):
    k = "w2 and (token_weight or predictions)"
    return conformance.check(f"{__name__}:{name}", level="quick", world_sizes=[2], k=k, device="cpu")


def test_a_correct_loss_passes():
    report = checked("correct")
    assert report.ok, str(report)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "cause"), CAUSES.items(), ids=list(CAUSES))
def test_each_fault_fails_with_its_cause(fault, cause):
    report = checked(fault)
    assert {each.check for each in report.failures} & {"loss", "gradient"}
    assert cause in " ".join(str(report).split())


def undeclared(logits, target, token_weight=None, return_predictions=False):
    """Takes rows, and forgets the weights."""
    loss = F.cross_entropy(logits.float(), target, reduction="none")
    return (loss, logits.argmax(1).where(target != -100, -1)) if return_predictions else loss


@pytest.mark.slow
def test_a_plain_function_is_checked_for_both_by_its_keywords():
    report = conformance.check(f"{__name__}:undeclared", level="quick", k="token_weight or predictions", device="cpu")
    assert {"weight" in each.case for each in report.failures} == {True}
    assert any("predictions" in each.case and each.status == "passed" for each in report.results)
