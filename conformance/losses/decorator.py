"""``conformance.adapter``: reading a declaration, and refusing a wrong one where it is written."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from conformance.core import ids, keywords, registry
from conformance.core.declaration import DTYPES, MESH_DIMS, REDUCTIONS, Adapter, Shard, SplitRule, chunk_sizes
from conformance.core.errors import DeclarationError, suggest

if TYPE_CHECKING:
    import torch

# Words in `supports` whose keyword has another name, or that have none.
_KEYWORDS = {"token_temperature": "temperature", "padded": "vocab_size", "packed": "cu_seqlens"}
_NO_KEYWORD = ("uneven", "soft_labels", "partial")


def adapter(
    layout: str = "vocab",
    *,
    operation: str = "cross_entropy",
    head: str | None = None,
    supports: Iterable[str] = (),
    reductions: Iterable[str] = ("none",),
    returns: Sequence[str] = ("loss",),
    conventions: Mapping[str, str] | None = None,
    dtypes: Iterable["torch.dtype | str"] | None = None,
    devices: Iterable["torch.device | str"] | None = None,
    world_sizes: Iterable[int] | None = None,
    mesh_dims: Iterable[str] = ("tp",),
    groups: str = "any",
    split: str | SplitRule = "any",
    setup: Callable[[Shard], Any] | None = None,
    context: Callable[[Shard], AbstractContextManager[Any]] | None = None,
    env: Mapping[str, str] | None = None,
    cpu_env: Mapping[str, str] | None = None,
    imports: str | Sequence[str] = (),
    note: str | None = None,
    name: str | None = None,
    **unknown: object,
) -> Callable[[Callable[..., Any]], Adapter]:
    """Declare what a loss takes and returns, so that the suite can check it. See ``docs/check-a-loss/adapters.md``."""
    from conformance.losses.heads import HEADS  # imported late: these import torch, and `import conformance` must not
    from conformance.losses.layouts import LAYOUTS
    from conformance.losses.operations import OPERATIONS

    if callable(layout):
        raise DeclarationError('adapter needs its parentheses: write @conformance.adapter(layout="vocab")')
    for keyword in unknown:
        known = set(inspect.signature(adapter).parameters) - {"unknown"}
        raise DeclarationError(f"adapter has no keyword {keyword!r}{suggest(keyword, known)}")
    if isinstance(returns, set | frozenset) and len(returns) > 1:
        raise DeclarationError("returns must be a tuple, in the order of the values returned, not a set")
    if not callable(split):
        keywords.one_of("split", split, ("any", "chunk"))
    computed = OPERATIONS[keywords.one_of("operation", operation, OPERATIONS)]
    sharding, implied_head = ids.layout_and_head(keywords.one_of("layout", layout, [*LAYOUTS, "linear"]))
    laid_out, source = LAYOUTS[sharding], HEADS[implied_head if head is None else keywords.one_of("head", head, HEADS)]
    if implied_head not in ("logits", source.name):
        raise DeclarationError(f"layout='linear' means layout='vocab' with head='linear', so head cannot be {head!r}")
    for chosen, layouts in ((operation, computed.layouts), (f"head={source.name!r}", source.layouts)):
        if sharding not in (layouts or LAYOUTS):
            raise DeclarationError(f"{chosen} has no {sharding} layout; choose from {', '.join(layouts or ())}")
    # One declaration may be reused for several layouts, so the features of every layout are accepted here.
    features = computed.features.union(*(each.features for each in LAYOUTS.values()))
    offered = [each.conventions for each in LAYOUTS.values()] + [each.conventions for each in HEADS.values()]
    choices = {key: values for conventions_of in offered for key, values in conventions_of.items()}
    choices |= {**laid_out.conventions, **computed.conventions}
    fields: dict[str, Any] = {
        "operation": operation,
        "layout": layout,
        "head": source.name,
        "supports": frozenset(keywords.some_of("supports", supports, features, may_be_empty=True)),
        "reductions": frozenset(keywords.some_of("reductions", reductions, REDUCTIONS)),
        "returns": keywords.some_of("returns", returns, computed.returns),
        "conventions": keywords.conventions({} if conventions is None else conventions, choices),
        "mesh_dims": frozenset(keywords.some_of("mesh_dims", mesh_dims, MESH_DIMS)),
        "groups": keywords.one_of("groups", groups, ("any", "contiguous")),
        "split": split if callable(split) else chunk_sizes if split == "chunk" else None,
        **keywords.shared(DTYPES, dtypes, devices, world_sizes, setup, context, env, cpu_env, imports, note, name),
    }
    if len(set(fields["returns"])) < len(fields["returns"]):
        raise DeclarationError(f"returns names a value twice: {fields['returns']}")
    if fields["returns"] == ("softmax",):
        raise DeclarationError("returns needs 'loss', 'log_probs' or 'entropy': the softmax has no gradient")
    if "loss" not in fields["returns"] and fields["reductions"] != {"none"}:
        raise DeclarationError("reductions apply to the loss, but returns has no 'loss'")

    def declare(function: Callable[..., Any]) -> Adapter:
        declared = Adapter(function, keywords.name_of(function, name, "adapter"), **fields)
        if refusal := laid_out.refusal(declared):
            raise DeclarationError(refusal)
        tensors = [spec.name for spec in computed.arguments(source.name, declared.conventions)]
        options = sorted({_KEYWORDS.get(word, word) for word in declared.supports if word not in _NO_KEYWORD})
        keywords.check_call(declared, [*tensors, "shard"], options + ["reduction"] * (declared.reductions != {"none"}))
        registry.announce(declared)
        return declared

    return declare
