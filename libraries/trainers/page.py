"""The text of docs/check-training/real-trainers.md."""

from collections import defaultdict
from dataclasses import dataclass, field

from conformance.report.model import JUDGED
from conformance.report.report import Report
from libraries.findings import Finding
from libraries.page import FLAGS, _notes, _table, _version, _worlds, _wrap
from libraries.trainers.findings import FINDINGS

STEPS = {
    "`impls-step-*`": "Our losses under DDP, fused with the head under DDP, under FSDP2, and under FSDP2 with tensor "
    "and context parallelism.",
    "`hf-trainer`": "transformers' `Trainer` with DDP, on a tiny Llama. `-fsdp2` has `fsdp=True`, and `-local-count` "
    "has `average_tokens_across_devices=False`.",
    "`trl-sft`": "`SFTTrainer` on the same Llama.",
    "`hf-trainer-moe`, `trl-sft-moe`": "The same two on a tiny Mixtral with its auxiliary loss, against themselves.",
    "`trl-dpo`": "`DPOTrainer` with its default loss, against itself.",
    "`trl-grpo`": '`GRPOTrainer` with its default `loss_type="dapo"`, against itself. A suffix is another loss type.',
    "`accelerate`, `lightning`": "Their accumulation loops with DDP, on a mean loss. `accelerate-token-count` divides "
    "by the global count.",
    "`deepspeed-zero*`": "DeepSpeed's engine, on a loss that is divided by the global count.",
    "`deepspeed-ulysses-*`": "The same with `UlyssesSPAttentionHF` and its data loader, on the Llama and 2 ranks.",
}
LIMITS = (
    "A step that is checked against itself (the same trainer on one rank with one micro-batch) passes "
    "if the split does not change it, which does not show that its "
    "formula is right. Only the first step is checked, so GRPO's ratio is 1 and nothing is clipped. Not run: sampling "
    "and vLLM, each library's own mixed precision, offloading, and DeepSpeed's fused optimizers and CUDA streams."
)


@dataclass
class Row:
    """One trainer at one version."""

    name: str
    report: Report
    printed: dict[Finding, tuple[str, str]] = field(default_factory=dict)  # what each script got, and what is right


def render(rows: list[Row]) -> str:
    findings = [finding for finding in FINDINGS if any(finding in row.printed for row in rows)]
    machine, notes = rows[0].report.environment, _notes({row.name: row.report for row in rows})
    lines = [
        "# Real trainers",
        "<!-- Written by `python -m libraries.trainers`. -->",
        _wrap(
            f"Each [training step](trainers.md) ran `conformance check NAME {FLAGS}` on a CPU, at the world sizes in "
            f"its row, with torch {machine['torch']} and Python {machine['python']}. None ran on a GPU. `python -m "
            "libraries.trainers --world-sizes LIST` builds pinned environments and writes this page; it fails if a "
            "failure has no confirmed cause."
        ),
        _table(
            ["Name", "Version", "World sizes", "Result"],
            [[f"`{row.name}`", _version(row.report), _worlds(row.report), _result(row, findings)] for row in rows],
        ),
        _wrap(f"A number in brackets is a finding below. {LIMITS}"),
        "## What the names run",
        _table(["Name", "Step"], [list(each) for each in STEPS.items()]),
        "## Stand-ins for a GPU, and settings",
        _table(["Name", "Note"], [[", ".join(names), note] for note, names in notes.items()]),
        "## Findings",
        _wrap(
            "Each was confirmed by a script that doesn't use the suite: `python libraries/confirm_trainers/SCRIPT "
            "NAME`. It takes one step of SGD, and solves for the weight that each term of the loss had in the update. "
            '"Unsplit" is its weight in one batch on one rank. A wrong answer is silent, and a design choice is one '
            "that the library makes on purpose or leaves to its user."
        ),
    ]
    for number, finding in enumerate(findings, 1):
        alike = defaultdict(list)
        for row in (each for each in rows if finding in each.printed):
            alike[row.printed[finding]].append(f"`{row.name}` {_version(row.report)}")
        script = f"[`{finding.script}.py`](../libraries/confirm_trainers/{finding.script}.py)"
        lines += [
            f"### {number}. {finding.title}",
            _wrap(f"{finding.kind}. Input: {finding.example}. Script: {script}. {finding.remark}"),
            _table(["Trainer", "Gives", "Unsplit"], [[", ".join(names), *values] for values, names in alike.items()]),
        ]
    return "\n\n".join(lines) + "\n"


def _result(row: Row, findings: list[Finding]) -> str:
    judged = [run for run in row.report.runs if any(result.status in JUDGED for result in run.results)]
    if not row.printed:
        return f"passes {len(judged)} cases"
    kinds = [f"{each.kind.lower()} ({number})" for number, each in enumerate(findings, 1) if each in row.printed]
    return f"**fails** {sum(bool(run.failures) for run in judged)} of {len(judged)} cases: {', '.join(kinds)}"
