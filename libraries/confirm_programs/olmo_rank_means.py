"""OLMo-core's train module gives a token more weight when its rank has fewer."""

import copy
from unittest.mock import Mock

import torch.distributed as dist
from olmo_core.nn.transformer import TransformerConfig
from olmo_core.optim import AdamWConfig
from olmo_core.train.train_module import TransformerDataParallelConfig, TransformerTrainModuleConfig
from plain_program import IDS, LABELS, confirm, row_losses, weights_of


def experiment() -> tuple[list[float], list[float]]:
    model, own = TransformerConfig.olmo2_1M(vocab_size=32).build(), [dist.get_rank()]
    config = TransformerTrainModuleConfig(8, 8, AdamWConfig(), dp_config=TransformerDataParallelConfig("ddp"))
    module = config.build(copy.deepcopy(model))
    module._trainer = Mock()  # which only takes the metrics
    model.load_state_dict(module.model.state_dict())

    def step() -> None:
        """Apply the train module's gradient by hand, since OLMo-core has no SGD."""
        module.train_batch({"input_ids": IDS[own], "label_mask": LABELS[own] != -100})
        for ours, theirs in zip(model.parameters(), module.model.parameters(), strict=True):
            ours.data -= theirs.grad

    return weights_of(row_losses, model, step), [1 / 8, 1 / 8]


confirm(experiment, ranks=2)
