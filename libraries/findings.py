"""The faults found in libraries. Each claims some of a run's failures, and has a script that confirms it."""

from collections.abc import Callable
from dataclasses import dataclass

from conformance.report.model import CaseRun, Result

WRONG, CHOICE, REFUSAL = "Wrong answer", "Design choice", "Refusal"
NUMERIC = ("loss", "gradient")


@dataclass(frozen=True)
class Finding:
    script: str  # in confirm/
    title: str
    kind: str
    example: str  # the script's input; | is the shard boundary
    claims: Callable[[CaseRun, Result], bool]
    libraries: tuple[str, ...] = ()  # to which its claim is limited
    remark: str = ""


# A failure goes to the first finding that claims it.
FINDINGS = [
    Finding("bad_id", "A class id out of range gives a finite loss", WRONG, "`[0, 1 | 2, 3]`, target 4",
            lambda run, r: r.check == "bad_target",
            remark="None of these promises to check ids, and a check on a GPU has a cost."),
    Finding("smoothing_underflow", "Smoothing takes the log of a probability that underflowed", WRONG,
            "`[0, -200 | -200, -200]`, target 0, smoothing 0.1",
            lambda run, r: "label_smoothing" in run.traits and r.cause == "infinite values in the loss"),
    Finding("local_smoothing", "Smoothing uses the local shard alone", WRONG,
            "`[0, 0 | 2, 2]`, target 0, smoothing 0.1",
            lambda run, r: {"label_smoothing", "several ranks"} <= set(run.traits)
            and r.check in (*NUMERIC, "agreement"),
            ("megatron",), "The ranks also disagree with each other."),
    Finding("ignored_counts", "An ignored token counts", WRONG,
            "rows `[0 | 1]` and `[2 | 0]`, targets 0 and -100, summed",
            lambda run, r: "ignored tokens" in run.traits and r.check in NUMERIC, ("optimum",),
            "Its wrapper refuses every `ignore_index` but -100, and then does not ignore -100."),
    Finding("masked_shard", "A shard of only `-inf` gives NaN", WRONG, "`[-inf, -inf | 1, 2]`, target 3",
            lambda run, r: "-inf columns" in run.traits and "NaN" in str(r.cause), ("flash-attn",)),
    Finding("strided_targets", "Strided targets are read as contiguous", WRONG,
            "rows `[0 | 1]` and `[0 | 3]`, targets `[0, 0, 1, 1][::2]`, summed",
            lambda run, r: "stepped_targets" in run.case and r.check in NUMERIC, ("flash-attn",)),
    Finding("all_ignored", "A mean over only ignored tokens has a NaN gradient", WRONG,
            "`[0 | 1]`, target -100; the gradient",
            lambda run, r: "ignored_all" in run.case and r.check == "gradient", ("colossalai",)),
    Finding("mean_of_nonzero", "The mean leaves out tokens whose loss rounds to 0", WRONG,
            "rows `[0 | 1]` and `[0 | 30]`, targets 0 and 1",
            lambda run, r: {"reduction=mean", "fp32"} <= set(run.traits) and r.check in NUMERIC, ("colossalai",),
            "It counts the losses that are not 0, in place of the tokens that are not ignored."),
    Finding("second_backward", "A second backward gives another gradient", WRONG,
            "`[0 | 1]`, target 0, `retain_graph=True`; the second gradient",
            lambda run, r: r.check == "reuse" and "second backward" in r.message, ("liger",),
            "Its docstring says that backward consumes its buffer, but nothing raises."),
    Finding("weight_gradient_sum", "The weight gradient is summed in bf16", WRONG,
            "512 chunks that each add 0.5; the weight gradient",
            lambda run, r: "accumulation" in run.case and r.check == "gradient", ("verl",)),
    Finding("overwrites", "Forward overwrites the logits", CHOICE, "fp32 `[0, 1 | 2, 3]`; the logits afterwards",
            lambda run, r: r.cause == "forward changes the logits",
            remark="This saves a copy, and is plainly meant in their source. "
            "It harms a caller who reads the logits again."),
    Finding("bf16_gradient", "The gradient is rounded to bf16, whatever the input's dtype", CHOICE,
            "fp32 `[0, 0 | 0, 1]`, target 0; the gradient",
            lambda run, r: r.check == "gradient" and run.dtype != "bf16", ("megatron-fused",),
            "The cast is explicit, and costs nothing in bf16 training."),
    Finding("narrow_softmax", "16-bit input gets a 16-bit softmax", CHOICE, "bf16 `[-7 | 0]`, target 1; the gradient",
            lambda run, r: "16-bit input" in run.traits and r.check in NUMERIC,
            ("loss_parallel", "optimum", "fairscale", "colossalai", "nanotron"),
            "They keep intermediate results in the input's dtype, so they err more than `F.cross_entropy` does in it. "
            "Casting the logits to fp32 first avoids this."),
    Finding("weight_with_ignored", "Class weights with an ignored token raise in backward", REFUSAL,
            "rows `[0 | 1]` and `[2 | 0]`, targets 0 and -100, weights of 1",
            lambda run, r: {"class_weight", "ignored tokens"} <= set(run.traits) and "out of bounds" in r.message,
            ("loss_parallel",)),
    Finding("empty_shard", "A rank with no classes skips a collective", REFUSAL, "`[0, 1 | 2, 3 | 4 | ]`, target 0",
            lambda run, r: "empty_" in run.case and r.check in ("completes", "collectives"), ("loss_parallel",),
            "That rank's SUM meets the others' MAX. It then raises, and they wait for it."),
    Finding("strided_collective", "Transposed targets put a strided tensor into an all-reduce", REFUSAL,
            "2 x 2 tokens, transposed targets",
            lambda run, r: r.check == "collectives" and "not contiguous" in r.message, ("deepspeed-vocab",),
            "gloo takes it, and the result is right there. NCCL's source refuses such a tensor."),
]  # fmt: skip


def explain(run: CaseRun, result: Result) -> Finding | None:
    eligible = (each for each in FINDINGS if not each.libraries or run.implementation in each.libraries)
    return next((each for each in eligible if each.claims(run, result)), None)
