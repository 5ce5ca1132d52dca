"""The faults found in the frameworks' own programs. Each claims some failures, and has a script that confirms it."""

from collections.abc import Callable

from conformance.core.ids import CaseId
from conformance.report.model import CaseRun, Result
from libraries.environments import Environment
from libraries.findings import CHOICE, WRONG, Finding
from libraries.programs.environments import OLD_DEEPSPEED
from libraries.trainers.findings import TOKEN_WEIGHTS, TWO_ROWS


def _in(splits: str, check: str = "gradient", saying: str = "") -> Callable[[CaseRun, Result], bool]:
    def claims(run: CaseRun, result: Result) -> bool:
        return CaseId.parse(run.case).family in splits.split() and result.check == check and saying in result.message

    return claims


_ZERO2 = Finding(
    "zero2_accumulation",
    "DeepSpeed's ZeRO-2 kept only the last micro-batch's gradient",
    WRONG,
    TWO_ROWS.format("in two micro-batches"),
    _in("zero2"),
    ("deepspeed-train",),
    "It was reported as [DeepSpeed#7718](https://github.com/deepspeedai/DeepSpeed/issues/7718), for the releases from "
    "0.17.6 on, and 0.18.3 fixed it.",
    shown=TOKEN_WEIGHTS,
)
FINDINGS = [
    Finding(
        "axolotl_rank_means",
        "Axolotl averages the means of its ranks",
        WRONG,
        TWO_ROWS.format("on two ranks"),
        _in("ddp fsdp2", saying="mean of means"),
        ("axolotl-train",),
        "It sets `average_tokens_across_devices=False`, where transformers' default is true.",
        shown=TOKEN_WEIGHTS,
    ),
    Finding(
        "olmo_rank_means",
        "OLMo-core averages the means of its ranks",
        WRONG,
        TWO_ROWS.format("on two ranks"),
        _in("ddp fsdp2", saying="mean of means"),
        ("olmo-core-train",),
        "`train_batch` divides by the rank's own count of labels. That matters where labels are masked.",
        shown=TOKEN_WEIGHTS,
    ),
    Finding(
        "litgpt_means",
        "LitGPT's fine-tuning averages the means of its micro-batches and ranks",
        WRONG,
        TWO_ROWS.format("in two micro-batches"),
        _in("accumulation fsdp", saying="mean of means"),
        ("litgpt-train",),
        "`fit` divides each micro-batch's mean by their number.",
        shown=TOKEN_WEIGHTS,
    ),
    Finding(
        "litgpt_lora_dropout",
        "LitGPT's LoRA on several ranks recomputes its blocks with other dropout masks",
        WRONG,
        "two layers with the default adapters, whose dropout is 0.05",
        _in("lora_fsdp2_even", saying="other masks"),
        ("litgpt-train",),
        "`parallelize_fn` checkpoints each block with `preserve_rng_state=False`.",
        shown="the relative error of the adapters' gradient",
    ),
    _ZERO2,
    Finding(
        "olmo_pipeline",
        "OLMo-core's pipeline cannot take a step",
        "Crash",
        "two stages with `CustomInterleaved1F1B`",
        _in("pipeline", "completes"),
        ("olmo-core-train",),
        "Its hook returns the loss as a tensor, which its stage then refuses. It also refuses torch's schedules, its "
        "default among them.",
    ),
    Finding(
        "megatron_means",
        "By default, Megatron averages the means of its micro-batches and ranks",
        CHOICE,
        TWO_ROWS.format("in two micro-batches"),
        _in("default_loss", saying="mean of means"),
        ("megatron-train",),
        "`--calculate-per-token-loss` divides by the step's count. It matters where labels are masked.",
        shown=TOKEN_WEIGHTS,
    ),
]


def explain(environment: Environment, run: CaseRun, result: Result) -> Finding | None:
    """Return the first finding that claims the failure. An old release's fault excuses nothing in another."""
    eligible = (one for one in FINDINGS if one is not _ZERO2 or environment is OLD_DEEPSPEED)
    return next((one for one in eligible if run.implementation in one.libraries and one.claims(run, result)), None)
