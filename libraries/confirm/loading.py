"""Importing the libraries for the confirming scripts, around the parts of them that fail on a CPU or on Python 3.11."""

import importlib
import importlib.util
import os
import sys
import types
from typing import Any

import torch.distributed as dist

whole = importlib.import_module


def alone(name: str, **in_its_package: object) -> Any:
    """Import one file without its packages' ``__init__``."""
    parts = name.split(".")
    if parts[0] not in sys.modules:
        root = next(iter(importlib.util.find_spec(parts[0]).submodule_search_locations))
    else:
        root = next(iter(sys.modules[parts[0]].__path__))
    for depth in range(1, len(parts)):
        empty = types.ModuleType(".".join(parts[:depth]))
        empty.__path__ = [os.path.join(root, *parts[1:depth])]
        package = sys.modules.setdefault(empty.__name__, empty)
        if depth > 1:
            setattr(sys.modules[".".join(parts[: depth - 1])], parts[depth - 1], package)
    vars(package).update(in_its_package)
    return whole(name)


def stub(name: str, **names: object) -> None:
    sys.modules[name] = types.SimpleNamespace(**names)


def megatron_groups() -> None:
    """All ranks as one tensor-parallel group."""
    state = whole("megatron.core.parallel_state")
    if not state.model_parallel_is_initialized():
        state.initialize_model_parallel(dist.get_world_size())


def swift() -> Any:
    megatron_groups()
    return alone("swift.megatron.trainers.vocab_parallel_utils")


def skyrl() -> Any:
    return alone("skyrl.backends.skyrl_train.distributed.megatron.model_utils")


def rlinf() -> Any:
    megatron_groups()
    stub("rlinf.scheduler", Worker=object)
    return alone("rlinf.utils.distributed")


def openrlhf() -> Any:
    stub("deepspeed")
    return alone("openrlhf.models.loss")


def areal() -> Any:
    stub("areal.infra.platforms", is_npu_available=False)
    return alone("areal.utils.functional.vocab_parallel")


def modelopt() -> Any:
    megatron_groups()
    stub("modelopt.torch.distill.config", Criterion=object)
    stub("modelopt.torch.quantization.nn", TensorQuantizer=object)
    alone("modelopt.torch.distill.config", DistillationLossBalancer=object, DistillationModel=object)
    return alone("modelopt.torch.distill.plugins.megatron")


def megatron_distillation() -> Any:
    whole("megatron.core")
    stub("megatron.training.utils", print_rank_0=None, get_blend_and_blend_per_split=None)
    alone("megatron.training.utils", get_args=None)
    return alone("megatron.training.distillation.cached_logits_loss")
