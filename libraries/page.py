"""The text of docs/check-a-loss/libraries.md, and of the README's table."""

import textwrap
from collections import Counter, defaultdict

from conformance.core.severities import SEVERITIES, order
from conformance.report.model import JUDGED
from conformance.report.report import Report
from libraries.findings import FINDINGS, LossFinding, explain

FLAGS = "--level quick --backend gloo"
NAMES = (
    "[Distillation](../use-our-losses/distillation.md#which-library-uses-which-convention) says which functions the names for "
    "divergences, log-probs and entropies stand for. These are the other names that need a word:"
)
FUNCTIONS = {
    "`transformers`": "`ForCausalLMLoss`, which [shifts the labels](../use-our-losses/training.md) itself, as the next five rows do",
    "`skyrl`, `skyrl-packed`": "the two forms of `from_parallel_logits_to_logprobs`, in zigzag order",
    "`megatron-roll`": "a loss on `roll_tensor`, in zigzag order",
    "`megatron-mtp`": "`process_mtp_loss` with `calculate_per_token_loss`, for [a head further ahead](../use-our-losses/rl.md)",
    "`openrlhf-lm`": "`GPTLMLoss`, with a group for ring attention",
    "`unsloth`": "`unsloth_fused_ce_loss`",
    "`openrlhf-token-mean`, `openrlhf-sequence-mean`": "`aggregate_loss`, with the counts of `get_loss_batch_info`",
    "`verl-token-mean`, `verl-sequence-mean`": "`agg_loss`, as `token-mean` and `seq-mean-token-mean`",
    "`veomni`": "`reduce_sequence_parallel_loss`",
    "`rlinf-loss`": "`vocab_parallel_entropy_and_log_probs`, with label smoothing and no gradient of the entropy",
    "`liger`, `liger-linear`": "`LigerVocabParallelCEFunction`, `liger_fused_linear_cross_entropy`",
    "`fla`, `fla-linear`": "`cross_entropy_loss`, `fused_linear_cross_entropy_loss`",
}
APEX = (
    "The adapter `apex` has not been run, and was written from the library's source. NVIDIA's Apex installs only from "
    "its git repository, which the machine that wrote this page could not reach; `apex` on PyPI is another project."
)
# By distribution.
LIBRARY_NAMES = {
    "torch": "PyTorch `loss_parallel`",
    "megatron-core": "Megatron Core",
    "deepspeed": "DeepSpeed",
    "optimum": "Optimum",
    "fairscale": "FairScale",
    "colossalai": "Colossal-AI",
    "nanotron": "Nanotron",
    "liger-kernel": "Liger Kernel",
    "flash-attn": "FlashAttention",
    "transformer-engine": "Transformer Engine",
    "cut-cross-entropy": "Cut Cross-Entropy",
    "nvidia-modelopt": "ModelOpt",
    "nemo-automodel": "NeMo Automodel",
    "ms-swift": "ms-swift",
    "skyrl": "SkyRL",
    "areal": "AReaL",
    "openrlhf": "OpenRLHF",
    "veomni": "VeOmni",
    "rlinf": "RLinf",
    "trl": "TRL",
    "fla-core": "Flash Linear Attention",
    "unsloth-zoo": "Unsloth",
}

Seen = set[tuple[LossFinding, str]]  # each finding, with each severity of the failures that it claims


