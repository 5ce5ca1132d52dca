"""What the scripts that confirm a trainer's fault share. Nothing here uses the suite.

Run a script as ``python SCRIPT NAME`` where that trainer is installed. It takes one step of SGD with a learning rate of
1, so that the weights change by the gradient. It then prints the weight that each term of the loss had in that step,
and the right weights, and exits 0 only if they differ, which confirms the fault.
"""

import copy
import datetime
import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any

os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import Tensor, nn

NAME = sys.argv[1]
SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.1, "use_cache": False}
# Two rows, with one label and with seven.
IDS = torch.arange(3, 19).view(2, 8)
LABELS = IDS.masked_fill(torch.arange(8) < torch.tensor([[7], [1]]), -100)
ROWS = [{"input_ids": ids, "labels": labels} for ids, labels in zip(IDS, LABELS, strict=True)]

Experiment = Callable[[], tuple[list[float], list[float]]]


def confirm(experiment: Experiment, ranks: int) -> None:
    """Run ``experiment`` on every rank. It returns what it got and what is right; rank 0 reports."""
    with tempfile.TemporaryDirectory() as folder:
        mp.start_processes(_rank, (ranks, folder, experiment), ranks, start_method="fork")


def _rank(rank: int, ranks: int, folder: str, experiment: Experiment) -> None:
    os.chdir(folder)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=120), ranks, rank)
    got, right = (f"[{', '.join(f'{each:.3g}' for each in values)}]" for values in experiment())
    dist.barrier()
    if rank == 0:
        print(f"RESULT {got} || {right}", flush=True)
        sys.exit(got == right)


def llama() -> nn.Module:
    import transformers  # which not every framework brings

    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


def arguments(micro_batches: int) -> dict[str, Any]:
    """Return the training arguments for one step of SGD, with one row in each micro-batch."""
    settings = {"max_steps": 1, "per_device_train_batch_size": 1, "gradient_accumulation_steps": micro_batches}
    settings |= {"optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant", "max_grad_norm": 0.0}
    return settings | {"output_dir": ".", "use_cpu": True, "bf16": False, "save_strategy": "no", "report_to": []}


def row_losses(model: nn.Module) -> list[Tensor]:
    """Return the sum of each row's token losses."""
    logits = model(IDS).logits[:, :-1]
    return list(F.cross_entropy(logits.transpose(1, 2), LABELS[:, 1:], reduction="none").sum(1))


def weights_of(terms: Callable[[nn.Module], list[Tensor]], model: nn.Module, step: Callable[[], object]) -> list[float]:
    """Run ``step`` on the model, and return the weights with which the gradients of ``terms`` add up to its update."""
    before = copy.deepcopy(model)
    parameters = list(before.parameters())
    gradients = [
        torch.autograd.grad(each, parameters, retain_graph=True, materialize_grads=True) for each in terms(before)
    ]
    basis = torch.stack([_flat(each) for each in gradients], 1)
    step()
    update = _flat(parameters) - _flat(model.parameters())
    weights = torch.linalg.lstsq(basis, update[:, None]).solution[:, 0]
    assert (basis @ weights - update).norm() < 1e-4 * update.norm(), "the update is no weighted sum of these terms"
    return weights.tolist()


def _flat(tensors: Any) -> Tensor:
    return torch.cat([each.detach().flatten() for each in tensors]).double()
