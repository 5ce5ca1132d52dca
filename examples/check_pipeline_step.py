"""Two training steps under torch's 1F1B pipeline schedule, with data parallelism and gradient clipping.

conformance check examples/check_pipeline_step.py --level quick
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import conformance


def build(vocab_size: int) -> nn.Module:
    blocks = [nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU()) for _ in range(2)]
    return nn.Sequential(nn.Embedding(vocab_size, 16), *blocks, nn.Linear(16, vocab_size))


@conformance.trainer(mesh_dims={"pp", "dp"}, world_sizes={1, 2, 4}, model=build, max_norm=1.0)
def pipeline_step(model: nn.Sequential, batch: dict[str, Tensor], shard: conformance.Shard) -> None:
    assert shard.mesh is not None
    pp, dp = shard.mesh["pp"], shard.mesh["dp"]
    index, size = pp.get_local_rank(), len(model) // pp.size()
    part = model[index * size : (index + 1) * size]
    trained = [each for each in part.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(part.parameters())

    targets = F.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    count = (targets != -100).sum()
    ids, targets = (each.chunk(dp.size())[dp.get_local_rank()] for each in (batch["input_ids"], targets))

    def loss(logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") / count

    stage = PipelineStage(part, index, pp.size(), shard.device, group=pp.get_group())
    schedule = Schedule1F1B(stage, 2 * pp.size(), loss_fn=loss, scale_grads=False)  # the count is the global one
    for _ in range(2):
        optimizer.zero_grad()
        schedule.step(*[ids] if stage.is_first else [], target=targets if stage.is_last else None)
        gradients = [each.grad for each in trained if each.grad is not None]
        for gradient in gradients:
            dist.all_reduce(gradient, group=dp.get_group())
        square = nn.utils.get_total_norm(gradients).to(shard.device) ** 2
        dist.all_reduce(square, group=pp.get_group())  # one norm over all stages
        nn.utils.clip_grads_with_norm_(trained, 1.0, square.sqrt())
        optimizer.step()
