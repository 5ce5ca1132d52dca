"""The option names that ``fuse_head`` and ``CausalLMLoss`` accept, and which of them change the loss's value."""

import difflib
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from impls.kernels import torch_internals
from impls.next_token import linear_next_token_cross_entropy, next_token_cross_entropy

_FROM_THE_MODEL = {"logits", "hidden", "weight", "bias", "labels", "shift", "num_tokens"}
_NOT_OPTIONS = _FROM_THE_MODEL | {"return_predictions"}  # a model's loss is one tensor
_FUSED_PARAMETERS = inspect.signature(linear_next_token_cross_entropy).parameters
OF_LOGITS = set(inspect.signature(next_token_cross_entropy).parameters) - _NOT_OPTIONS
FUSED = set(_FUSED_PARAMETERS) - _NOT_OPTIONS
_DEFAULTS = {name: parameter.default for name, parameter in _FUSED_PARAMETERS.items()}

# With these alone, the loss is still the model's own. `combine` and `order` mean something only beside a group.
_NEUTRAL = {"backend", "chunk_size", "recompute", "skip_ignored", "inplace_backward", "validate", "combine", "order"}
BY_DOCUMENT = ("ahead", "mean_over")  # these need the boundaries of packed documents
COUNTED_OTHERWISE = (*BY_DOCUMENT, "class_weight", "ignore_index")  # Trainer's count is not their mean's divisor
OF_THE_BATCH = ("num_tokens", "cu_seqlens", "token_weight")  # these change with each call, which may pass them
TOKEN_GROUPS = ("dp_group", "sp_group")


def check(function: str, options: Iterable[str], known: set[str]) -> None:
    if unknown := sorted(set(options) - known):
        raise TypeError(f"{function} takes no {unknown[0]!r}; it takes {', '.join(sorted(known))}")


def in_use(options: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    """Return those of ``names`` to which ``options`` gives a value other than None or the default."""
    return [name for name in names if not _is_default(options.get(name), _DEFAULTS[name])]


def _is_default(value: object, default: object) -> bool:
    return value is None or (isinstance(value, (int, float, str)) and value == default)


def changing_the_loss(options: Mapping[str, Any]) -> list[str]:
    """Return the names of the options that make the loss differ from the model's own."""
    return in_use(options, sorted(set(options) - _NEUTRAL))


@torch_internals.run_while_tracing
def nearly_spelt_by(name: str) -> str:
    """Return the option of which ``name`` looks like a misspelling, or "" if there is none.

    ``cu_seqlens`` is never suggested, since attention has keywords of its own that resemble it.
    """
    return "".join(difflib.get_close_matches(name, OF_LOGITS - {"cu_seqlens"}, n=1, cutoff=0.9))
