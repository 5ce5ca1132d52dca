"""Write ``docs/reference/api.md`` from the public names' signatures and docstrings, and their fields' comments."""

import dataclasses
import inspect
import re
import textwrap
from pathlib import Path

import conformance
import impls

PAGE = Path(__file__).parents[2] / "docs/reference/api.md"
RECORDS = (conformance.Shard, conformance.Result, conformance.Report)  # which users read, and never build
DECLARATIONS = (conformance.Adapter, conformance.Trainer)


def render():
    parts = ["# API reference", "<!-- Written by `python -m tests.docs.api`. -->"]
    for package in (conformance, impls):
        parts.append(f"## `{package.__name__}`")
        for name in sorted(package.__all__, key=lambda name: (name.lower(), name.swapcase())):
            value = getattr(package, name)
            parts += [f"### `{name}`", *_entry(name, value)]
            if value in RECORDS:
                parts.append("\n".join(f"- `{field}`: {meaning}" for field, meaning in fields_of(value).items()))
            members = vars(value) if inspect.isclass(value) else {}
            for member, method in members.items():
                if member[0] != "_" and inspect.isfunction(method) and (method.__doc__ or member == "forward"):
                    parts += _entry(f"{name}.{member}", method)
    return "\n\n".join(filter(None, parts)) + "\n"


def fields_of(record):
    """Each field's comment and each property's docstring, by name; "" where there is none."""
    source = "".join(inspect.getsource(kind) for kind in record.__mro__[:-1])
    comments = dict(re.findall(r"(?m)^    (\w+): .*  # (.*)", source))
    meanings = {field.name: comments.get(field.name, "") for field in dataclasses.fields(record)}
    for name, member in inspect.getmembers(record, lambda member: isinstance(member, property)):
        meanings[name] = member.__doc__ or ""
    return {name: _sentence(text) for name, text in meanings.items()}


def _sentence(text):
    return (text[:1].upper() + text[1:]).replace("``", "`").removesuffix(".") + "." if text else ""


def _entry(name, value):
    words = inspect.cleandoc(value.__doc__ or "").replace("``", "`")
    # An indented list of arguments would render as code.
    words = re.sub(r"(?m)^ {4}(\S.*?): ", r"- `\1`: ", words)
    if value in (*RECORDS, *DECLARATIONS) or (inspect.isclass(value) and issubclass(value, Exception)):
        return [words]
    return [f"```\n{_signature(name, value)}\n```", re.sub(r"(?m)^ {4,}", "  ", words)]


def _signature(name, value):
    signature = inspect.signature(value)
    kept = [
        each.replace(annotation=each.empty)
        for each in signature.parameters.values()
        if each.name not in ("self", "unknown", "misplaced")
    ]
    text = re.sub(
        r"<[^<>]*(<[^<>]*>)?[^<>]*>", "...", str(signature.replace(parameters=kept, return_annotation=signature.empty))
    )
    return textwrap.fill(name + text, 116, subsequent_indent="    ", break_long_words=False)


if __name__ == "__main__":
    PAGE.write_text(render())
