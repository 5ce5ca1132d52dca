"""The faults found in libraries. Each claims some of a run's failures, and has a script that confirms it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from conformance.report.model import CaseRun, Result
from conformance.report.report import Report

WRONG, CHOICE = "Wrong answer", "Design choice"  # the kinds of a trainer's finding
NUMERIC = ("loss", "gradient")
ENTROPIES = ("swift", "verl-entropy", "skyrl-entropy", "areal", "rlinf", "trl-chunked", "skyrl-support")
SKYRL_SUPPORT = ("skyrl-support", "skyrl-support-linear")
MEGATRON_TOP_K = ("megatron-top-k", "megatron-top-k-tail")
CUT = ("cut-cross-entropy", "cut-cross-entropy-exact")
DIVERGENCES = ("modelopt", "modelopt-reverse", "modelopt-top-k", "swift-kl", "skyrl-soft", "skyrl-soft-top-k")
DIVERGENCES += ("trl-jsd",)


@dataclass(frozen=True)
class Finding:
    """A fault of a trainer. Its other fields are those of a ``LossFinding``."""

    script: str  # in confirm_trainers/ or confirm_programs/
    title: str
    kind: str
    example: str
    claims: Callable[[CaseRun, Result], bool]
    libraries: tuple[str, ...] = ()
    remark: str = ""
    shown: str = ""


@dataclass(frozen=True)
class LossFinding:
    """A fault of a loss. It is as grave as the failures that it claims."""

    script: str  # in confirm/
    short_title: str  # for the table by library
    title: str
    example: str  # the script's input; | is the shard boundary
    claims: Callable[[CaseRun, Result], bool]
    libraries: tuple[str, ...] = ()  # to which its claim is limited
    remark: str = ""
    shown: str = ""  # what the script prints, unless that is the function's result


AnyFinding = TypeVar("AnyFinding", Finding, LossFinding)


def _nan_from_masking(run: CaseRun, result: Result) -> bool:
    return "-inf columns" in run.traits and "NaN" in str(result.cause)


def _times(factor: int, result: Result) -> bool:
    """Whether the worst element is the right one times ``factor``, which the suite doesn't name in every case."""
    worst = result.worst
    return worst is not None and math.isclose(worst["got"], factor * worst["expected"], rel_tol=0.01)


def _narrow(run: CaseRun, result: Result) -> bool:
    return "16-bit input" in run.traits and result.check in NUMERIC and result.severity == "imprecise"


