"""The implementations that have a name. Listing them imports none of their libraries."""

from importlib import metadata

from conformance.engine.loading.names import Listed

ENTRY_POINTS = "conformance.adapters"
UP_TO_FP32 = ("fp32", "bf16", "fp16")  # for a library that computes in fp32 by design


def _ours(layout: str, stem: str, default: bool = True) -> list[Listed]:
    """Return the ``conformance list`` entries of one ``impls`` loss: automatic back end, torch, native and Triton."""
    target = f"{__name__}.ours:{stem.replace('-', '_')}"
    return [
        Listed(f"impls-{stem}", layout, target, strict=True, default=default),
        Listed(f"impls-{stem}-torch", layout, f"{target}_torch", strict=True),
        Listed(f"impls-{stem}-native", layout, f"{target}_native", strict=True),
        Listed(f"impls-{stem}-triton", layout, f"{target}_triton", "triton", "pip install triton", strict=True),
    ]


def _library(name: str, layout: str, module: str, distribution: str, install: str = "", **flags: bool) -> Listed:
    target = f"{__name__}.{module}:{name.replace('-', '_')}"
    return Listed(name, layout, target, distribution, f"pip install {install or distribution}", **flags)


BUILT_IN = [
    *_ours("vocab", "vocab"),
    *_ours("sequence", "sequence"),
    *_ours("mesh", "mesh"),
    *_ours("linear", "linear"),
    *_ours("linear", "ppo"),
    *_ours("vocab", "log-probs"),
    *_ours("linear", "linear-log-probs", default=False),
    *_ours("vocab", "entropy", default=False),
    *_ours("vocab", "module", default=False),
    *_ours("vocab", "distillation"),
    *_ours("vocab", "reverse-kl", default=False),
    *_ours("vocab", "jsd", default=False),
    *_ours("linear", "linear-distillation"),
    *_ours("vocab", "top-k"),
    *_ours("batch", "next-token"),
    *_ours("batch", "zigzag", default=False),
    *_ours("batch_linear", "linear-next-token"),
    *_ours("batch", "sequence-mean", default=False),
    *_ours("batch_linear", "linear-sequence-mean", default=False),
    *_ours("batch", "reduce-tokens", default=False),
    *_ours("batch", "reduce-sequences", default=False),
    *_ours("batch", "batch-distillation", default=False),
    *_ours("batch_linear", "linear-batch-distillation", default=False),
    *_ours("batch", "batch-top-k", default=False),
    Listed("impls-sharded", "vocab", f"{__name__}.ours:sharded", strict=True),
    Listed("impls-wrapper", "vocab", f"{__name__}.ours:wrapper", strict=True),
    Listed("impls-causal-lm", "batch", f"{__name__}.ours:causal_lm", strict=True),
    *(
        Listed(f"impls-step-{name}", "trainer", f"{__name__}.our_steps:{name.replace('-', '_')}")
        for name in ("ddp", "fused-ddp", "fsdp2", "fsdp2-tp-cp")
    ),
    _library("loss_parallel", "vocab", "loss_parallel", "torch"),
    _library("megatron", "vocab", "megatron", "megatron-core"),
    _library("megatron-fused", "vocab", "megatron", "megatron-core"),
    _library("deepspeed-sequence", "sequence", "deepspeed", "deepspeed"),
    _library("deepspeed-vocab", "vocab", "deepspeed", "deepspeed"),
    _library("optimum", "vocab", "optimum", "optimum"),
    _library("verl", "linear", "verl", "verl"),
    _library("torchtitan", "mesh", "torchtitan", "torchtitan"),
    _library("fairscale", "vocab", "fairscale", "fairscale"),
    _library("colossalai", "vocab", "colossalai", "colossalai"),
    _library("nanotron", "vocab", "nanotron", "nanotron"),
    _library("liger", "vocab", "liger", "liger-kernel"),
    _library("flash-attn", "vocab", "flash_attn", "flash-attn", "--no-build-isolation flash-attn"),
    # The package named apex on PyPI is another project.
    _library(
        "apex", "vocab", "apex", "apex", "--no-build-isolation git+https://github.com/NVIDIA/apex@16fadfe", untried=True
    ),
    _library(
        "transformer-engine", "vocab", "transformer_engine", "transformer-engine", "'transformer-engine[pytorch]'"
    ),
    _library("cut-cross-entropy", "linear", "cut_cross_entropy", "cut-cross-entropy"),
    _library("cut-cross-entropy-exact", "linear", "cut_cross_entropy", "cut-cross-entropy"),
    _library("modelopt", "vocab", "modelopt", "nvidia-modelopt", "nvidia-modelopt megatron-core"),
    _library("modelopt-reverse", "vocab", "modelopt", "nvidia-modelopt", "nvidia-modelopt megatron-core"),
    _library("modelopt-top-k", "vocab", "modelopt", "nvidia-modelopt", "nvidia-modelopt megatron-core"),
    _library("automodel", "vocab", "automodel", "nemo-automodel"),
    _library("megatron-top-k", "vocab", "megatron_top_k", "megatron-core"),
    _library("megatron-top-k-tail", "vocab", "megatron_top_k", "megatron-core"),
    _library("megatron-roll", "batch", "megatron_roll", "megatron-core"),
    _library("swift", "vocab", "swift", "ms-swift", "ms-swift megatron-core"),
    _library("swift-kl", "vocab", "swift", "ms-swift", "ms-swift megatron-core"),
    _library("verl-entropy", "vocab", "verl", "verl", "verl megatron-core"),
    _library("skyrl", "batch", "skyrl", "skyrl", "skyrl megatron-core"),
    _library("skyrl-packed", "batch", "skyrl", "skyrl", "skyrl megatron-core"),
    _library("skyrl-entropy", "vocab", "skyrl", "skyrl", "skyrl megatron-core"),
    _library("skyrl-soft", "vocab", "skyrl_soft", "skyrl"),
    _library("skyrl-soft-top-k", "vocab", "skyrl_soft", "skyrl"),
    _library("areal", "vocab", "areal", "areal"),
    _library("transformers", "batch", "transformers", "transformers"),
    _library("megatron-mtp", "batch", "megatron_mtp", "megatron-core"),
    _library("skyrl-support", "vocab", "skyrl_support", "skyrl"),
    _library("skyrl-support-linear", "linear", "skyrl_support", "skyrl"),
    _library("verl-token-mean", "batch", "verl_means", "verl"),
    _library("verl-sequence-mean", "batch", "verl_means", "verl"),
    _library("openrlhf-token-mean", "batch", "openrlhf", "openrlhf"),
    _library("openrlhf-sequence-mean", "batch", "openrlhf", "openrlhf"),
    _library("openrlhf-lm", "batch", "openrlhf", "openrlhf"),
    _library("veomni", "batch", "veomni", "veomni"),
    _library("rlinf", "vocab", "rlinf", "rlinf", "rlinf megatron-core"),
    _library("rlinf-loss", "vocab", "rlinf", "rlinf", "rlinf megatron-core"),
    _library("trl-selective", "vocab", "trl", "trl"),
    _library("trl-jsd", "vocab", "trl", "trl"),
    _library("trl-chunked", "linear", "trl_chunked", "trl"),
    _library("trl-chunked-support", "linear", "trl_chunked", "trl"),
    _library("trl-chunked-kl", "linear", "trl_chunked", "trl"),
    _library("trl-chunked-reverse", "linear", "trl_chunked", "trl"),
    _library("trl-chunked-jsd", "linear", "trl_chunked", "trl"),
    _library("liger-linear-tp", "linear", "liger_linear", "liger-kernel"),
    _library("liger-linear", "linear", "liger_linear", "liger-kernel"),
    _library("liger-linear-jsd", "linear", "liger_linear", "liger-kernel"),
    _library("fla", "vocab", "fla", "fla-core"),
    _library("fla-linear", "linear", "fla", "fla-core"),
    _library("unsloth", "batch_linear", "unsloth", "unsloth-zoo"),
    *(
        Listed(
            name, "trainer", f"{__name__}.trainers.{library}:{name.replace('-', '_')}", library, f"pip install {pip}"
        )
        for library, pip, trainers in (
            ("transformers", "transformers accelerate", "hf-trainer hf-trainer-fsdp2"),
            ("transformers", "transformers accelerate", "hf-trainer-local-count hf-trainer-moe"),
            ("trl", "trl", "trl-sft trl-sft-moe trl-dpo trl-grpo trl-grpo-grpo trl-grpo-dr-grpo trl-grpo-bnpo"),
            ("accelerate", "accelerate", "accelerate accelerate-token-count"),
            ("lightning", "lightning", "lightning"),
            ("deepspeed", "deepspeed", "deepspeed-zero1 deepspeed-zero2 deepspeed-zero3"),
            ("deepspeed", "deepspeed transformers", "deepspeed-ulysses-zero2 deepspeed-ulysses-zero3"),
        )
        for name in trainers.split()
    ),
]


def listed() -> list[Listed]:
    """Return every implementation that can be checked by name: the built-in ones, then other packages' entry points.

    An entry point cannot replace a built-in name.
    """
    entries = {entry.name: entry for entry in BUILT_IN}
    for point in metadata.entry_points(group=ENTRY_POINTS):
        target, _, extras = point.value.partition("[")
        layout = extras.strip("] ") or "?"
        distribution = point.dist.name if point.dist else point.name
        entries.setdefault(point.name, Listed(point.name, layout, target.strip(), distribution, foreign=True))
    return list(entries.values())
