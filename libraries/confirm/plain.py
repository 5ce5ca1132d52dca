"""What the confirming scripts share: gloo ranks, and each library's cross-entropy called directly.

Nothing here uses the suite. Run a script as ``python SCRIPT LIBRARY`` where that library is installed. It prints
what the library gave and what is right, and exits 0 only if they differ, which confirms the fault.
"""

import contextlib
import datetime
import os
import sys
import tempfile
import types
from collections.abc import Callable
from typing import Any

os.environ.update(TRITON_INTERPRET="1", GLOO_SOCKET_IFNAME="lo")

import heads
import loading
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh, parallel

LIBRARY = sys.argv[1]
UNSHARDED = LIBRARY.startswith("trl") or LIBRARY in ("liger-linear", "liger-linear-jsd")


def confirm(experiment: Callable[[], tuple[Any, Any]], ranks: int = 2) -> None:
    """Run ``experiment`` on every rank. It returns what it got and what is right; the last rank reports."""
    ranks = 1 if UNSHARDED else ranks
    with tempfile.TemporaryDirectory() as folder:
        mp.start_processes(_rank, (ranks, folder, experiment), ranks, start_method="fork")


def _rank(rank: int, ranks: int, folder: str, experiment: Callable[[], tuple[Any, Any]]) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=120), ranks, rank)
    with parallel.loss_parallel() if LIBRARY == "loss_parallel" else contextlib.nullcontext():
        got, right = (_show(value) for value in experiment())
    if rank == ranks - 1:
        print(f"RESULT {got} || {right}", flush=True)
        sys.exit(got == right)


def _show(value: Any) -> str:
    if not torch.is_tensor(value):
        return str(value)
    numbers = ", ".join(f"{number + 0.0:.5g}" for number in value.flatten().tolist())
    return numbers if value.numel() == 1 else f"[{numbers}]"


