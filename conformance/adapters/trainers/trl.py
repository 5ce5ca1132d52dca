"""The ``SFTTrainer``, ``DPOTrainer`` and ``GRPOTrainer`` of trl."""

import copy
from typing import Any

import torch

from conformance.adapters.trainers import batches, tiny_models
from conformance.adapters.trainers.batches import IGNORED, Batch
from conformance.adapters.trainers.transformers import DEFAULTS, MOE_NOTE, NOTE, one_step, train_in_order
from conformance.core.declaration import Shard
from conformance.training.declared.declaration import Trainer, trainer

_NOTE = f"{NOTE}; bf16 is off; on a CPU, trl's chunked log-probs run in torch and not in Triton"
_SFT_NOTE = f"{_NOTE}; max_length is None, so that rows with no label are kept"
_SHARED: dict[str, Any] = DEFAULTS | {"env": tiny_models.OFFLINE | {"TRL_EXPERIMENTAL_SILENCE": "1"}}


@trainer(model=tiny_models.llama, imports="trl.trainer.sft_trainer", note=_SFT_NOTE, **_SHARED)
def trl_sft(model: Any, batch: Batch, shard: Shard, micro_batches: int = 1) -> float:
    from trl import SFTConfig, SFTTrainer

    rows = [
        {key: row[key][row["attention_mask"] == 1].tolist() for key in ("input_ids", "labels")}
        for row in batches.in_turn(batches.rows(batch), shard.world_size, micro_batches)
    ]
    with one_step(len(rows), shard, micro_batches) as settings:
        arguments = SFTConfig(**settings, bf16=False, max_length=None)
        return train_in_order(SFTTrainer(model, args=arguments, **_data(model, rows)))


@trainer(
    model=tiny_models.mixtral,
    batch=batches.repeated_pair,
    reference="self",
    imports="trl.trainer.sft_trainer",
    note=f"{_SFT_NOTE}; {MOE_NOTE}",
    **_SHARED,
)
def trl_sft_moe(model: Any, batch: Batch, shard: Shard, micro_batches: int = 1) -> float:
    return trl_sft(model, batch, shard, micro_batches)


@trainer(model=tiny_models.llama, reference="self", imports="trl.trainer.dpo_trainer", note=_NOTE, **_SHARED)
def trl_dpo(model: Any, batch: Batch, shard: Shard, micro_batches: int = 1) -> float:
    from trl import DPOConfig, DPOTrainer

    texts = [
        dict(zip(("prompt", "chosen", "rejected"), map(tiny_models.text, each), strict=True)) for each in _pairs(batch)
    ]
    frozen = copy.deepcopy(model)
    with torch.no_grad():
        frozen.lm_head.weight.mul_(0.5)  # against an equal model, every pair would have the same loss
    with one_step(len(texts), shard, micro_batches) as settings:
        data = _data(model, batches.in_turn(texts, shard.world_size, micro_batches))
        return train_in_order(DPOTrainer(model, frozen, args=DPOConfig(**settings, bf16=False), **data))


def _grpo(name: str, **options: Any) -> Trainer:
    """Return a trainer that runs one step of trl's ``GRPOTrainer``, with ``options`` passed to ``GRPOConfig``.

    Each pair of the batch's rows becomes one prompt with two fixed completions.
    """

    @trainer(
        model=tiny_models.llama,
        reference="self",
        imports="trl.trainer.grpo_trainer",
        note=f"{_NOTE}; a rollout_func gives fixed completions in place of sampling",
        name=name,
        **_SHARED,
    )
    def step(model: Any, batch: Batch, shard: Shard, micro_batches: int = 1) -> float:
        from trl import GRPOConfig, GRPOTrainer

        pairs, rewards = _pairs(batch), batch["advantages"].view(-1, 2).tolist()

        def rollout(prompts: list[str], _: Any) -> dict[str, Any]:
            """Return fixed completions and their rewards, in place of sampling.

            Each prompt is the index of a pair of rows, and appears twice: once for each row's completion. An empty
            completion becomes one masked token.
            """
            picks = [(int(prompt), index % 2) for index, prompt in enumerate(prompts)]
            completions = [pairs[pair][1 + side] for pair, side in picks]
            return {
                "prompt_ids": [pairs[pair][0] for pair, _ in picks],
                "completion_ids": [each or [0] for each in completions],
                "env_mask": [[1] * len(each) or [0] for each in completions],
                "logprobs": None,
                "score": [rewards[pair][side] for pair, side in picks],
            }

        def reward(score: list[float], **_: Any) -> list[float]:
            return score

        rows, positions = batch["labels"].shape
        with one_step(rows, shard, micro_batches) as settings:
            settings |= {"num_generations": 2, "max_completion_length": positions, "shuffle_dataset": False}
            arguments = GRPOConfig(**settings, bf16=False, **options)
            data = _data(model, [{"prompt": str(pair)} for pair in range(len(pairs))])
            return GRPOTrainer(model, reward, args=arguments, rollout_func=rollout, **data).train().training_loss

    return step


trl_grpo = _grpo("trl_grpo")  # the default loss type, which is "dapo" in trl 1.20
trl_grpo_grpo = _grpo("trl_grpo_grpo", loss_type="grpo")
trl_grpo_dr_grpo = _grpo("trl_grpo_dr_grpo", loss_type="dr_grpo")
trl_grpo_bnpo = _grpo("trl_grpo_bnpo", loss_type="bnpo")


def _pairs(batch: Batch) -> list[tuple[list[int], list[int], list[int]]]:
    """Return a prompt and two completions for each pair of rows. A completion is a row's labels, and may be empty."""
    completions = [labels[labels != IGNORED].tolist() for labels in batch["labels"][:, 1:]]
    lengths = (batch["labels"][::2, 1:] != IGNORED).int().argmax(1) + 1  # up to the first row's first label
    prompts = [ids[:length].tolist() for ids, length in zip(batch["input_ids"][::2], lengths, strict=True)]
    return list(zip(prompts, completions[::2], completions[1::2], strict=True))


def _data(model: Any, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the ``train_dataset`` and ``processing_class`` keywords of a trl trainer for these rows."""
    from datasets import Dataset

    return {
        "train_dataset": Dataset.from_list(rows),
        "processing_class": tiny_models.tokenizer(model.config.vocab_size),
    }
