"""A problem expressed as changes to one in the table, in plain data that a command line or a script can hold."""

import json
from dataclasses import fields, is_dataclass
from typing import Any

from conformance.core.errors import UsageError, suggest
from conformance.core.ids import Grouping
from conformance.engine.problems import BaseProblem


def between(original: BaseProblem, changed: BaseProblem) -> dict[str, Any]:
    """Return the fields of ``changed`` that differ from ``original``, as JSON values by names like "teacher.rows"."""
    old = _flat(original)
    return {name: _plain(new) for name, new in _flat(changed).items() if new != old[name]}


def applied(original: BaseProblem, changes: dict[str, Any]) -> BaseProblem:
    """Return ``original`` with ``changes`` applied. Raises ``UsageError`` for an unknown field or a wrong type."""
    known = _flat(original)
    for name in changes.keys() - known:
        raise UsageError(f"a case has no field {name!r}{suggest(name, known)}")
    return original.with_fields({name: _typed(name, known[name], new) for name, new in changes.items()})


def _flat(problem: BaseProblem) -> dict[str, Any]:
    """Return the problem's fields that ``--change`` may set, by name. Fields of nested dataclasses get dotted names."""
    flat: dict[str, Any] = {}
    for name in (field.name for field in fields(problem) if field.name not in problem.FIXED):
        value = getattr(problem, name)
        if is_dataclass(value) and not isinstance(value, Grouping):
            flat |= {f"{name}.{inner.name}": getattr(value, inner.name) for inner in fields(value)}
        else:
            flat[name] = value
    return flat


def parse(text: str | None) -> dict[str, Any]:
    """Parse the JSON object given to ``--change``. None means no changes."""
    try:
        changes = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--change is not JSON: {error}") from None
    if not isinstance(changes, dict):
        raise UsageError('--change takes a JSON object, such as {"width": 3}')
    return changes


def _plain(value: Any) -> Any:
    """Convert a field's value for JSON: a tuple or frozenset to a list, and a ``Grouping`` to its text."""
    if isinstance(value, tuple | frozenset):
        return list(value) if isinstance(value, tuple) else sorted(value)
    return str(value) if isinstance(value, Grouping) else value


def _typed(name: str, old: Any, new: Any) -> Any:
    """Convert the JSON value ``new`` to the type of the field's present value ``old``, or raise ``UsageError``."""
    if isinstance(old, tuple | frozenset | None) and isinstance(new, list):
        return frozenset(new) if isinstance(old, frozenset) else tuple(new)
    if isinstance(old, Grouping) and Grouping.read(str(new)):
        return Grouping.read(str(new))
    if None in (old, new) or type(old) is type(new) or (isinstance(old, float) and isinstance(new, int)):
        return new
    raise UsageError(f"{name} is {_plain(old)!r} in this case, and cannot be {new!r}")
