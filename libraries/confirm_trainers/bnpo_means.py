"""GRPO's loss type "bnpo" gives a token more weight when its micro-batch has fewer."""

from typing import Any

from datasets import Dataset
from plain_step import IDS, arguments, confirm, llama, row_losses, weights_of
from tokenizers import Tokenizer, models
from torch import Tensor, nn
from transformers import PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer


def rollout(prompts: list[str], trainer: Any) -> dict[str, Any]:
    first, second = IDS.tolist()
    return {"prompt_ids": [first[:7], second[:1]], "completion_ids": [first[7:], second[1:]], "logprobs": None}


def reward(**_: Any) -> list[float]:
    return [1.0, -1.0]


def terms(model: nn.Module) -> list[Tensor]:
    return [advantage * loss for advantage, loss in zip(reward(), row_losses(model), strict=True)]


def experiment() -> tuple[list[float], list[float]]:
    model, words = llama(), Tokenizer(models.WordLevel({str(each): each for each in range(32)}, "0"))
    config = GRPOConfig(**arguments(micro_batches=2), loss_type="bnpo", num_generations=2, scale_rewards="none")
    data = {
        "train_dataset": Dataset.from_list([{"prompt": "3"}]),
        "processing_class": PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0", pad_token="0"),
    }

    def step() -> None:
        GRPOTrainer(model, reward, args=config, rollout_func=rollout, **data).train()

    return weights_of(terms, model, step), [1 / 8, 1 / 8]


confirm(experiment, ranks=1)
