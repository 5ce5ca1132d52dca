"""``validate=True``: one more collective, which checks that all ranks were called alike."""

import json
import zlib
from collections.abc import Callable

import torch
from torch import Tensor

from impls.groups import Groups, all_gather
from impls.options import Options

# One size on every rank, whatever its arguments: collectives of unequal sizes are undefined.
_MESSAGE_BYTES = 4096


def agree(check: Callable[[], dict[str, object]], options: Options, groups: Groups, like: object) -> None:
    """Raise on every rank if ``check`` raises on any, or if what it returns or the options differ."""
    if not groups or not isinstance(like, Tensor):
        check()
        return
    facts: dict[str, str]
    try:
        named = check()
        named |= {name: value for name, value in vars(options).items() if name not in named}
        facts = {name: _fingerprint(value) for name, value in named.items() if name != "backend"}
    except (TypeError, ValueError) as error:
        facts = {"error": str(error)[:300], "type": type(error).__name__}
    message = bytearray(json.dumps(facts).encode().ljust(_MESSAGE_BYTES))
    gathered = all_gather(torch.frombuffer(message, dtype=torch.uint8).to(like.device), groups)
    ranks = [json.loads(row.tobytes()) for row in gathered.cpu().numpy()]
    for rank, theirs in enumerate(ranks):
        if "error" in theirs:
            kind = TypeError if theirs["type"] == "TypeError" else ValueError
            raise kind(f"on rank {rank}: {theirs['error']}")
    for rank, theirs in enumerate(ranks):
        for name, value in ranks[0].items():
            if theirs[name] != value:
                raise ValueError(
                    f"{name} must match across ranks, but differs: {value} on rank 0, {theirs[name]} on rank {rank}"
                )


def _fingerprint(value: object) -> str:
    if isinstance(value, Tensor):
        return f"values with checksum {zlib.crc32(value.detach().double().cpu().numpy().tobytes()):08x}"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)[:200]
