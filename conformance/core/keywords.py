"""Validating and normalising the keywords of ``@adapter`` and ``@trainer``. Bad values raise ``DeclarationError``."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from conformance.core.declaration import DTYPES, Declaration
from conformance.core.errors import DeclarationError, suggest


def shared(
    *,
    known_dtypes: Iterable[str],
    dtypes: object,
    devices: object,
    world_sizes: object,
    setup: object,
    context: object,
    env: object,
    cpu_env: object,
    imports: object,
    note: object,
    name: object,
) -> dict[str, Any]:
    """Validate the keywords common to ``@adapter`` and ``@trainer``, and return all but ``name``, normalised."""
    for keyword, hook in (("setup", setup), ("context", context)):
        if hook is not None and not callable(hook):
            raise DeclarationError(f"{keyword} must be a function of the shard, got {hook!r}")
    for keyword, text in (("name", name), ("note", note)):
        if text is not None and not isinstance(text, str):
            raise DeclarationError(f"{keyword} must be a string, got {text!r}")
    return {
        "dtypes": frozenset(known_dtypes if dtypes is None else some_of("dtypes", dtypes, known_dtypes, dtype_name)),
        "devices": frozenset(some_of("devices", ("cpu", "cuda") if devices is None else devices, ("cpu", "cuda"))),
        "world_sizes": None if world_sizes is None else positive_sizes(world_sizes),
        "setup": setup,
        "context": context,
        "env": environment("env", env),
        "cpu_env": environment("cpu_env", cpu_env),
        "imports": modules(imports),
        "note": note,
    }


def refuse_unknown(decorator: Callable[..., Any], unknown: Iterable[str]) -> None:
    """Raise for the first of these keywords, which ``decorator`` does not take, and suggest one that it does."""
    for keyword in unknown:
        known = set(inspect.signature(decorator).parameters) - {"misplaced", "unknown"}
        raise DeclarationError(f"{decorator.__name__} has no keyword {keyword!r}{suggest(keyword, known)}")


def name_of(function: object, name: str | None, decorator: str) -> str:
    """Return ``name``, or else the decorated ``function``'s own name. Raises if ``function`` is not callable."""
    if not callable(function):
        raise DeclarationError(f"{decorator} decorates a function, got {function!r}")
    return name or getattr(function, "__name__", type(function).__name__)


def check_call(declared: Declaration, positional: list[str], names: list[str]) -> None:
    """Raise now, and not in every test, if the user's function cannot take ``positional`` and keywords ``names``."""
    try:
        signature = inspect.signature(declared.function, follow_wrapped=False)
    except (TypeError, ValueError):  # a built-in function, whose signature cannot be read
        return
    try:
        signature.bind(*positional, **dict.fromkeys(names))
    except TypeError as error:
        call = ", ".join(positional + [f"{keyword}=..." for keyword in names])
        raise DeclarationError(f"{declared.name} would be called as {declared.name}({call}): {error}") from None


def one_of(keyword: str, word: object, choices: Iterable[str]) -> str:
    if not isinstance(word, str) or word not in choices:
        raise DeclarationError(f"{keyword} has an unknown value {word!r}{suggest(word, choices)}")
    return word


def some_of(
    keyword: str,
    given: object,
    choices: Iterable[str],
    spell: Callable[[object], str] = str,
    may_be_empty: bool = False,
) -> tuple[str, ...]:
    """Validate one value or several against ``choices``, after converting each with ``spell``; return a tuple."""
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    words = tuple(one_of(keyword, spell(item), choices) for item in items)
    if not words and not may_be_empty:
        raise DeclarationError(f"{keyword} is empty, so nothing could be checked")
    return words


def dtype_name(dtype: object) -> str:
    """Return a dtype's short name, such as "bf16" for ``torch.bfloat16``. Unknown names are not rejected here."""
    name = str(dtype).removeprefix("torch.")
    return {long: short for short, long in DTYPES.items()}.get(name, name)


def positive_sizes(given: object) -> frozenset[int]:
    sizes: list[Any] = list(given) if isinstance(given, Iterable) else [given]
    if not sizes or not all(type(size) is int and size > 0 for size in sizes):
        raise DeclarationError(f"world_sizes must be positive integers, got {given!r}")
    return frozenset(sizes)


def conventions(given: object, choices: Mapping[str, tuple[str, ...]]) -> dict[str, str]:
    """Validate the ``conventions=`` dict, and fill in each key of ``choices`` that it lacks with the first choice."""
    if not isinstance(given, Mapping):
        raise DeclarationError(f"conventions must be a dict, such as {{'smoothing': 'others'}}, got {given!r}")
    chosen = {key: values[0] for key, values in choices.items()}
    for key, value in given.items():
        key = one_of("conventions", key, choices)
        chosen[key] = one_of(f"conventions[{key!r}]", value, choices[key])
    return chosen


def environment(keyword: str, given: object) -> dict[str, str]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(s, str) for pair in given.items() for s in pair):
        raise DeclarationError(f"{keyword} must be a dict of strings to strings, got {given!r}")
    return dict(given)


def modules(given: object) -> tuple[str, ...]:
    names: tuple[Any, ...] = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise DeclarationError(f"imports must be names of modules, got {given!r}")
    return names
