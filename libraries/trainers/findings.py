"""The faults found in real trainers. Each claims some of a run's failures, and has a script that confirms it."""

from conformance.report.model import CaseRun, Result
from libraries.environments import Environment
from libraries.findings import CHOICE, NUMERIC, WRONG, Finding
from libraries.trainers.environments import CURRENT, OLD_TRANSFORMERS

TWO_ROWS = "two rows with 1 and 7 labels, {}"
TOKEN_WEIGHTS = "the weight of a token in each"


def _uneven(run: CaseRun, result: Result) -> bool:
    """Whether the values are wrong on a batch whose parts have different counts. Only there can a mean of means be."""
    return result.check in NUMERIC and run.step is not None and run.step.batch != "even"


def _across_micro_batches(run: CaseRun, result: Result) -> bool:
    return _uneven(run, result) and run.step is not None and run.step.micro_batches > 1


def _across_ranks(run: CaseRun, result: Result) -> bool:
    return _uneven(run, result) and run.ranks > 1


def _across_either(run: CaseRun, result: Result) -> bool:
    return _across_micro_batches(run, result) or _across_ranks(run, result)


_MICRO_BATCH_MEANS = Finding(
    "micro_batch_means",
    "`Trainer` averages the means of its micro-batches",
    WRONG,
    TWO_ROWS.format("in two micro-batches"),
    _across_micro_batches,
    ("hf-trainer",),
    "This is the well-known accumulation bug. The current version divides by the count over the whole step.",
    shown=TOKEN_WEIGHTS,
)
_AUXILIARY_LOSS = Finding(
    "auxiliary_loss",
    "`Trainer` multiplies a router's auxiliary loss by the micro-batches and the ranks",
    WRONG,
    "a Mixtral with `router_aux_loss_coef=0.02`, and the same row in 3 micro-batches on each of 2 ranks",
    lambda run, result: result.check in NUMERIC,
    ("hf-trainer-moe",),
    "The model divides its cross-entropy by the step's count, and adds the auxiliary loss whole. `Trainer` then sums "
    "over the micro-batches, and multiplies by the ranks to undo DDP's mean. The logged loss has the same error. trl's "
    "`SFTTrainer` scales the two terms apart.",
    shown="the weights of the cross-entropy and the auxiliary loss",
)
_ULYSSES_STAGES = Finding(
    "ulysses_stages",
    "Under Ulysses, ZeRO-3 averages the ranks' gradients where ZeRO-2 sums them",
    WRONG,
    "2 ranks, each with its summed loss over the global count",
    lambda run, result: result.check == "gradient" and "is 0.5 times the reference's" in result.message,
    ("deepspeed-ulysses-zero3",),
    "No one loss is right at both stages: multiplied by the ranks, it is right at stage 3 and too large at stage 2. "
    "transformers 5.27 makes up for it, in `deepspeed_sp_compute_loss`, at stage 3 before DeepSpeed 0.20.2.",
    shown="the mean loss's weight at stages 2 and 3",
)
_RANK_MEANS = Finding(
    "rank_means",
    "`Trainer` averages the means of its ranks",
    CHOICE,
    TWO_ROWS.format("on two ranks"),
    _across_ranks,
    ("hf-trainer-local-count",),
    "`average_tokens_across_devices=False` asks for this, and is not the default. Version 4.45.2 has no such argument, "
    "and leaves the ranks to DDP's mean.",
    shown=TOKEN_WEIGHTS,
)
_LOOP_MEANS = Finding(
    "loop_means",
    "A loop that is handed mean losses averages them",
    CHOICE,
    TWO_ROWS.format("in two micro-batches"),
    _across_either,
    ("accelerate", "lightning"),
    "Neither library sees the labels, so the count is the user's to supply. accelerate's guide warns of this for "
    "losses over tokens, and gives the scaling that `accelerate-token-count` uses. A micro-batch with no label "
    "also makes the logged mean NaN.",
    shown=TOKEN_WEIGHTS,
)
_BNPO_MEANS = Finding(
    "bnpo_means",
    'GRPO with `loss_type="bnpo"` averages the means of its micro-batches and ranks',
    CHOICE,
    "completions of 1 and 7 tokens, in two micro-batches",
    _across_either,
    ("trl-grpo-bnpo",),
    "`GRPOConfig` says that this type normalizes over the local batch only. It is not the default.",
    shown=f"{TOKEN_WEIGHTS}, over its advantage",
)

FINDINGS = [_AUXILIARY_LOSS, _ULYSSES_STAGES, _MICRO_BATCH_MEANS, _RANK_MEANS, _LOOP_MEANS, _BNPO_MEANS]


def explain(environment: Environment, run: CaseRun, result: Result) -> Finding | None:
    """Return the first finding that claims the failure. The old version's faults excuse nothing in the current one."""
    if environment is OLD_TRANSFORMERS:
        eligible = [_MICRO_BATCH_MEANS, _RANK_MEANS]
    else:
        assert environment is CURRENT
        eligible = [finding for finding in FINDINGS if finding is not _MICRO_BATCH_MEANS]
        eligible = [finding for finding in eligible if run.implementation in finding.libraries]
    return next((finding for finding in eligible if finding.claims(run, result)), None)
