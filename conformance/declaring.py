"""``conformance.adapter``: reading a declaration, and refusing a wrong one where it is written."""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from conformance import ids
from conformance.declaration import DTYPES, MESH_DIMS, REDUCTIONS, Adapter, Shard, SplitRule, chunk_sizes
from conformance.errors import DeclarationError, suggest

if TYPE_CHECKING:
    import torch

# Words in `supports` whose keyword has another name, or that have none.
_KEYWORDS = {"token_temperature": "temperature", "padded": "vocab_size", "packed": "cu_seqlens"}
_NO_KEYWORD = ("uneven", "soft_labels", "partial")
_listeners: list[list[tuple[Adapter, str | None]]] = []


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
    """Declare what a loss takes and returns, so that the suite can check it. See ``docs/adapters.md``."""
    from conformance.heads import HEADS  # and so torch, which importing this package must not bring
    from conformance.layouts import LAYOUTS
    from conformance.operations import OPERATIONS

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
    for keyword, text in (("name", name), ("note", note)):
        if text is not None and not isinstance(text, str):
            raise DeclarationError(f"{keyword} must be a string, got {text!r}")
    computed = OPERATIONS[_word("operation", operation, OPERATIONS)]
    sharding, implied_head = ids.layout_and_head(_word("layout", layout, [*LAYOUTS, "linear"]))
    laid_out, source = LAYOUTS[sharding], HEADS[implied_head if head is None else _word("head", head, HEADS)]
    if implied_head not in ("logits", source.name):
        raise DeclarationError(f"layout='linear' means layout='vocab' with head='linear', so head cannot be {head!r}")
    for chosen, layouts in ((operation, computed.layouts), (f"head={source.name!r}", source.layouts)):
        if sharding not in (layouts or LAYOUTS):
            raise DeclarationError(f"{chosen} has no {sharding} layout; choose from {', '.join(layouts or ())}")
    # One declaration may serve several layouts, so another layout's words are no mistake yet.
    features = computed.features.union(*(each.features for each in LAYOUTS.values()))
    offered = [each.conventions for each in LAYOUTS.values()] + [each.conventions for each in HEADS.values()]
    choices = {key: values for conventions_of in offered for key, values in conventions_of.items()}
    choices |= {**laid_out.conventions, **computed.conventions}
    fields: dict[str, Any] = {
        "operation": operation,
        "layout": layout,
        "head": source.name,
        "supports": frozenset(_words("supports", supports, features, may_be_empty=True)),
        "reductions": frozenset(_words("reductions", reductions, REDUCTIONS)),
        "returns": _words("returns", returns, computed.returns),
        "conventions": _conventions({} if conventions is None else conventions, choices),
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
        "imports": _modules(imports),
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
        if refusal := laid_out.refusal(declared):
            raise DeclarationError(refusal)
        _check_signature(declared, [spec.name for spec in computed.arguments(source.name, declared.conventions)])
        for heard in _listeners:
            heard.append((declared, _module_being_imported()))
        return declared

    return declare


@contextlib.contextmanager
def listening() -> Iterator[list[tuple[Adapter, str | None]]]:
    """The adapters that are declared meanwhile, each with the module whose import declared it."""
    _listeners.append([])
    try:
        yield _listeners[-1]
    finally:
        _listeners.pop()


def _module_being_imported() -> str | None:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()) if frame.f_code.co_name == "<module>")
    return next((frame.f_globals.get("__name__") for frame in frames), None)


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


def _conventions(given: object, choices: Mapping[str, tuple[str, ...]]) -> dict[str, str]:
    if not isinstance(given, Mapping):
        raise DeclarationError(f"conventions must be a dict, such as {{'smoothing': 'others'}}, got {given!r}")
    chosen = {key: values[0] for key, values in choices.items()}
    for key, value in given.items():
        key = _word("conventions", key, choices)
        chosen[key] = _word(f"conventions[{key!r}]", value, choices[key])
    return chosen


def _environment(keyword: str, given: object) -> dict[str, str]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(s, str) for pair in given.items() for s in pair):
        raise DeclarationError(f"{keyword} must be a dict of strings to strings, got {given!r}")
    return dict(given)


def _modules(given: object) -> tuple[str, ...]:
    names: tuple[Any, ...] = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise DeclarationError(f"imports must be names of modules, got {given!r}")
    return names


def _check_signature(declared: Adapter, tensors: list[str]) -> None:
    """Refuse now a function that could not take what it declares, rather than in every case later."""
    positional = [*tensors, "shard"]
    keywords = sorted({_KEYWORDS.get(word, word) for word in declared.supports if word not in _NO_KEYWORD})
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
