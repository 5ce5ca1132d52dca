"""A problem as changes to a case of the table, in plain data that a command line or a script can hold."""

import json
from dataclasses import fields, replace
from typing import Any

from conformance.cases.problem import Problem
from conformance.errors import UsageError, suggest
from conformance.ids import Grouping

_FIXED = ("name", "layout", "edition", "file", "again")


def between(original: Problem, changed: Problem) -> dict[str, Any]:
    pairs = ((each.name, getattr(original, each.name), getattr(changed, each.name)) for each in fields(Problem))
    return {name: _plain(new) for name, old, new in pairs if new != old and name not in _FIXED}


def applied(original: Problem, changes: dict[str, Any]) -> Problem:
    known = [each.name for each in fields(Problem) if each.name not in _FIXED]
    for name in changes.keys() - known:
        raise UsageError(f"a case has no field {name!r}{suggest(name, known)}")
    return replace(original, **{name: _typed(name, getattr(original, name), new) for name, new in changes.items()})


def parse(text: str | None) -> dict[str, Any]:
    try:
        changes = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--change is not JSON: {error}") from None
    if not isinstance(changes, dict):
        raise UsageError('--change takes a JSON object, such as {"width": 3}')
    return changes


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | frozenset):
        return list(value) if isinstance(value, tuple) else sorted(value)
    return str(value) if isinstance(value, Grouping) else value


def _typed(name: str, old: Any, new: Any) -> Any:
    if isinstance(old, tuple | frozenset | None) and isinstance(new, list):
        return frozenset(new) if isinstance(old, frozenset) else tuple(new)
    if isinstance(old, Grouping) and (grouping := Grouping.read(str(new))):
        return grouping
    if None in (old, new) or type(old) is type(new) or (isinstance(old, float) and isinstance(new, int)):
        return new
    raise UsageError(f"{name} is {_plain(old)!r} in this case, and cannot be {new!r}")
