"""The flags that ``conformance check`` and the pytest plugin share. Under pytest, ``--seed`` is ``--xent-seed``."""

from typing import Any

from conformance.core.settings import BACKENDS, DEVICES, LEVELS
from conformance.core.severities import SEVERITIES

# By the name of the setting. A flag that is not given is None, and the default in `Settings` holds.
FLAGS: dict[str, dict[str, Any]] = {
    "level": {"choices": LEVELS, "help": "how thorough a set of cases to run (default: standard)"},
    "world_sizes": {"metavar": "1,2,4", "help": "numbers of ranks; default: 1,2,3,4, and 8 at level full"},
    "backend": {"choices": BACKENDS, "help": "the default, auto, is NCCL with a GPU for each rank, and otherwise gloo"},
    "device": {"choices": DEVICES, "help": "where the tensors live; with cuda, ranks share GPUs if there are too few"},
    "require_gpus": {"type": int, "metavar": "N", "help": "exit 2 unless at least N GPUs are available"},
    "seed": {"type": int, "metavar": "N", "help": "random seed of the inputs (default: 0)"},
    "timeout": {"type": float, "metavar": "SECONDS", "help": "time limit for one forward and backward (default: 60)"},
    "strict": {"action": "store_true", "help": "do not widen the tolerance by PyTorch's own error in that dtype"},
    "logits": {"metavar": "FILE", "help": "add cases from a .pt, .safetensors or .npz file with logits and targets"},
    "fail_on": {"metavar": "wrong,refuses", "help": f"the severities that fail the run: {', '.join(SEVERITIES)} (all)"},
    "baseline": {"metavar": "FILE", "help": "a TOML file of known failures"},
}
