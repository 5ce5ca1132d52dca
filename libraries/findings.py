"""The faults found in libraries. Each claims some of a run's failures, and has a script that confirms it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from conformance.report.model import CaseRun, Result

WRONG, CHOICE, REFUSAL = "Wrong answer", "Design choice", "Refusal"
NUMERIC = ("loss", "gradient")
ENTROPIES = ("swift", "verl-entropy", "skyrl-entropy", "areal")
MEGATRON_TOP_K = ("megatron-top-k", "megatron-top-k-tail")
CUT = ("cut-cross-entropy", "cut-cross-entropy-exact")
DIVERGENCES = ("modelopt", "modelopt-reverse", "modelopt-top-k", "swift-kl", "skyrl-soft", "skyrl-soft-top-k")


@dataclass(frozen=True)
class Finding:
    script: str  # in confirm/
    title: str
    kind: str
    example: str  # the script's input; | is the shard boundary
    claims: Callable[[CaseRun, Result], bool]
    libraries: tuple[str, ...] = ()  # to which its claim is limited
    remark: str = ""


def _nan_from_masking(run: CaseRun, result: Result) -> bool:
    return "-inf columns" in run.traits and "NaN" in str(result.cause)


def _doubled(result: Result) -> bool:
    """Where a NaN in the case keeps the suite from naming the factor."""
    return result.worst is not None and math.isclose(result.worst["got"], 2 * result.worst["expected"], rel_tol=0.01)


def _narrow(run: CaseRun, result: Result) -> bool:
    return "16-bit input" in run.traits and result.check in NUMERIC


# A failure goes to the first finding that claims it.
FINDINGS = [
    Finding("bad_id", "A class id out of range neither raises nor gives NaN", WRONG,
            "`[0, 1 | 2, 3]`, target 4",
            lambda run, r: r.check == "bad_target" and run.implementation not in MEGATRON_TOP_K + CUT,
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
            _nan_from_masking, ("flash-attn", "transformer-engine")),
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
    Finding("masked_entropy", "One `-inf` logit makes the entropy NaN", WRONG, "`[0, 1 | 2, -inf]`",
            _nan_from_masking, ENTROPIES, "They multiply its probability, which is 0, by `-inf`."),
    Finding("masked_edge", "A `-inf` logit at a shard's edge makes a top-k loss NaN", WRONG,
            "student `[0, 1 | -inf, 3]`, a teacher that is sure of class 0",
            lambda run, r: _nan_from_masking(run, r) and "several ranks" in run.traits, MEGATRON_TOP_K,
            "Other ranks' ids are clamped to the shard's edge, and their terms are then multiplied by 0."),
    Finding("masked_divergence", "A class that both models mask makes the divergence NaN", WRONG,
            "student `[0, 1 | 2, -inf]`, teacher `[3, 1 | 0, -inf]`",
            _nan_from_masking, DIVERGENCES + MEGATRON_TOP_K, "A top k meets this only if it holds such a class."),
    Finding("gradient_times_ranks", "The gradient is multiplied by the number of ranks", WRONG,
            "student `[0 | 1]`, teacher `[0 | -20]`; the gradient",
            lambda run, r: r.check == "gradient" and "several ranks" in run.traits, ("modelopt-top-k",),
            "Every rank computes the whole loss, and the backward of its all-gather adds up their gradients. The same "
            "library's `LogitsKLLoss` has no such factor."),
    Finding("gradient_times_steps", "The gradient is multiplied by the size of the context-parallel group", WRONG,
            "4 steps of `[0, 0]` in zigzag order on 2 ranks, targets 0, summed; the gradient at one step",
            lambda run, r: r.check == "gradient" and (r.cause == "it is multiplied by the size of sp" or _doubled(r)),
            ("skyrl",),
            "The backward of its all-gather adds up the ranks' gradients. That would suit a trainer that averages "
            "them, but the packed form, which the same trainer calls, has no such factor."),
    Finding("compiled_gradient", "Under `torch.compile`, a gradient is multiplied by the number of ranks", WRONG,
            "`[0 | 1]`, and for the KL the teacher `[0 | -20]`; the gradient with `aot_eager`",
            lambda run, r: r.check == "compiled" and "gradient" in str(r.cause), ("swift", "swift-kl"),
            "Autograd doesn't see its in-place all-reduce in eager mode, and differentiates it once it is traced."),
    Finding("nan_teacher", "A NaN in the teacher leaves the gradient finite", WRONG,
            "student `[0, 1 | 2, 3]`, teacher `[3, 1 | 0, nan]`; the gradient",
            lambda run, r: "nan_teacher" in run.case and "swallowed" in str(r.cause), ("automodel",),
            "The loss is NaN, but a loss scaler looks only at the gradient."),
    Finding("nan_masked", "A NaN at a masked token reaches the loss", WRONG,
            "student `[0 | 1]` and `[0 | nan]`, teacher `[1 | 0]` twice, the second token masked",
            lambda run, r: "nan_ignored" in run.case and r.cause == "NaN in the loss",
            ("skyrl-soft", "skyrl-soft-top-k"), "It masks by multiplying."),
    Finding("autocast_product", "Under autocast, a loss of fp32 logits is rounded to bf16", WRONG,
            "fp32 student `[0, 1 | 2, 3]`, teacher `[3, 1 | 0, 1]`",
            lambda run, r: "fp32-autocast" in run.case and r.check in NUMERIC, ("skyrl-soft",),
            "It casts to fp32, and then sums with an `einsum`, which autocast narrows."),
    Finding("bad_teacher_id", "A teacher's class id out of range gives a finite loss", WRONG,
            "student `[0, 1 | 2, 3]`, a teacher that is sure of class 4",
            lambda run, r: r.check == "bad_target", MEGATRON_TOP_K, "No rank owns the id, so its term is dropped."),
    Finding("backward_rounds", "Backward rounds the caller's logits", WRONG,
            "bf16 `[100 | 0.2]`; the logits after backward",
            lambda run, r: r.cause == "backward changes the logits", ("verl-entropy",),
            "It subtracts from them in place, and adds again to restore them."),
    Finding("reads_past_the_weight", "A class id out of range reads the memory beyond the weight", WRONG,
            "fp16 hidden `[1]`, weight `[0], [0]` with a 7 after it in memory, target 2",
            lambda run, r: r.check == "bad_target", CUT),
    Finding("capped_padding", "With a soft cap, a block's padding counts as classes", WRONG,
            "fp16 hidden `[1]`, weight `[-100], [-100]`, target 0, a cap of 30",
            lambda run, r: "softcap_far_down" in run.case and r.check in NUMERIC, CUT,
            "The cap is applied after the padding is set to `-inf`. It shows when the logits are near minus the cap."),
    Finding("weight_gradient_blocks", "The weight gradient is summed over blocks of tokens in 16 bits", WRONG,
            "fp16; a block that adds 2048, then 16 that each add 0.5; the weight gradient",
            lambda run, r: "accumulation" in run.case and r.check == "gradient", CUT),
    Finding("narrow_product", "The target's logit is summed from 16-bit products", WRONG,
            "fp16 hidden `[3]`, weight `[33.34]`, target 0",
            lambda run, r: r.check == "loss" and r.cause == "wrong values in the loss", CUT,
            "The log-sum-exp has fp32 products, so the two don't cancel."),
    Finding("overwrites", "Forward overwrites the logits", CHOICE, "fp32 `[0, 1 | 2, 3]`; the logits afterwards",
            lambda run, r: r.cause in ("forward changes the logits", "forward changes the student")
            or (run.implementation in MEGATRON_TOP_K and "a leaf Variable" in r.message),
            remark="This saves a copy, and is plainly meant in their source. "
            "It harms a caller who reads the logits again. Megatron's top-k loss raises if they are a leaf."),
    Finding("bf16_gradient", "The gradient is rounded to bf16, whatever the input's dtype", CHOICE,
            "fp32 `[0, 0 | 0, 1]`, target 0; the gradient",
            lambda run, r: r.check == "gradient" and run.dtype != "bf16", ("megatron-fused",),
            "The cast is explicit, and costs nothing in bf16 training."),
    Finding("narrow_softmax", "16-bit input gets a 16-bit softmax", CHOICE, "bf16 `[-7 | 0]`, target 1; the gradient",
            _narrow, ("loss_parallel", "optimum", "fairscale", "colossalai", "nanotron"),
            "They keep intermediate results in the input's dtype, so they err more than `F.cross_entropy` does in it. "
            "Casting the logits to fp32 first avoids this."),
    Finding("narrow_sum", "16-bit input gets a 16-bit entropy or divergence", CHOICE,
            "bf16 `[0 | -7]`, and for the KL the teacher `[0 | -20]`",
            _narrow, ("swift", "swift-kl", "verl-entropy", "skyrl-entropy"),
            "They sum the exponentials in the input's dtype. Casting the logits to fp32 first avoids this."),
    Finding("local_top_k", "Each rank takes its own top k", CHOICE,
            "student `[0, 1 | 2, 3]`, teacher `[3, 1 | 0, 2]`, k of 2",
            lambda run, r: {"top_k", "several ranks"} <= set(run.traits) and r.check in NUMERIC, ("skyrl-soft-top-k",),
            "Its docstring says so. The loss then depends on the number of ranks."),
    Finding("teacher_gradient", "A teacher that requires a gradient gets one", CHOICE,
            "student `[0, 1 | 2, 3]`, teacher `[3, 1 | 0, 2]`; the teacher's gradient",
            lambda run, r: "teacher_requires_grad" in run.case and "gradient of the teacher" in str(r.cause),
            remark="They leave it to the caller to detach the teacher."),
    Finding("weight_with_ignored", "Class weights with an ignored token raise in backward", REFUSAL,
            "rows `[0 | 1]` and `[2 | 0]`, targets 0 and -100, weights of 1",
            lambda run, r: {"class_weight", "ignored tokens"} <= set(run.traits) and "out of bounds" in r.message,
            ("loss_parallel",)),
    Finding("all_ignored_raises", "A mean over only ignored tokens raises in backward", REFUSAL,
            "one token, target -100; the gradient",
            lambda run, r: r.check == "completes" and "ZeroDivisionError" in r.message, CUT),
    Finding("autocast_backward", "An fp32 weight under autocast raises in backward", REFUSAL,
            "bf16 hidden states, an fp32 weight",
            lambda run, r: "autocast" in run.case and "same dtype" in r.message, ("verl",)),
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
