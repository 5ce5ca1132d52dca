"""The losses and trainers that ``conformance check NAME`` knows. Listing them imports none of their libraries."""

from importlib import metadata

from conformance.engine.loading.names import Listed

ENTRY_POINTS = "conformance.adapters"
UP_TO_FP32 = ("fp32", "bf16", "fp16")  # for a library that computes in fp32 by design
_DISTRIBUTIONS = {  # of the libraries that pip knows by another name than their module here
    "automodel": "nemo-automodel",
    "fla": "fla-core",
    "liger": "liger-kernel",
    "loss_parallel": "torch",
    "megatron": "megatron-core",
    "modelopt": "nvidia-modelopt",
    "olmo_core": "ai2-olmo-core",
    "swift": "ms-swift",
    "unsloth": "unsloth-zoo",
}


def _ours(layout: str, stem: str, default: bool = True) -> list[Listed]:
    """Return the ``conformance list`` entries of one ``impls`` loss: automatic back end, torch, native and Triton."""
    target = f"{__name__}.ours:{stem.replace('-', '_')}"
    return [
        Listed(f"impls-{stem}", layout, target, strict=True, default=default),
        Listed(f"impls-{stem}-torch", layout, f"{target}_torch", strict=True),
        Listed(f"impls-{stem}-native", layout, f"{target}_native", strict=True),
        Listed(f"impls-{stem}-triton", layout, f"{target}_triton", "triton", "pip install triton", strict=True),
    ]


def _library(library: str, layout: str, names: str, install: str = "", untried: bool = False) -> list[Listed]:
    """Return the ``conformance list`` entries for the space-separated ``names`` of adapters in the module ``library``.

    ``install`` is what follows ``pip install``, if that is more than the library's distribution.
    """
    module = f"{__name__}.{layout}s.{library}" if layout in ("trainer", "program") else f"{__name__}.{library}"
    distribution = _DISTRIBUTIONS.get(library, library.replace("_", "-"))
    command = f"pip install {install or distribution}"
    return [
        Listed(name, layout, f"{module}:{name.replace('-', '_')}", distribution, command, untried=untried)
        for name in names.split()
    ]


BUILT_IN = [
    *_ours("vocab", "vocab"),
    *_ours("sequence", "sequence"),
    *_ours("mesh", "mesh"),
    *_ours("linear", "linear"),
    *_ours("linear", "linear-recompute", default=False),
    *_ours("linear", "linear-chunked", default=False),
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
    *_library("loss_parallel", "vocab", "loss_parallel"),
    *_library("megatron", "vocab", "megatron megatron-fused"),
    *_library("deepspeed", "sequence", "deepspeed-sequence"),
    *_library("deepspeed", "vocab", "deepspeed-vocab"),
    *_library("optimum", "vocab", "optimum"),
    *_library("verl", "linear", "verl"),
    *_library("torchtitan", "mesh", "torchtitan"),
    *_library("fairscale", "vocab", "fairscale"),
    *_library("colossalai", "vocab", "colossalai"),
    *_library("nanotron", "vocab", "nanotron"),
    *_library("liger", "vocab", "liger"),
    *_library("flash_attn", "vocab", "flash-attn", install="--no-build-isolation flash-attn"),
    # The package named apex on PyPI is another project.
    *_library(
        "apex", "vocab", "apex", install="--no-build-isolation git+https://github.com/NVIDIA/apex@16fadfe", untried=True
    ),
    *_library("transformer_engine", "vocab", "transformer-engine", install="'transformer-engine[pytorch]'"),
    *_library("cut_cross_entropy", "linear", "cut-cross-entropy cut-cross-entropy-exact"),
    *_library("modelopt", "vocab", "modelopt modelopt-reverse modelopt-top-k", install="nvidia-modelopt megatron-core"),
    *_library("automodel", "vocab", "automodel"),
    *_library("megatron", "vocab", "megatron-top-k megatron-top-k-tail"),
    *_library("megatron", "batch", "megatron-roll"),
    *_library("swift", "vocab", "swift swift-kl", install="ms-swift megatron-core"),
    *_library("verl", "vocab", "verl-entropy", install="verl megatron-core"),
    *_library("skyrl", "batch", "skyrl skyrl-packed", install="skyrl megatron-core"),
    *_library("skyrl", "vocab", "skyrl-entropy", install="skyrl megatron-core"),
    *_library("skyrl", "vocab", "skyrl-soft skyrl-soft-top-k"),
    *_library("areal", "vocab", "areal"),
    *_library("transformers", "batch", "transformers"),
    *_library("megatron", "batch", "megatron-mtp"),
    *_library("skyrl", "vocab", "skyrl-support"),
    *_library("skyrl", "linear", "skyrl-support-linear"),
    *_library("verl", "batch", "verl-token-mean verl-sequence-mean"),
    *_library("openrlhf", "batch", "openrlhf-token-mean openrlhf-sequence-mean openrlhf-lm"),
    *_library("veomni", "batch", "veomni"),
    *_library("rlinf", "vocab", "rlinf rlinf-loss", install="rlinf megatron-core"),
    *_library("trl", "vocab", "trl-selective trl-jsd"),
    *_library("trl", "linear", "trl-chunked trl-chunked-support trl-chunked-kl trl-chunked-reverse trl-chunked-jsd"),
    *_library("liger", "linear", "liger-linear-tp liger-linear liger-linear-jsd"),
    *_library("fla", "vocab", "fla"),
    *_library("fla", "linear", "fla-linear"),
    *_library("unsloth", "batch_linear", "unsloth"),
    *_library("transformers", "trainer", "hf-trainer hf-trainer-fsdp2", install="transformers accelerate"),
    *_library("transformers", "trainer", "hf-trainer-local-count hf-trainer-moe", install="transformers accelerate"),
    *_library("trl", "trainer", "trl-sft trl-sft-moe trl-dpo trl-grpo trl-grpo-grpo trl-grpo-dr-grpo trl-grpo-bnpo"),
    *_library("accelerate", "trainer", "accelerate accelerate-token-count"),
    *_library("lightning", "trainer", "lightning"),
    *_library("deepspeed", "trainer", "deepspeed-zero1 deepspeed-zero2 deepspeed-zero3"),
    *_library("deepspeed", "trainer", "deepspeed-ulysses-zero2", install="deepspeed transformers"),
    *_library("deepspeed", "trainer", "deepspeed-ulysses-zero3", install="deepspeed transformers"),
    *_library("torchtitan", "program", "torchtitan-train"),
    *_library("megatron", "program", "megatron-train"),
    *_library("deepspeed", "program", "deepspeed-train"),
    *_library("olmo_core", "program", "olmo-core-train"),
    *_library("litgpt", "program", "litgpt-train"),
    *_library("llamafactory", "program", "llamafactory-train"),
    *_library("swift", "program", "swift-train"),
    *_library("axolotl", "program", "axolotl-train"),
    *_library("verl", "program", "verl-train"),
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
