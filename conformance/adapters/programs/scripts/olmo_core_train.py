"""A script on OLMo-core's Trainer, as its examples have it. Arguments such as ``train_module.optim.lr=0.1``
override its settings."""

import sys
from dataclasses import dataclass

from olmo_core.config import Config
from olmo_core.data import NumpyDataLoaderConfig, NumpyFSLDatasetConfig, TokenizerConfig
from olmo_core.nn.transformer import TransformerConfig
from olmo_core.optim import AdamWConfig
from olmo_core.train import TrainerConfig, prepare_training_environment, teardown_training_environment
from olmo_core.train.train_module import TransformerTrainModuleConfig

VOCABULARY, LENGTH = 256, 32


@dataclass
class Experiment(Config):  # type: ignore[misc]
    model: TransformerConfig
    dataset: NumpyFSLDatasetConfig
    data_loader: NumpyDataLoaderConfig
    train_module: TransformerTrainModuleConfig
    trainer: TrainerConfig


def main() -> None:
    tokenizer = TokenizerConfig(vocab_size=VOCABULARY, pad_token_id=0, eos_token_id=2)
    config = Experiment(
        TransformerConfig.olmo2_1M(VOCABULARY),
        NumpyFSLDatasetConfig(tokenizer=tokenizer, sequence_length=LENGTH, work_dir="cache"),
        NumpyDataLoaderConfig(global_batch_size=LENGTH, seed=0),
        TransformerTrainModuleConfig(LENGTH, LENGTH, AdamWConfig(), max_grad_norm=1.0),
        TrainerConfig(save_folder="out", no_checkpoints=True),
    ).merge(sys.argv[1:])
    train_module = config.train_module.build(config.model.build(init_device="meta"))
    data_loader = config.data_loader.build(config.dataset.build(), dp_process_group=train_module.dp_process_group)
    config.trainer.build(train_module, data_loader).fit()


if __name__ == "__main__":
    prepare_training_environment(seed=0)
    main()
    teardown_training_environment()
