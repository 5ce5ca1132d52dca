"""Keeping ignored tokens out of a fused loss's products."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from impls.kernels import checksums, torch_internals
from impls.kernels.options import Options, for_tokens


def can_skip(target: Tensor, wanted: bool | None, options: Options) -> bool:
    """Return whether a fused loss drops ignored tokens before its matmuls. ``wanted`` is ``skip_ignored``.

    Dropping them reads the target on the host, which is not possible while a graph is traced or captured.
    """
    if not (wanted is None or isinstance(wanted, bool)):
        raise TypeError(f"skip_ignored must be True, False or None, got {wanted!r}")
    if not options.ignores or not (target.is_cpu if wanted is None else wanted):
        return False
    if torch.compiler.is_compiling() or get_proxy_mode() is not None or not torch_internals.is_plain(target):
        return False
    return not (target.device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def without_ignored(
    loss_of: Callable[..., Any], states: Sequence[Tensor], target: Tensor, skips: bool, options: Options
) -> Any:
    """Call ``loss_of(*states, target, options)`` so that ignored tokens cannot affect any gradient.

    ``states`` are hidden states ``[..., D]``. With ``skips``, the ignored tokens are dropped before the call, and get 0
    in per-token results. Without it, their rows of the first state are set to 0.
    """
    if not skips:
        if options.ignores and torch.is_grad_enabled():  # the logits' gradient is 0 there, but 0 times NaN is NaN
            states = [torch.where((target != options.ignore_index).unsqueeze(-1), states[0], 0), *states[1:]]
        return loss_of(*states, target, options)

    kept = (target.flatten() != options.ignore_index).nonzero().flatten()
    if len(kept) == target.numel():
        return loss_of(*states, target, options)
    rows = [each.reshape(target.numel(), each.shape[-1]).index_select(0, kept) for each in states]
    # The ranks compare which tokens they kept too.
    found = loss_of(*rows, target.flatten()[kept], checksums.including(for_tokens(options, kept), kept.double()))

    def scattered(values: Tensor) -> Tensor:
        return values.new_zeros(target.shape).put(kept, values)  # no view: FSDP2 loses its hook if one is changed

    if options.reduction != "none":
        return found
    return tuple(map(scattered, found)) if isinstance(found, tuple) else scattered(found)
