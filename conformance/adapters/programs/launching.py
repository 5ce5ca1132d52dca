"""Lines for the shell that start a program in this environment."""

import shlex
import sys
from pathlib import Path

SCRIPTS = Path(__file__).parent / "scripts"
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}


def quoted(path: Path | str) -> str:
    return shlex.quote(str(path))


def torchrun(ranks: int, *words: str) -> str:
    launcher = f"{quoted(sys.executable)} -m torch.distributed.run --standalone --nproc-per-node {ranks}"
    return " ".join(filter(None, (launcher, *words)))
