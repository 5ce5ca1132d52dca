"""If ignore_index is a class, an ignored token still gets the gradient of its target."""

import loading
import plain
import torch
import torch.distributed as dist
import torch.nn.functional as F


def experiment() -> tuple[object, object]:
    logits, whole = plain.split([[0, 1], [2, 0]])
    target, function = torch.tensor([0, 1]), loading.whole("colossalai.shardformer.layer.loss").cross_entropy_1d
    options = {"ignore_index": 1, "process_group": dist.group.WORLD, "dtype": logits.dtype, "mode": "sum"}
    function(logits, target[None], **options).backward()
    (right,) = torch.autograd.grad(F.cross_entropy(whole, target, ignore_index=1, reduction="sum"), whole)
    return logits.grad, plain.own_part(right)


plain.confirm(experiment)
