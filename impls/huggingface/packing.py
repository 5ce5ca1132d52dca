"""Finding ``cu_seqlens`` for a batch that transformers has packed. Only ``ahead`` and ``mean_over`` need it.

Transformers' collators mask each document's first label, which is enough for a shift of 1 and a mean over tokens.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from impls.huggingface import options as loss_options
from impls.huggingface.conditions import require

_PASS_THEM = "pass the documents' boundaries along the whole row as cu_seqlens= in the model's call"


def with_documents(
    options: dict[str, Any], cu_seq_lens: Tensor | None, inputs: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Return ``options`` with the ``cu_seqlens`` that the model's call implies, if they need it and lack it.

    ``inputs`` holds the call's ``position_ids`` and ``attention_mask``, or is None if the call was not seen.
    """
    needing = loss_options.in_use(options, loss_options.BY_DOCUMENT)
    if not needing or options.get("cu_seqlens") is not None:
        return options
    if cu_seq_lens is not None:
        return options | {"cu_seqlens": cu_seq_lens}
    if inputs is None:
        raise ValueError(
            f"{needing[0]} must know whether the batch is packed, but the loss was called outside the model's hooks, "
            f"which read position_ids. Call model(...), not model.forward(...), or {_PASS_THEM}"
        )
    position_ids, sp_group = inputs.get("position_ids"), options.get("sp_group")
    if position_ids is None:
        return options
    if position_ids.ndim != 2:
        raise ValueError(f"{needing[0]} cannot read documents from {position_ids.ndim}-D position_ids: {_PASS_THEM}")
    is_token = _is_token(position_ids, inputs.get("attention_mask"))
    position_ids = position_ids.expand_as(is_token)
    step, distance = _since_the_last_token(position_ids, is_token)
    goes_back = (distance > 0) & (step < 1)
    if sp_group is not None and sp_group.size() > 1:
        starts_here = goes_back if sp_group.rank() == 0 else goes_back | (is_token & (position_ids == 0))
        require(
            ~starts_here.any(),
            f"position_ids show packed documents, but under sp_group a rank sees only a part of them: {_PASS_THEM}",
        )
        return options
    return options | {"cu_seqlens": _boundaries(goes_back | ((distance > 0) & (step > distance)))}


def _is_token(position_ids: Tensor, attention_mask: Any) -> Tensor:
    """Return ``[B, S]``, False at padding. Only a 2-D mask shows that: any other says what attends to what."""
    if isinstance(attention_mask, Tensor) and attention_mask.ndim == 2:
        return attention_mask[:, -position_ids.shape[1] :].to(position_ids.device) != 0  # cached positions come first
    return torch.ones_like(position_ids, dtype=torch.bool)


def _since_the_last_token(position_ids: Tensor, is_token: Tensor) -> tuple[Tensor, Tensor]:
    """Return how far each position id is past the previous token's, and how many columns back that token lies.

    Padding has arbitrary ids, so it is skipped. The distance is 0 at padding and at a row's first token.
    """
    columns = torch.arange(position_ids.shape[1], device=position_ids.device)
    last = F.pad(columns.where(is_token, -1).cummax(1).values[:, :-1], (1, 0), value=-1)
    step = position_ids - position_ids.gather(1, last.clamp(min=0))
    return step, (columns - last).where(is_token & (last >= 0), 0)


def _boundaries(restarts: Tensor) -> Tensor:
    """Turn ``restarts[B, S]``, true where a document starts, into ``cu_seqlens``, padded to avoid a host sync."""
    is_alike = (restarts == restarts[:1]).all()
    require(
        is_alike,
        "position_ids show rows that are packed differently, but ahead and mean_over need the same documents in "
        "every row: flatten the batch into one row",
    )
    length = restarts.shape[1]
    starts = torch.arange(length, device=restarts.device).where(restarts[0], length)
    boundaries = F.pad(starts.sort().values, (1, 0))  # column 0 is no restart, so the last of them is the length
    return boundaries.where(is_alike, -1)  # which the loss refuses, should a compiler drop the assert