# A failure goes to the first finding that claims it.
FINDINGS = [
    LossFinding("no_candidate", "a target that is no candidate",
        "A target that is not among its candidates gets a finite log-probability",
        "`[0, 1 | 2, 3]`, candidates 0 and 1, target 3",
        lambda run, r: r.check == "bad_target" and "not among its candidates" in r.message,
        remark="SkyRL's probability can then exceed 1. TRL counts the target as one more candidate."),
    LossFinding("bad_id", "bad class ids",
        "A class id out of range neither raises nor gives NaN",
        "`[0, 1 | 2, 3]`, target 4",
        lambda run, r: r.check == "bad_target" and run.implementation not in MEGATRON_TOP_K + CUT,
        remark="None of these promises to check ids, and a check on a GPU has a cost."),
    LossFinding("smoothing_underflow", "smoothing underflows",
        "Smoothing takes the log of a probability that underflowed",
        "`[0, -200 | -200, -200]`, target 0, smoothing 0.1",
        lambda run, r: "label_smoothing" in run.traits and r.cause == "infinite values in the loss"),
    LossFinding("local_smoothing", "smoothing over one shard",
        "Smoothing uses the local shard alone",
        "`[0, 0 | 2, 2]`, target 0, smoothing 0.1",
        lambda run, r: {"label_smoothing", "several ranks"} <= set(run.traits)
        and r.check in (*NUMERIC, "agreement"),
        ("megatron", "rlinf-loss"), "The ranks also disagree with each other."),
    LossFinding("ignored_counts", "ignored tokens count",
        "An ignored token counts",
        "rows `[0 | 1]` and `[2 | 0]`, targets 0 and -100, summed",
        lambda run, r: "ignored tokens" in run.traits and r.check in NUMERIC, ("optimum",),
        "Its wrapper refuses every `ignore_index` but -100, and then does not ignore -100."),
    LossFinding("masked_shard", "`-inf` shards",
        "A shard of only `-inf` gives NaN",
        "`[-inf, -inf | 1, 2]`, target 3",
        _nan_from_masking, ("flash-attn", "transformer-engine", "fla", "fla-linear")),
    LossFinding("strided_targets", "strided targets",
        "Strided targets are read as contiguous",
        "rows `[0 | 1]` and `[0 | 3]`, targets `[0, 0, 1, 1][::2]`, summed",
        lambda run, r: "stepped_targets" in run.case and r.check in NUMERIC, ("flash-attn",)),
    LossFinding("all_ignored", "NaN when all tokens are ignored",
        "A mean over only ignored tokens has a NaN gradient",
        "`[0 | 1]`, target -100",
        lambda run, r: "ignored_all" in run.case and r.check == "gradient", ("colossalai",), shown="the gradient"),
    LossFinding("ignored_class", "a class as `ignore_index`",
        "If `ignore_index` is a class, ignored tokens get a gradient",
        "rows `[0 | 1]` and `[2 | 0]`, targets 0 and 1, `ignore_index=1`, summed",
        lambda run, r: "ignored_class_0" in run.case and r.check == "gradient" and "all at ignored" in r.message,
        ("colossalai",), "It sets their softmax to 0, and still subtracts 1 at their target.", shown="the gradient"),
    LossFinding("mean_of_nonzero", "the mean's count",
        "The mean leaves out tokens whose loss rounds to 0",
        "rows `[0 | 1]` and `[0 | 30]`, targets 0 and 1",
        lambda run, r: ("fp32-classic" in run.case or "certain_mean" in run.case) and r.check in NUMERIC,
        ("colossalai",),
        "It counts the losses that are not 0, in place of the tokens that are not ignored."),
    LossFinding("second_backward", "a second backward",
        "A second backward gives another gradient",
        "`[0 | 1]`, target 0, `retain_graph=True`",
        lambda run, r: r.check == "reuse" and "second backward" in r.message, ("liger",),
        "Its docstring says that backward consumes its buffer, but nothing raises.", shown="the second gradient"),
    LossFinding("scaled_twice", "a second backward",
        "A second backward multiplies by the upstream gradient again",
        "`[0 | 1]`, target 0 or the teacher `[0 | -20]`, twice the loss, `retain_graph=True`",
        lambda run, r: r.check == "reuse" and "second backward" in r.message,
        ("liger-linear", "liger-linear-jsd", "fla-linear"),
        "Forward computes the gradient, and backward scales it in place. Nothing raises.", shown="the second gradient"),
    LossFinding("weight_gradient_sum", "weight gradient summed in 16 bits",
        "The weight gradient is summed in bf16",
        "512 chunks that each add 0.5",
        lambda run, r: "accumulation" in run.case and r.check == "gradient", ("verl", "liger-linear-tp"),
        shown="the weight gradient"),
    LossFinding("masked_entropy", "`-inf` in the entropy",
        "One `-inf` logit makes the entropy NaN",
        "`[0, 1 | 2, -inf]`",
        _nan_from_masking, ENTROPIES, "They multiply its probability, which is 0, by `-inf`."),
    LossFinding("entropy_gradient", "the entropy's gradient",
        "The entropy's gradient is wrong",
        "`[0, 1 | 2, 3]`",
        lambda run, r: r.check == "gradient", ("rlinf",),
        "Backward turns the saved softmax into the log-probability's gradient in place, and then uses it as the "
        "softmax. It also subtracts logits that are shifted by their maximum from a mean of logits that are not. This "
        "matters where the entropy is part of the loss.", shown="the gradient of the entropy"),
    LossFinding("filler_label", "NaN from a position with no label",
        "A position with no label can make the loss of multi-token prediction NaN",
        "two positions of `[-inf, 0, 1]`, labels 1",
        lambda run, r: r.cause == "NaN in the loss", ("megatron-mtp",),
        "The shift fills in class 0, and the mask multiplies its loss by 0. That is NaN if class 0 is masked with "
        "`-inf`, or if the logits there are not finite."),
    LossFinding("local_ratio", "multi-token prediction's weights depend on the split",
        "A token's weight in multi-token prediction depends on the split",
        "two ranks with a row of 4 positions of `[0, 0]`, labels 0, masks `[1, 1, 1, 1]` and `[1, 1, 0, 0]`",
        lambda run, r: "several ranks" in run.traits and r.check in NUMERIC, ("megatron-mtp",),
        "With `calculate_per_token_loss` it multiplies by the main head's count over this head's, so that a later "
        "division by the main head's global count gives a mean. But both counts are the rank's own. The error is "
        "small where each rank has many tokens in few runs.", shown="the gradient at the first position"),
    LossFinding("ring_means", "ring attention's mean of means",
        "Under ring attention, the ranks' means are averaged",
        "4 positions of `[0, 0]` on 2 ranks, labels `[-100, -100, -100, 0]`",
        lambda run, r: "ignored tokens" in run.traits and r.check in NUMERIC and "edge" not in str(r.cause),
        ("openrlhf-lm",), "A rank with no labels counts as a mean of 0. None of OpenRLHF's trainers calls this loss."),
    LossFinding("ring_empty", "NaN for no tokens",
        "The mean over an empty batch is NaN, where that over ignored tokens is 0",
        "no rows of 4 positions on 2 ranks",
        lambda run, r: "no_tokens" in run.case and r.check == "loss", ("openrlhf-lm",),
        "It makes its 0 from the mean of the logits."),
    LossFinding("ring_edge", "ring attention loses a token at each edge",
        "Under ring attention, the token at each edge between shards is lost",
        "positions `[0, 0]`, `[0, 9]`, `[0, 0]`, `[0, 0]` on 2 ranks, labels 0",
        lambda run, r: "several ranks" in run.traits and r.check in NUMERIC, ("openrlhf-lm",),
        "It shifts the labels after it has split them. None of OpenRLHF's trainers calls this loss."),
    LossFinding("last_bits", "ranks differ in the last bits",
        "The ranks' results differ in their last bits",
        "`[0, 1 | 2, x]` for 100 values of x from 0 to 2, target 0",
        lambda run, r: r.check == "agreement" and "different values" in str(r.cause), SKYRL_SUPPORT,
        "To attach a gradient, each rank adds its own part to the total and subtracts it again, which rounds. Every "
        "rank's value is within the tolerance.", shown="the count of log-probabilities that differ"),
    LossFinding("no_tokens", "no gradient for no tokens",
        "With no tokens, the weight gets no gradient",
        "no hidden states, and a weight of 2 classes on each rank",
        lambda run, r: "no_tokens" in run.case and r.cause == "no gradient", ("skyrl-support-linear",),
        "It returns a new empty tensor.", shown="the weight gradient"),
    LossFinding("lowest_entropy", "`finfo.min` in the entropy",
        "A logit masked with the lowest finite value makes the entropy's gradient NaN",
        "bf16 `[0, 1 | 2, finfo.min]`",
        lambda run, r: "lowest_columns" in run.case and r.check == "gradient" and "NaN" in str(r.cause), ("swift",),
        "Its log-probability times an upstream gradient above 1 overflows, and is then multiplied by 0.",
        shown="the gradient of twice the entropy"),
    LossFinding("masked_edge", "`-inf` at a shard's edge",
        "A `-inf` logit at a shard's edge makes a top-k loss NaN",
        "student `[0, 1 | -inf, 3]`, a teacher that is sure of class 0",
        lambda run, r: _nan_from_masking(run, r) and "several ranks" in run.traits and "past_the_mask" not in run.case,
        MEGATRON_TOP_K,
        "Other ranks' ids are clamped to the shard's edge, and their terms are then multiplied by 0."),
    LossFinding("floored_tail", "the student's tail is floored",
        "The student's tail is taken as 1 minus its top k, and floored",
        "student `[30, 0 | 0, 0]`, a teacher that gives class 0 the probability 0.5",
        lambda run, r: "top_k_small_tail" in run.case and r.check in NUMERIC, ("megatron-top-k-tail",)),
    LossFinding("masked_one_side", "`-inf` in the divergence",
        "A class that only one model masks makes the divergence NaN",
        "student `[0, 1 | 2, 3]`, teacher `[3, 1 | 0, -inf]`; for the reverse KL, `[0, 1 | 2, -inf]` and "
        "`[3, 1 | 0, 2]`",
        lambda run, r: _nan_from_masking(run, r) and ("masked_teacher" in run.case or "masked_student" in run.case),
        DIVERGENCES, "The term's weight is 0, so the divergence is finite, but they multiply that 0 by `-inf`."),
    LossFinding("masked_divergence", "`-inf` in the divergence",
        "A class that both models mask makes the divergence NaN",
        "student `[0, 1 | 2, -inf]`, teacher `[3, 1 | 0, -inf]`",
        _nan_from_masking, DIVERGENCES + MEGATRON_TOP_K, "A top k meets this only if it holds such a class."),
    LossFinding("gradient_times_ranks", "top-k gradient times the ranks",
        "The gradient is multiplied by the number of ranks",
        "student `[0 | 1]`, teacher `[0 | -20]`",
        lambda run, r: r.check == "gradient"
        and ("scaled by the world size" in str(r.cause) or _times(r.world_size, r)),
        ("modelopt-top-k",),
        "Every rank computes the whole loss, and the backward of its all-gather adds up their gradients. The same "
        "library's `LogitsKLLoss` has no such factor.", shown="the gradient"),
    LossFinding("gradient_times_steps", "gradient times the context-parallel size",
        "The gradient is multiplied by the size of the context-parallel group",
        "4 steps of `[0, 0]` in zigzag order on 2 ranks, targets 0, summed",
        lambda run, r: r.check == "gradient"
        and (r.cause == "it is multiplied by the size of sp" or _times(2, r)),
        ("skyrl",),
        "The backward of its all-gather adds up the ranks' gradients. That would suit a trainer that averages "
        "them, but the packed form, which the same trainer calls, has no such factor.",
        shown="the gradient at one step"),
    LossFinding("compiled_gradient", "compiled gradient times the ranks",
        "Under `torch.compile`, a gradient is multiplied by the number of ranks",
        "`[0 | 1]`, and for the KL the teacher `[0 | -20]`",
        lambda run, r: r.check == "compiled" and "gradient" in str(r.cause), ("swift", "swift-kl"),
        "Autograd doesn't see its in-place all-reduce in eager mode, and differentiates it once it is traced.",
        shown="the gradient with `aot_eager`"),
    LossFinding("nan_teacher", "a NaN teacher",
        "A NaN in the teacher leaves the gradient finite",
        "student `[0, 1 | 2, 3]`, teacher `[3, 1 | 0, nan]`",
        lambda run, r: "nan_teacher" in run.case and "swallowed" in str(r.cause), ("automodel",),
        "The loss is NaN, but a loss scaler looks only at the gradient.", shown="the gradient"),
    LossFinding("nan_masked", "a masked NaN",
        "A NaN or a row of `-inf` at a masked token reaches the loss",
        "student `[0 | 1]` and teacher `[1 | 0]`, then a masked token with a NaN in the student, a NaN in the teacher, "
        "or a student of only `-inf`",
        lambda run, r: r.cause == "NaN in the loss"
        and any(name in run.case for name in ("nan_ignored", "nan_teacher_ignored", "minus_inf_ignored")),
        ("skyrl-soft", "skyrl-soft-top-k"), "It masks by multiplying."),
    LossFinding("blank_masked", "a blank teacher at masked tokens",
        "A teacher of only `-inf` at a masked token makes its gradient NaN",
        "student `[0 | 1]` twice, teacher `[1 | 0]` and `[-inf | -inf]`, the second token masked",
        lambda run, r: "blank_teacher" in run.case and r.check in NUMERIC and "NaN" in str(r.cause),
        ("skyrl-soft", "skyrl-soft-top-k", "trl-jsd"),
        "The teacher's softmax is NaN there, and is multiplied by 0. In SkyRL that reaches the loss too.",
        shown="the loss, and that token's gradient"),
    LossFinding("autocast_product", "bf16 loss under autocast",
        "Under autocast, a loss of fp32 logits is rounded to bf16",
        "fp32 student `[0, 1 | 2, 3]`, teacher `[3, 1 | 0, 1]`",
        lambda run, r: "fp32-autocast" in run.case and r.check in NUMERIC, ("skyrl-soft",),
        "It casts to fp32, and then sums with an `einsum`, which autocast narrows."),
    LossFinding("bad_teacher_id", "bad teacher ids",
        "A teacher's class id out of range gives a finite loss",
        "student `[0, 1 | 2, 3]`, a teacher that is sure of class 4",
        lambda run, r: r.check == "bad_target", MEGATRON_TOP_K, "No rank owns the id, so its term is dropped."),
    LossFinding("backward_rounds", "backward rounds the logits",
        "Backward rounds the caller's logits",
        "bf16 `[100 | 0.2]`",
        lambda run, r: r.cause == "backward changes the logits", ("verl-entropy",),
        "It subtracts from them in place, and adds again to restore them.", shown="the logits after backward"),
    LossFinding("reads_past_the_weight", "bad class ids",
        "A class id out of range reads the memory beyond the weight",
        "fp16 hidden `[1]`, weight `[0], [0]` with a 7 after it in memory, target 2",
        lambda run, r: r.check == "bad_target", CUT,
        "Both forms share the kernel, and whether a run shows this depends on what that memory holds."),
    LossFinding("capped_padding", "the soft cap",
        "With a soft cap, a block's padding counts as classes",
        "fp16 hidden `[1]`, weight `[-100], [-100]`, target 0, a cap of 30",
        lambda run, r: "softcap_far_down" in run.case and r.check in NUMERIC, CUT,
        "The cap is applied after the padding is set to `-inf`. It shows when the logits are near minus the cap."),
    LossFinding("weight_gradient_blocks", "weight gradient summed in 16 bits",
        "The weight gradient is summed over blocks of tokens in 16 bits",
        "fp16; a block that adds 2048, then 16 that each add 0.5",
        lambda run, r: "accumulation" in run.case and r.check == "gradient", CUT, shown="the weight gradient"),
    LossFinding("narrow_product", "16-bit products",
        "The target's logit is summed from 16-bit products",
        "fp16 hidden `[3]`, weight `[33.34]`, target 0",
        lambda run, r: r.check == "loss" and r.cause == "wrong values in the loss", CUT,
        "The log-sum-exp has fp32 products, so the two don't cancel."),
    LossFinding("overwrites", "overwrites the logits",
        "Forward overwrites the logits",
        "fp32 `[0, 1 | 2, 3]`",
        lambda run, r: r.cause in ("forward changes the logits", "forward changes the student")
        or (run.implementation in MEGATRON_TOP_K and "a leaf Variable" in r.message),
        remark="This saves a copy, and is plainly meant in their source. "
        "It harms a caller who reads the logits again. Megatron's top-k loss raises if they are a leaf.",
        shown="the logits afterwards"),
    LossFinding("bf16_gradient", "the fused gradient is always bf16",
        "The gradient is rounded to bf16, whatever the input's dtype",
        "fp32 `[0, 0 | 0, 1]`, target 0",
        lambda run, r: r.check == "gradient" and run.dtype != "bf16", ("megatron-fused",),
        "The cast is explicit, and costs nothing in bf16 training.", shown="the gradient"),
    LossFinding("narrow_softmax", "16-bit softmax",
        "16-bit input gets a 16-bit softmax",
        "bf16 `[-7 | 0]`, target 1",
        _narrow, ("loss_parallel", "optimum", "fairscale", "colossalai", "nanotron", "skyrl-support"),
        "They keep intermediate results in the input's dtype, so they err more than `F.cross_entropy` does in it. "
        "Casting the logits to fp32 first avoids this.", shown="the gradient"),
    LossFinding("narrow_sum", "16-bit entropy or KL",
        "16-bit input gets a 16-bit entropy or divergence",
        "bf16 `[0 | -7]`, and for the KL the teacher `[0 | -20]`",
        _narrow, ("swift", "swift-kl", "verl-entropy", "skyrl-entropy", "trl-jsd"),
        "They keep the sum of the exponentials, or the log-probabilities, in the input's dtype. Casting the logits to "
        "fp32 first avoids this."),
    LossFinding("narrow_dot", "16-bit products",
        "Every logit is summed from 16-bit products",
        "bf16 hidden `[3, 1]`, weight `[43.25, -130], [0, 0]`, target 0",
        _narrow, ("skyrl-support-linear",), "It multiplies and then sums, where a matrix product would round once.",
        shown="the log-probability"),
    LossFinding("local_top_k", "a top k for each rank",
        "Each rank takes its own top k",
        "student `[0, 1 | 2, 3]`, teacher `[3, 1 | 0, 2]`, k of 2",
        lambda run, r: {"top_k", "several ranks"} <= set(run.traits) and r.check in NUMERIC, ("skyrl-soft-top-k",),
        "Its docstring says so. The loss then depends on the number of ranks."),
    LossFinding("teacher_gradient", "the teacher gets a gradient",
        "A teacher that requires a gradient gets one",
        "student `[0, 1 | 2, 3]`, teacher `[3, 1 | 0, 2]`",
        lambda run, r: "teacher_requires_grad" in run.case and "gradient of the teacher" in str(r.cause),
        remark="They leave it to the caller to detach the teacher.", shown="the teacher's gradient"),
    LossFinding("weight_with_ignored", "refuses class weights with ignored tokens",
        "Class weights with an ignored token raise in backward",
        "rows `[0 | 1]` and `[2 | 0]`, targets 0 and -100, weights of 1",
        lambda run, r: {"class_weight", "ignored tokens"} <= set(run.traits) and "out of bounds" in r.message,
        ("loss_parallel",)),
    LossFinding("all_ignored_raises", "refuses a batch of ignored tokens",
        "A mean over only ignored tokens raises in backward",
        "one token, target -100",
        lambda run, r: r.check == "completes" and "ZeroDivisionError" in r.message, CUT, shown="the gradient"),
    LossFinding("autocast_backward", "refuses an fp32 weight under autocast",
        "An fp32 weight under autocast raises in backward",
        "bf16 hidden states, an fp32 weight",
        lambda run, r: "autocast" in run.case and "same dtype" in r.message, ("verl",)),
    LossFinding("mixed_dtypes", "refuses an fp32 weight under autocast",
        "An fp32 weight under autocast is refused",
        "bf16 hidden states, an fp32 weight",
        lambda run, r: "autocast" in run.case and "same floating-point dtype" in r.message, ("liger-linear-tp",),
        "The test is explicit, and its message is clear."),
    LossFinding("empty_shard", "empty shards",
        "A rank with no classes skips a collective",
        "`[0, 1 | 2, 3 | 4 | ]`, target 0",
        lambda run, r: "empty_" in run.case and r.check in ("completes", "collectives"), ("loss_parallel",),
        "That rank's SUM meets the others' MAX. It then raises, and they wait for it."),
    LossFinding("strided_collective", "transposed targets on NCCL",
        "Transposed targets put a strided tensor into an all-reduce",
        "2 x 2 tokens, transposed targets",
        lambda run, r: r.check == "collectives" and "not contiguous" in r.message, ("deepspeed-vocab",),
        "gloo takes it, and the result is right there. NCCL's source refuses such a tensor."),
]  # fmt: skip


def explain(run: CaseRun, result: Result) -> LossFinding | None:
    """The first finding that claims the failure."""
    for finding in FINDINGS:
        if (not finding.libraries or run.implementation in finding.libraries) and finding.claims(run, result):
            return finding
    return None


def claim_failures(
    name: str, report: Report, explain: Callable[[CaseRun, Result], AnyFinding | None]
) -> tuple[list[AnyFinding], list[str]]:
    """The findings that claim the report's failures, and a complaint for whatever keeps it from being published."""
    findings = []
    complaints = list(report.problems)
    if not report.complete:
        complaints.append(f"{name}: the check did not finish")
    for run in report.runs:
        for result in run.failures:
            finding = explain(run, result)
            if finding is None:
                complaints.append(f"{name}: nothing explains {result.check} in {run.case}")
            elif finding not in findings:
                findings.append(finding)
    return findings, complaints
