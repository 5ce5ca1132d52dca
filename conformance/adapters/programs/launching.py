"""Lines for the shell that start a program in this environment."""

import shlex
import sys
from pathlib import Path

from conformance.training.programs.declaration import Split

SCRIPTS = Path(__file__).parent / "scripts"
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}


def quoted(path: Path | str) -> str:
    return shlex.quote(str(path))


def torchrun(split: Split, *words: str) -> str:
    """Return the command that starts the split's ranks with these words, and then the split's own flags."""
    launcher = f"{quoted(sys.executable)} -m torch.distributed.run --standalone --nproc-per-node {split.ranks}"
    return " ".join(filter(None, (launcher, *words, split.shared, split.flags)))
