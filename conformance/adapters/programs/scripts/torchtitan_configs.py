"""torchtitan's own debug configurations, for its ``--module``."""

import torch.distributed as dist
from torchtitan.models.llama3.config_registry import llama3_debugmodel
from torchtitan.models.qwen3.config_registry import qwen3_debugmodel, qwen3_moe_debug

__all__ = ["llama3_debugmodel", "qwen3_debugmodel", "qwen3_moe_debug"]

vars(dist).setdefault("set_timeout", dist.distributed_c10d._set_pg_timeout)  # its name from torch 2.14 on
