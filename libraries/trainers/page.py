"""The text of docs/check-training/real-trainers.md."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from conformance.report.model import JUDGED
from conformance.report.report import Report
from libraries import prose
from libraries.findings import Finding
from libraries.running import Outcome
from libraries.trainers.findings import FINDINGS

STEPS = {
    "`impls-step-*`": "our losses under DDP, fused with the head under DDP, under FSDP2, and under FSDP2 with tensor "
    "and context parallelism.",
    "`hf-trainer`": "transformers' `Trainer` with DDP, on a tiny Llama. `-fsdp2` has `fsdp=True`, and `-local-count` "
    "has `average_tokens_across_devices=False`.",
    "`trl-sft`": "`SFTTrainer` on the same Llama.",
    "`hf-trainer-moe`, `trl-sft-moe`": "the same two on a tiny Mixtral with its auxiliary loss, against themselves.",
    "`trl-dpo`": "`DPOTrainer` with its default loss, against itself.",
    "`trl-grpo`": '`GRPOTrainer` with its default `loss_type="dapo"`, against itself. A suffix is another loss type.',
    "`accelerate`, `lightning`": "their accumulation loops with DDP, on a mean loss. `accelerate-token-count` divides "
    "by the global count.",
    "`deepspeed-zero*`": "DeepSpeed's engine, on a loss that is divided by the global count.",
    "`deepspeed-ulysses-*`": "the same with `UlyssesSPAttentionHF` and its data loader, on the Llama and 2 ranks.",
}
LIMITS = (
    'A step that is checked "against itself" is compared with the same trainer on one rank with one micro-batch. A '
    "pass shows that the split does not change it, not that its formula is right. Each takes one step, so GRPO's "
    "ratio is 1, and clips its gradient as it does by default. DeepSpeed's updates are in flat buffers, and are not "
    "judged. Not run: sampling and vLLM, each library's own mixed precision, offloading, and DeepSpeed's fused "
    "optimizers and CUDA streams."
)


@dataclass
class Row:
    """One trainer at one version."""

    name: str
    report: Report
    confirmed: dict[Finding, Outcome] = field(default_factory=dict)

    @property
    def label(self) -> str:
        _, version = prose.distribution_and_version(self.report)
        return f"`{self.name}` {version}"


def render(rows: list[Row]) -> str:
    headings = numbered(FINDINGS, rows)
    blocks = [
        "# Real trainers",
        "<!-- Written by `python -m libraries.trainers`. -->",
        prose.wrap(
            f"What `conformance check NAME {prose.FLAGS}` finds in real [training steps](trainers.md), "
            f"{prose.setting(rows[0].report)}. None ran on a GPU. `python -m libraries.trainers --world-sizes LIST` "
            "builds pinned environments and writes this page; it fails if a failure has no confirmed cause."
        ),
        prose.table(
            ["Name and version", "Ranks", "Result"],
            [[row.label, prose.world_sizes(row.report), _result(row, headings)] for row in rows],
        ),
        "## Findings",
        prose.wrap(
            "Each is confirmed without the suite, by `python libraries/confirm_trainers/SCRIPT NAME`. That takes one "
            "step of SGD and solves for the weight that each term of the loss had in the update. The right weight is "
            "the one in a single batch on one rank. A wrong answer is silent; a design choice is made on purpose or "
            "left to the user."
        ),
        *sections(headings, rows, "confirm_trainers"),
        "## What each name runs",
        prose.bullets(f"{names}: {step}" for names, step in STEPS.items()),
        prose.wrap(LIMITS),
        "## Settings, and stand-ins for a GPU",
        prose.notes({row.name: row.report for row in rows}),
    ]
    return "\n\n".join(blocks) + "\n"


def numbered(findings: list[Finding], rows: Sequence[Row]) -> dict[Finding, str]:
    """Return the heading of each finding that some row has confirmed."""
    confirmed = [finding for finding in findings if any(finding in row.confirmed for row in rows)]
    return {finding: f"{number}. {finding.title}" for number, finding in enumerate(confirmed, 1)}


def sections(headings: dict[Finding, str], rows: Sequence[Row], scripts: str) -> Iterator[str]:
    for finding, heading in headings.items():
        outcomes = {row.label: row.confirmed[finding] for row in rows if finding in row.confirmed}
        evidence = prose.evidence(finding.example, finding.shown, outcomes)
        yield f"### {heading}"
        yield prose.wrap(f"{finding.kind}. {evidence} {finding.remark} {prose.script_link(scripts, finding.script)}")


def _result(row: Row, headings: dict[Finding, str]) -> str:
    judged = [run for run in row.report.runs if any(result.status in JUDGED for result in run.results)]
    if not row.confirmed:
        return f"passes {len(judged)} cases"
    links = []
    for finding, heading in headings.items():
        if finding in row.confirmed:
            links.append(f"[{finding.kind.lower()}]({prose.anchor(heading)})")
    return f"**fails** {sum(run.failed for run in judged)} of {len(judged)}: {', '.join(links)}"
