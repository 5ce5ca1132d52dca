"""Axolotl's trainer gives a token more weight when its rank has fewer."""

import os
import sys
from pathlib import Path

os.environ.update(AXOLOTL_DO_NOT_TRACK="1", ACCELERATE_USE_CPU="true", HF_HUB_OFFLINE="1")
sys.path.append(str(Path(__file__).parent.parent / "confirm_trainers"))

from axolotl.cli.config import load_cfg
from axolotl.utils.dict import DictDefault
from axolotl.utils.trainer import setup_trainer
from datasets import Dataset
from plain_step import IDS, LABELS, confirm, llama, row_losses, weights_of
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

SETTINGS = {"optimizer": "sgd", "learning_rate": 1.0, "lr_scheduler": "constant", "warmup_steps": 0, "max_steps": 1}
SETTINGS |= {"micro_batch_size": 1, "gradient_accumulation_steps": 1, "max_grad_norm": 1e9, "save_strategy": "no"}
SETTINGS |= {"bf16": False, "fp16": False, "datasets": [{"path": "unused", "type": "alpaca"}]}


def experiment() -> tuple[list[float], list[float]]:
    model, folder = llama(), f"model-{os.environ['RANK']}"
    model.config.save_pretrained(folder)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"<pad>": 0})), pad_token="<pad>")
    rows = Dataset.from_dict({"input_ids": IDS, "labels": LABELS})
    trainer = setup_trainer(load_cfg(DictDefault(SETTINGS, base_model=folder)), rows, None, model, tokenizer, None, 1)
    return weights_of(row_losses, model, trainer.train), [1 / 8, 1 / 8]


confirm(experiment, ranks=2)
