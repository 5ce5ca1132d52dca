"""torchtitan's own debug configurations with fewer layers, for its ``--module``."""

from typing import Any

import torch.distributed as dist

vars(dist).setdefault("set_timeout", dist.distributed_c10d._set_pg_timeout)  # its name from torch 2.14 on


def llama() -> Any:
    from torchtitan.models.llama3.config_registry import llama3_debugmodel

    return _shortened(llama3_debugmodel(), 4)


def tied() -> Any:
    from torchtitan.models.qwen3.config_registry import qwen3_debugmodel

    return _shortened(qwen3_debugmodel(), 1)


def experts() -> Any:
    from torchtitan.models.deepseek_v3.config_registry import deepseek_v3_debugmodel

    return _shortened(deepseek_v3_debugmodel(), 2)


def _shortened(config: Any, layers: int) -> Any:
    del config.model_spec.model.layers[layers:]
    return config
