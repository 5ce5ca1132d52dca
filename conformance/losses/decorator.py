"""``conformance.adapter``: reading a declaration, and refusing a wrong one where it is written."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from conformance.core import keywords, registry
from conformance.core.declaration import DTYPES, Shard
from conformance.core.errors import DeclarationError
from conformance.losses.declaration import MESH_DIMS, REDUCTIONS, Adapter, SplitRule, chunk_sizes, layout_and_head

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
    """Declare what a loss takes and returns, so that the suite can call it and check it.

    Args:
        layout: How the input is sharded: "vocab", "sequence", "mesh" or "batch". "linear" is "vocab" with that head.
        operation: What the loss computes: "cross_entropy", "distillation" or "top_k_distillation".
        head: "logits" if the function gets logits, or "linear" if it gets the hidden states and the head's weight.
        supports: The options and kinds of input that it takes, such as "label_smoothing" or "uneven".
        reductions: Any of "none", "mean" and "sum". A case that prefers one that you lack uses one that you have.
        returns: Any of "loss", "log_probs", "entropy" and "softmax", in the order of the returned tuple.
        conventions: Your choice where libraries rightly differ, such as ``{"smoothing": "others"}``.
        dtypes: Torch dtypes, or names such as "bf16"; all four by default. Leave out fp64 if it calls ``.float()``.
        devices: "cpu", "cuda", or by default both.
        world_sizes: The group sizes that it takes; any by default.
        mesh_dims: Which of "dp", "sp" and "tp" may shard the input, in the "mesh" and "batch" layouts.
        groups: "contiguous" if the library builds its own groups from neighbouring ranks.
        split: How the library splits uneven sizes: "chunk", or a function ``(total, ranks)`` that gives the sizes.
        setup: ``setup(shard)`` runs once in new processes for each group. A generator tears down after its ``yield``.
        context: ``context(shard)`` gives a context manager to enter around forward and backward.
        env: Environment variables for the ranks, set before torch is imported.
        cpu_env: More of them, set only when the ranks run on CPUs.
        imports: Modules for the ranks to import before the first call.
        note: A line for the report, such as what the adapter stands in for.
        name: The name in reports; by default the function's.
    """
    from conformance.losses.heads import HEADS  # imported late: these import torch, and `import conformance` must not
    from conformance.losses.layouts import LAYOUTS
    from conformance.losses.operations import OPERATIONS

    if callable(layout):
        raise DeclarationError('adapter needs its parentheses: write @conformance.adapter(layout="vocab")')
    keywords.refuse_unknown(adapter, unknown)
    if isinstance(returns, set | frozenset) and len(returns) > 1:
        raise DeclarationError("returns must be a tuple, in the order of the values returned, not a set")
    if not callable(split):
        keywords.one_of("split", split, ("any", "chunk"))
    computed = OPERATIONS[keywords.one_of("operation", operation, OPERATIONS)]
    sharding, implied_head = layout_and_head(keywords.one_of("layout", layout, [*LAYOUTS, "linear"]))
    head = implied_head if head is None else keywords.one_of("head", head, HEADS)
    if implied_head not in ("logits", head):
        raise DeclarationError(f"layout='linear' means layout='vocab' with head='linear', so head cannot be {head!r}")
    for chosen, layouts in ((operation, computed.layouts), (f"head={head!r}", HEADS[head].layouts)):
        if layouts and sharding not in layouts:
            raise DeclarationError(f"{chosen} has no {sharding} layout; choose from {', '.join(layouts)}")
    # One declaration may be reused for several layouts, so the features and conventions of all are accepted here.
    features = computed.features.union(*(other.features for other in LAYOUTS.values()))
    choices: dict[str, tuple[str, ...]] = {}
    for part in (*LAYOUTS.values(), *HEADS.values(), LAYOUTS[sharding], computed):
        choices |= part.conventions  # type: ignore[attr-defined]
    fields = keywords.shared(
        known_dtypes=DTYPES, dtypes=dtypes, devices=devices, world_sizes=world_sizes, setup=setup, context=context,
        env=env, cpu_env=cpu_env, imports=imports, note=note, name=name,
    )  # fmt: skip
    fields |= {
        "supports": frozenset(keywords.some_of("supports", supports, features, may_be_empty=True)),
        "reductions": frozenset(keywords.some_of("reductions", reductions, REDUCTIONS)),
        "returns": keywords.some_of("returns", returns, computed.returns),
        "conventions": keywords.conventions({} if conventions is None else conventions, choices),
        "mesh_dims": frozenset(keywords.some_of("mesh_dims", mesh_dims, MESH_DIMS)),
        "groups": keywords.one_of("groups", groups, ("any", "contiguous")),
        "split": split if callable(split) else {"chunk": chunk_sizes, "any": None}[split],
    }
    if len(set(fields["returns"])) < len(fields["returns"]):
        raise DeclarationError(f"returns names a value twice: {fields['returns']}")
    if fields["returns"] == ("softmax",):
        raise DeclarationError("returns needs 'loss', 'log_probs' or 'entropy': the softmax has no gradient")
    if "loss" not in fields["returns"] and "token_weight" in fields["supports"]:
        raise DeclarationError("token_weight applies to the loss, but returns has no 'loss'")
    if "loss" not in fields["returns"] and fields["reductions"] != {"none"}:
        raise DeclarationError("reductions apply to the loss, but returns has no 'loss'")

    def declare(function: Callable[..., Any]) -> Adapter:
        own_name = keywords.name_of(function, name, "adapter")
        declared = Adapter(function=function, name=own_name, layout=layout, operation=operation, head=head, **fields)
        refusal = LAYOUTS[sharding].refusal(declared)
        if refusal:
            raise DeclarationError(refusal)
        tensors = [spec.name for spec in computed.arguments(head, declared.conventions)]
        options = sorted({_KEYWORDS.get(word, word) for word in declared.supports if word not in _NO_KEYWORD})
        if declared.reductions != {"none"}:
            options.append("reduction")
        keywords.check_call(declared, [*tensors, "shard"], options)
        registry.announce(declared)
        return declared

    return declare