def split(rows: list[list[float]], dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    """This rank's logits ``[1, tokens, width]``, and the whole ``[tokens, classes]`` in fp64."""
    whole = torch.tensor(rows, dtype=dtype)
    width = -(-whole.shape[1] // dist.get_world_size())
    part = whole[None, :, dist.get_rank() * width :][..., :width]
    return part.clone().requires_grad_(), whole.double().requires_grad_()


def right_gradient(whole: Tensor, target: list[int], reduction: str = "sum") -> Tensor:
    """This rank's part of the right gradient."""
    (gradient,) = torch.autograd.grad(F.cross_entropy(whole, torch.tensor(target), reduction=reduction), whole)
    return own_part(gradient)


def own_part(whole: Tensor) -> Tensor:
    return whole.chunk(dist.get_world_size(), -1)[dist.get_rank()]


def loss(
    logits: Tensor, target: Tensor | list[int], smoothing: float = 0.0, reduction: str = "sum", **more: Any
) -> Tensor:
    """The library's loss, summed or averaged over the tokens."""
    target, group = torch.tensor([target]) if isinstance(target, list) else target, dist.group.WORLD
    if LIBRARY == "loss_parallel":
        shape = torch.Size([logits.shape[1], more.pop("classes", logits.shape[2] * dist.get_world_size())])
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        whole = DTensor.from_local(logits[0], mesh, [Shard(1)], shape=shape, stride=(shape[1], 1))
        return F.cross_entropy(whole, target[0], reduction=reduction, **more).to_local()
    if LIBRARY == "torchtitan":
        mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("tp",))
        placed = DTensor.from_local(logits, mesh, [Shard(2)]), DTensor.from_local(target, mesh, [Replicate()])
        return loading.whole("torchtitan.components.loss").cross_entropy_loss(*placed).to_local()
    if LIBRARY == "colossalai":
        function = loading.whole("colossalai.shardformer.layer.loss").cross_entropy_1d
        return function(logits, target, process_group=group, dtype=logits.dtype, mode=reduction)
    if LIBRARY == "megatron":
        function = loading.whole("megatron.core.tensor_parallel.cross_entropy").vocab_parallel_cross_entropy
        losses = function(logits, target, smoothing, group)
    elif LIBRARY == "megatron-fused":
        losses = loading.whole("megatron.core.fusions.fused_cross_entropy").fused_vocab_parallel_cross_entropy(
            logits, target, group
        )
    elif LIBRARY == "deepspeed-vocab":
        loading.whole("deepspeed").init_distributed(auto_mpi_discovery=False)
        losses = loading.whole("deepspeed.sequence.cross_entropy").vocab_parallel_cross_entropy(
            logits, target, group, reduction="none"
        )
    elif LIBRARY == "fairscale":
        loading.whole("fairscale.nn.model_parallel").initialize_model_parallel(dist.get_world_size())
        losses = loading.whole("fairscale.nn.model_parallel.cross_entropy").vocab_parallel_cross_entropy(logits, target)
    elif LIBRARY == "nanotron":
        sys.modules["nanotron.parallel.tied_parameters"] = types.SimpleNamespace(get_tied_id_to_param=None)
        losses = loading.whole("nanotron.parallel.tensor_parallel.functional").sharded_cross_entropy(
            logits, target, group
        )
    elif LIBRARY == "optimum":
        sys.modules["optimum.fx.parallelization.core"] = types.SimpleNamespace(ParallelExecutionCtx=object)
        wrapper = loading.alone("optimum.fx.parallelization.parallel_layers.loss").sharded_cross_entropy_wrapper_fn(
            group
        )
        losses = wrapper(logits, target, ignore_index=-100, reduction="none")
    elif LIBRARY == "liger":
        function = loading.whole("liger_kernel.ops.vocab_parallel_cross_entropy").LigerVocabParallelCEFunction
        losses = function.apply(logits, target, group, -100, smoothing, "pytorch", "global")
    elif LIBRARY == "flash-attn":
        torch.cuda.device = contextlib.nullcontext
        _gather_flat()
        losses, _ = loading.alone("flash_attn.ops.triton.cross_entropy").cross_entropy_loss(
            logits[0], target[0], process_group=group
        )
    elif LIBRARY == "transformer-engine":
        sys.modules["transformer_engine.pytorch.jit"] = types.SimpleNamespace(no_torch_dynamo=lambda: lambda f: f)
        loading.alone("transformer_engine.common.triton.cross_entropy")
        loading.alone("transformer_engine.pytorch.triton.cross_entropy")
        # What parallel_cross_entropy calls, once it has seen that the logits are on a GPU.
        function = loading.alone("transformer_engine.pytorch.cross_entropy").CrossEntropyFunction
        losses = function.apply(logits, target, smoothing, False, group)
    elif LIBRARY == "swift":
        losses = -loading.swift().vocab_parallel_gather_logps(logits, target)
    elif LIBRARY in ("skyrl", "skyrl-packed"):
        losses = -_skyrl(logits, target)
    elif LIBRARY.startswith("trl-chunked"):
        losses = -heads.trl(logits, target)[0]
    elif LIBRARY == "liger-linear":
        losses = heads.liger(logits, target)
    elif LIBRARY == "liger-linear-tp":
        losses = heads.liger_sharded(*heads.one_token(logits), target[0])
    elif LIBRARY == "fla-linear":
        _gather_flat()
        losses = heads.fla(*heads.one_token(logits), target[0])
    elif LIBRARY.startswith("skyrl-support"):
        losses = -skyrl_support(logits, target).logprobs
    elif LIBRARY in ("rlinf", "rlinf-loss"):
        losses = -loading.rlinf().vocab_parallel_entropy_and_log_probs(logits, target, smoothing, LIBRARY == "rlinf")[1]
    elif LIBRARY == "fla":
        _gather_flat()
        function = loading.whole("fla.modules.fused_cross_entropy").cross_entropy_loss
        losses, _ = function(logits[0], target[0], smoothing, process_group=group)
    elif LIBRARY == "areal":
        losses = -loading.areal().gather_logprobs_entropy(logits, target, tp_group=group)[0]
    else:
        raise SystemExit(f"unknown library {LIBRARY!r}")
    return getattr(losses, reduction)()


def linear_loss(hidden: Tensor, weight: Tensor, target: list[int], **options: Any) -> Tensor:
    """Cut Cross-Entropy's. Give it fp16, since Triton's interpreter doesn't compute in bf16."""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    library, language = loading.whole("cut_cross_entropy"), loading.whole("triton.language")
    # The interpreter has no libdevice.
    library.tl_utils.tl_libdevice = types.SimpleNamespace(
        log1p=lambda x: language.log(1 + x), tanh=lambda x: 2 / (1 + language.exp(-2 * x)) - 1
    )
    options |= {"filter_eps": None} if LIBRARY.endswith("exact") else {}
    return library.linear_cross_entropy(hidden, weight, torch.tensor(target), **options)


def skyrl_support(logits: Tensor, target: Tensor, kept: list[int] | None = None) -> Any:
    """SkyRL's scores of one token, by the form that ``LIBRARY`` names."""
    if LIBRARY == "skyrl-support":
        return skyrl_scores(logits, target, kept)
    hidden, weight = heads.one_token(logits)
    return skyrl_scores(hidden, target[0], kept, weight)


def skyrl_scores(source: Tensor, target: Tensor, kept: list[int] | None = None, weight: Tensor | None = None) -> Any:
    """SkyRL's scores of logits, or of hidden states and a weight, over the ``kept`` classes or else over all."""
    width, rank = source.shape[-1] if weight is None else len(weight), dist.get_rank()
    support = torch.tensor(kept or range(width * dist.get_world_size()), dtype=torch.int32)
    return loading.alone("skyrl.backends.skyrl_train.utils.sample_support_replay").sample_support_scores(
        source,
        target,
        support.expand(*target.shape, len(support)),
        vocab_start_index=rank * width,
        vocab_end_index=(rank + 1) * width,
        tp_group=dist.group.WORLD,
        compute_entropy=True,
        entropy_requires_grad=True,
        lm_head_weight=weight,
    )


def _gather_flat() -> None:
    """Flatten the output of an all-gather. NCCL takes a stacked one, and gloo only a flat one."""
    gather = dist.all_gather_into_tensor

    def flat(output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup) -> None:
        gather(output_tensor.view(-1), input_tensor, group)

    dist.all_gather_into_tensor = flat


def _skyrl(logits: Tensor, target: Tensor) -> Tensor:
    """It shifts the labels, so it is given one more step."""
    logits, target, library = F.pad(logits, (0, 0, 0, 1)), F.pad(target, (1, 0)), loading.skyrl()
    rank, (_, steps, width) = dist.get_rank(), logits.shape
    shard = rank * width, (rank + 1) * width, dist.group.WORLD
    own_group = [dist.new_group([each]) for each in range(dist.get_world_size())][rank]
    if LIBRARY == "skyrl":
        return library.from_parallel_logits_to_logprobs(logits, target, *shard, cp_group=own_group)
    function = library.from_parallel_logits_to_logprobs_packed_sequences
    return function(logits, target, torch.tensor([0, steps]), steps, *shard, cp_group=own_group)