def render(reports: dict[str, Report], confirmed: dict[str, dict[str, tuple[str, str]]]) -> str:
    seen = {name: _seen(report) for name, report in reports.items()}
    everywhere: Seen = set().union(*seen.values())
    numbers = {finding: number for number, finding in enumerate(_gravest_first(everywhere), 1)}
    machine = next(iter(reports.values())).environment
    lines = [
        "# Libraries",
        "<!-- Written by `python -m libraries`. -->",
        _wrap(
            f"Each library ran `conformance check NAME {FLAGS}` on a CPU, at the world sizes in its row, with torch "
            f"{machine['torch']} and Python {machine['python']}. None ran on a GPU. `python -m libraries --world-sizes "
            "LIST` builds a pinned environment for each and writes this page; it fails if a failure has no confirmed "
            "cause."
        ),
        _table(
            ["Name", "Version", "World sizes", *(f"`{severity}`" for severity in SEVERITIES)],
            [
                [f"`{name}`", _version(reports[name]), _worlds(reports[name]), *_cells(seen[name], numbers)]
                for name in sorted(reports, key=lambda name: _gravity(seen[name]))
            ],
        ),
        _wrap(
            "The columns are the [severities](checks.md#severity) that the suite gave the failures, and the gravest "
            "rows come first. A number is a finding below, and is in two columns if its failures differ in severity, "
            "except that one which is `wrong` is not also listed as `imprecise`. A dash means that a column has no "
            "finding. Libraries that compute in fp32 by design are not checked in fp64, and those that only reduce "
            "each token's loss are checked in fp32 alone."
        ),
        _wrap(NAMES),
        _table(["Name", "Function"], [list(row) for row in FUNCTIONS.items()]),
        _wrap(APEX),
        "## Bridges and notes",
        _table(["Name", "Note"], [[", ".join(names), note] for note, names in _notes(reports).items()]),
        "## Findings",
        _wrap(
            "Each was confirmed by a script that doesn't use the suite: `python libraries/confirm/SCRIPT NAME`. In an "
            "input, `|` is the shard boundary, and a loss that is not sharded gets both sides. Values are the last "
            "rank's. A severity says what the loss does, and not whether its authors meant it: the text says so "
            "where the library's source shows a choice."
        ),
    ]
    for finding, number in numbers.items():
        alike = defaultdict(list)
        for name, values in confirmed[finding.script].items():
            alike[values].append(f"`{name}`")
        script = f"[`{finding.script}.py`](../libraries/confirm/{finding.script}.py)"
        severities = ", ".join(f"`{severity}`" for severity in SEVERITIES if (finding, severity) in everywhere)
        lines += [
            f"### {number}. {finding.title}",
            _wrap(f"Severity: {severities}. Input: {finding.example}. Script: {script}. {finding.remark}"),
            _table(["Library", "Gives", "Right"], [[", ".join(names), *values] for values, names in alike.items()]),
        ]
    return "\n\n".join(lines) + "\n"


def summary(reports: dict[str, Report]) -> str:
    """A table with a row for each library, in which a finding counts by the gravest severity that it has there."""
    seen: dict[str, Seen] = defaultdict(set)
    for report in reports.values():
        distribution = next(iter(report.environment["libraries"].values())).split()[0]
        seen[LIBRARY_NAMES.get(distribution, distribution)] |= _seen(report)
    rows = []
    for library in sorted(seen, key=lambda library: _gravity(seen[library])):
        titles: dict[str, list[str]] = defaultdict(list)
        for finding, severity in _gravest_first(seen[library]).items():
            if finding.short_title not in titles[severity]:  # related findings share one
                titles[severity].append(finding.short_title)
        wrong = "; ".join(titles.pop("wrong", ()))
        others = "; ".join(f"{', '.join(each)} (`{severity}`)" for severity, each in titles.items())
        rows.append([library, wrong or "nothing found", others or "nothing found"])
    return _table(["Library", "Wrong", "Less grave"], rows)


def _seen(report: Report) -> Seen:
    claims = ((explain(run, result), result.severity) for run in report.runs for result in run.failures)
    seen = {(finding, severity) for finding, severity in claims if finding and severity}
    # A wrong formula can be within the 16-bit tolerance on some inputs, which does not make it a matter of precision.
    return seen - {(finding, "imprecise") for finding, severity in seen if severity == "wrong"}


def _gravest_first(seen: Seen) -> dict[LossFinding, str]:
    """Each finding and its gravest severity."""
    gravest: dict[LossFinding, str] = {}
    for finding, severity in sorted(seen, key=lambda each: (order(each[1]), FINDINGS.index(each[0]))):
        gravest.setdefault(finding, severity)
    return gravest


def _gravity(seen: Seen) -> list[int]:
    """A sort key that puts first the most findings of the gravest severity, then of the next."""
    counts = Counter(_gravest_first(seen).values())
    return [-counts[severity] for severity in SEVERITIES]


def _cells(seen: Seen, numbers: dict[LossFinding, int]) -> list[str]:
    return [
        ", ".join(str(number) for finding, number in numbers.items() if (finding, severity) in seen) or "-"
        for severity in SEVERITIES
    ]


def _version(report: Report) -> str:
    return next(iter(report.environment["libraries"].values())).split()[-1]


def _worlds(report: Report) -> str:
    """Those that ran in full: a few cases also run on smaller groups."""
    sizes = {run.ranks for run in report.runs for r in run.results if r.status in JUDGED and r.world_size == run.ranks}
    return ", ".join(map(str, sorted(sizes)))


def _notes(reports: dict[str, Report]) -> dict[str, list[str]]:
    """Each note, and the names that have it."""
    names = defaultdict(list)
    for name, report in reports.items():
        skipped = Counter(result.message for result in report.results if result.status == "skipped")
        notes = list(dict.fromkeys(note for run in report.runs for note in run.notes if "declare" not in note))
        notes += [f"{count} results skipped: {why}" for why, count in skipped.items()]
        notes += [f"left out: {what}" for what in report.left_out if what.startswith("what -k")]
        for note in notes:
            names[note].append(f"`{name}`")
    return names


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _wrap(text: str) -> str:
    return textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False)
