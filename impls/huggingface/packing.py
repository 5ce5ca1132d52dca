"""The documents of a batch that transformers has packed, for the options that depend on them.

Its collators mask each document's first label, which is enough for a shift of 1 and a mean over tokens.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_USUAL = {"ahead": 1, "mean_over": "tokens"}


def unusual(options: Mapping[str, Any]) -> list[str]:
    """Return the options that need the documents' boundaries, and another divisor than the count of next tokens."""
    return [name for name, usual in _USUAL.items() if options.get(name, usual) != usual]


def with_documents(options: dict[str, Any], cu_seq_lens: Tensor | None, position_ids: Tensor | None) -> dict[str, Any]:
    """Return ``options`` with the ``cu_seqlens`` that the model's own keywords imply, if they need it and lack it."""
    if not unusual(options) or options.get("cu_seqlens") is not None:
        return options
    # Under sp_group, a rank's position ids show only a part of the row.
    if cu_seq_lens is None and position_ids is not None and position_ids.ndim == 2 and options.get("sp_group") is None:
        cu_seq_lens = _boundaries(position_ids)
    return options | {"cu_seqlens": cu_seq_lens}


def _boundaries(position_ids: Tensor) -> Tensor:
    """Find where ``position_ids[B, S]`` restart, with no host sync: the unused boundaries make empty documents."""
    restarts, length = position_ids.diff() != 1, position_ids.shape[1]
    fits = (restarts == restarts[:1]).all()
    if position_ids.is_cpu and not torch.compiler.is_compiling() and not fits:
        raise ValueError(
            "position_ids show rows that are packed differently, but ahead and mean_over need the same documents in "
            "every row: flatten the batch into one row"
        )
    inner = torch.arange(1, length, device=position_ids.device).where(restarts[0], length).sort().values
    return F.pad(F.pad(inner, (1, 0)), (0, 1), value=length).where(fits, -1)  # -1 makes the loss NaN
