"""On several ranks, LitGPT's LoRA runs each block again for the backward with other dropout masks.

Prints the relative error of the adapters' gradient, and the error without the checkpointing that it always has.
"""

import copy

import torch
from litgpt.finetune.lora import parallelize_fn
from litgpt.lora import GPT, Config, mark_only_lora_as_trainable
from litgpt.utils import chunked_cross_entropy
from plain_program import IDS, confirm
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

ADAPTERS = {"lora_r": 8, "lora_alpha": 16, "lora_dropout": 0.05, "lora_query": True, "lora_value": True}  # its defaults


def gradient(model: nn.Module) -> Tensor:
    torch.manual_seed(1)
    chunked_cross_entropy(model(IDS)[:, :-1], IDS[:, 1:]).backward()
    gradients = [each.grad for each in model.parameters() if each.requires_grad]
    return torch.cat([(each.full_tensor() if isinstance(each, DTensor) else each).flatten() for each in gradients])


def experiment() -> tuple[list[float], list[float]]:
    torch.manual_seed(0)
    model = GPT(Config(block_size=8, padded_vocab_size=32, n_layer=2, n_head=2, n_embd=64, **ADAPTERS))
    mark_only_lora_as_trainable(model)
    mesh, right = init_device_mesh("cpu", (2,), mesh_dim_names=("data_parallel",)), gradient(copy.deepcopy(model))

    def error(**options: bool) -> float:
        got = gradient(parallelize_fn(copy.deepcopy(model), mesh, **options))
        return round(((got - right).norm() / right.norm()).item(), 4)

    return [error()], [error(activation_checkpointing=False)]


confirm(experiment, ranks=2)
