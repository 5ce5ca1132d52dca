"""What Megatron's ``pretrain`` asks of its user: data, and a forward step. The rows have uneven counts of labels."""

import functools
import typing
from collections.abc import Iterator
from typing import Any

import torch
import typing_extensions
from torch import Tensor

vars(typing).setdefault("override", typing_extensions.override)  # all that Megatron needs of Python 3.12

from megatron.core.datasets import utils  # noqa: E402
from megatron.core.enums import ModelType  # noqa: E402
from megatron.training import argument_utils, get_args, pretrain  # noqa: E402
from megatron.training.arguments import parse_and_validate_args  # noqa: E402


class Rows(torch.utils.data.Dataset[dict[str, Tensor]]):
    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        length, generator = get_args().seq_length, torch.Generator().manual_seed(index)
        tokens, positions = torch.randint(256, (length + 1,), generator=generator), torch.arange(length)
        counts = positions >= torch.randint(length, (), generator=generator)
        return {"tokens": tokens[:-1], "labels": tokens[1:], "loss_mask": counts.float(), "positions": positions}


def datasets(counts: list[int], vp_stage: int | None = None) -> tuple[Rows, None, None]:
    return Rows(counts[0]), None, None


def summed(mask: Tensor, losses: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Return the sum and the count, and leave it to Megatron to divide them."""
    total, count = (losses.float() * mask).sum(), mask.sum().int()
    return total, count, {"lm loss": torch.stack([total.detach(), count])}


def forward_step(batches: Iterator[dict[str, Tensor]], model: Any) -> tuple[Tensor, Any]:
    batch = {key: value.cuda() for key, value in next(batches).items()}
    output = model(batch["tokens"], batch["positions"], None, labels=batch["labels"])
    return output, functools.partial(summed, batch["loss_mask"])


if __name__ == "__main__":
    utils.compile_helpers = lambda: None  # the wheel has them built, and lacks the Makefile that this would run
    vars(datasets)["is_distributed"] = True  # each rank loads its own rows
    arguments = parse_and_validate_args()
    config = argument_utils.pretrain_cfg_container_from_args(arguments, argument_utils.gpt_config_from_args(arguments))
    pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step)
