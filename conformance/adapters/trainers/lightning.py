"""Lightning's ``Trainer``, with ``accumulate_grad_batches`` and DDP."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from conformance.adapters.trainers import batches
from conformance.adapters.trainers.batches import Batch
from conformance.core.declaration import Shard
from conformance.training.declared.declaration import trainer


@trainer(
    supports={"accumulation"},
    imports="lightning",
    note="training_step returns each micro-batch's mean loss; the ranks are taken as if torchrun had started them",
)
def lightning(model: nn.Module, batch: Batch, shard: Shard, micro_batches: int = 1) -> Tensor:
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    losses = []

    class Module(LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, part: Batch) -> Tensor:
            loss = batches.next_token_loss(self.model(part["input_ids"]), part["labels"])
            losses.append(loss.detach())
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters())

    class OneRankOnEachNode(TorchElasticEnvironment):  # type: ignore[misc]
        """Makes each rank a node, so that it can use any GPU. Within a node, Lightning gives the i-th rank GPU i."""

        def local_rank(self) -> int:
            return 0

        def node_rank(self) -> int:
            return shard.rank

    rows: Any = batches.own_rows(batch, shard)
    Trainer(
        accelerator=shard.device.type,
        devices=[shard.device.index] if shard.device.type == "cuda" else 1,
        num_nodes=shard.world_size,
        strategy="ddp",
        plugins=OneRankOnEachNode(),
        accumulate_grad_batches=micro_batches,
        max_steps=1,
        use_distributed_sampler=False,
        barebones=True,  # no logs, checkpoints or progress bar
    ).fit(Module(), DataLoader(rows, len(rows) // micro_batches))
    return batches.mean_over_ranks(torch.stack(losses).mean(), shard)
