"""What users declare: an adapter around their loss, and the shard that it is called with."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from conformance.errors import DeclarationError, suggest

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

LAYOUTS = ("vocab", "sequence", "linear", "mesh")
OPTIONS = (
    "ignore_index",
    "label_smoothing",
    "class_weight",
    "temperature",
    "softcap",
    "z_loss",
    "bias",
    "dim",
)
INPUTS = ("token_temperature", "uneven", "padded", "soft_labels")
REDUCTIONS = ("none", "mean", "sum")
RETURNS = ("loss", "log_probs", "entropy", "softmax")
MESH_DIMS = ("dp", "sp", "tp")
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp64": "float64"}
CONVENTIONS = {
    "smoothing": ("uniform", "others"),
    "all_ignored": ("nan", "zero"),
    "hidden_grad": ("summed", "partial"),
    "ignore_index": ("any", "-100"),
    "empty_shards": ("allowed", "refused"),
}

SplitRule = Callable[[int, int], Sequence[int]]


@dataclass(frozen=True)
class Shard:
    """This rank's place in a case. ``rank`` and ``world_size`` are within ``group``.

    It holds ``start:stop`` of ``total``, padding included: of the sequence in the "sequence" layout, and
    of the classes in the others.
    """

    group: ProcessGroup
    rank: int
    world_size: int
    device: torch.device
    start: int
    stop: int
    total: int
    mesh: DeviceMesh | None = None


@dataclass(frozen=True, eq=False)
class Adapter:
    """A function and its declaration. ``adapter`` makes one; calling it calls the function."""

    function: Callable[..., Any]
    name: str
    layout: str
    supports: frozenset[str]
    reductions: frozenset[str]
    returns: tuple[str, ...]
    conventions: Mapping[str, str]
    dtypes: frozenset[str]
    devices: frozenset[str]
    world_sizes: frozenset[int] | None
    mesh_dims: frozenset[str]
    groups: str
    split: SplitRule | None
    setup: Callable[[Shard], Any] | None
    context: Callable[[Shard], AbstractContextManager[Any]] | None
    env: Mapping[str, str]
    cpu_env: Mapping[str, str]
    imports: tuple[str, ...]
    note: str | None

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.function(*arguments, **options)


def chunk_sizes(total: int, parts: int) -> tuple[int, ...]:
    """How ``torch.chunk`` and DTensor split: full chunks first, then the rest, then empty ones."""
    size = -(-total // parts)
    return tuple(max(0, min(size, total - part * size)) for part in range(parts))


def adapter(
    layout: str = "vocab",
    *,
    supports: Iterable[str] = (),
    reductions: Iterable[str] = ("none",),
    returns: Sequence[str] = ("loss",),
    conventions: Mapping[str, str] | None = None,
    dtypes: Iterable[torch.dtype | str] | None = None,
    devices: Iterable[torch.device | str] | None = None,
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
    """Declare what a loss takes and returns, so that the suite can check it. See ``docs/adapters.md``."""
    if callable(layout):
        raise DeclarationError('adapter needs its parentheses: write @conformance.adapter(layout="vocab")')
    for keyword in unknown:
        known = set(inspect.signature(adapter).parameters) - {"unknown"}
        raise DeclarationError(f"adapter has no keyword {keyword!r}{suggest(keyword, known)}")
    for keyword, hook in (("setup", setup), ("context", context)):
        if hook is not None and not callable(hook):
            raise DeclarationError(f"{keyword} must be a function of the shard, got {hook!r}")
    if isinstance(returns, set | frozenset) and len(returns) > 1:
        raise DeclarationError("returns must be a tuple, in the order of the values returned, not a set")
    if not callable(split):
        _word("split", split, ("any", "chunk"))
    fields: dict[str, Any] = {
        "layout": _word("layout", layout, LAYOUTS),
        "supports": frozenset(_words("supports", supports, OPTIONS + INPUTS, may_be_empty=True)),
        "reductions": frozenset(_words("reductions", reductions, REDUCTIONS)),
        "returns": _words("returns", returns, RETURNS),
        "conventions": _conventions({} if conventions is None else conventions),
        "dtypes": frozenset(DTYPES if dtypes is None else _words("dtypes", dtypes, DTYPES, _dtype_name)),
        "devices": frozenset(_words("devices", ("cpu", "cuda") if devices is None else devices, ("cpu", "cuda"))),
        "world_sizes": None if world_sizes is None else _world_sizes(world_sizes),
        "mesh_dims": frozenset(_words("mesh_dims", mesh_dims, MESH_DIMS)),
        "groups": _word("groups", groups, ("any", "contiguous")),
        "split": split if callable(split) else chunk_sizes if split == "chunk" else None,
        "setup": setup,
        "context": context,
        "env": _environment("env", env),
        "cpu_env": _environment("cpu_env", cpu_env),
        "imports": (imports,) if isinstance(imports, str) else tuple(imports),
        "note": note,
    }
    if len(set(fields["returns"])) < len(fields["returns"]):
        raise DeclarationError(f"returns names a value twice: {fields['returns']}")
    if fields["returns"] == ("softmax",):
        raise DeclarationError("returns needs 'loss', 'log_probs' or 'entropy': the softmax has no gradient")
    if "loss" not in fields["returns"] and fields["reductions"] != {"none"}:
        raise DeclarationError("reductions apply to the loss, but returns has no 'loss'")

    def declare(function: Callable[..., Any]) -> Adapter:
        if not callable(function):
            raise DeclarationError(f"adapter decorates a function, got {function!r}")
        declared = Adapter(function, name or getattr(function, "__name__", type(function).__name__), **fields)
        _check_signature(declared)
        return declared

    return declare


def _word(keyword: str, word: object, choices: Iterable[str]) -> str:
    if not isinstance(word, str) or word not in choices:
        raise DeclarationError(f"{keyword} has an unknown value {word!r}{suggest(word, choices)}")
    return word


def _words(
    keyword: str,
    given: object,
    choices: Iterable[str],
    spell: Callable[[object], str] = str,
    may_be_empty: bool = False,
) -> tuple[str, ...]:
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    words = tuple(_word(keyword, spell(item), choices) for item in items)
    if not words and not may_be_empty:
        raise DeclarationError(f"{keyword} is empty, so nothing could be checked")
    return words


def _dtype_name(dtype: object) -> str:
    name = str(dtype).removeprefix("torch.")
    return {long: short for short, long in DTYPES.items()}.get(name, name)


def _world_sizes(given: object) -> frozenset[int]:
    sizes: list[Any] = list(given) if isinstance(given, Iterable) else [given]
    if not sizes or not all(type(size) is int and size > 0 for size in sizes):
        raise DeclarationError(f"world_sizes must be positive integers, got {given!r}")
    return frozenset(sizes)


def _conventions(given: object) -> dict[str, str]:
    if not isinstance(given, Mapping):
        raise DeclarationError(f"conventions must be a dict, such as {{'smoothing': 'others'}}, got {given!r}")
    chosen = {key: choices[0] for key, choices in CONVENTIONS.items()}
    for key, value in given.items():
        key = _word("conventions", key, CONVENTIONS)
        chosen[key] = _word(f"conventions[{key!r}]", value, CONVENTIONS[key])
    return chosen


def _environment(keyword: str, given: object) -> dict[str, str]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(s, str) for pair in given.items() for s in pair):
        raise DeclarationError(f"{keyword} must be a dict of strings to strings, got {given!r}")
    return dict(given)


def _check_signature(declared: Adapter) -> None:
    """Refuse now a function that could not take what it declares, rather than in every case later."""
    positional = ["hidden", "weight"] if declared.layout == "linear" else ["logits"]
    positional += ["target", "shard"]
    keywords = sorted(declared.supports.intersection(OPTIONS))
    keywords += ["temperature"] if "token_temperature" in declared.supports else []
    keywords += ["vocab_size"] if "padded" in declared.supports else []
    keywords += ["reduction"] if declared.reductions != {"none"} else []
    try:
        signature = inspect.signature(declared.function, follow_wrapped=False)
    except (TypeError, ValueError):  # a built-in, which has none to read
        return
    try:
        signature.bind(*positional, **dict.fromkeys(keywords))
    except TypeError as error:
        call = ", ".join(positional + [f"{keyword}=..." for keyword in keywords])
        raise DeclarationError(f"{declared.name} would be called as {declared.name}({call}): {error}") from None
