"""Write ``docs/reference/api.md`` from the public names' signatures and docstrings."""

import inspect
import re
import textwrap
from pathlib import Path

import conformance
import impls

PAGE = Path(__file__).parents[2] / "docs/reference/api.md"


def render():
    parts = ["# API reference", "<!-- Written by `python -m tests.docs.api`. -->"]
    for package in (conformance, impls):
        parts.append(f"## `{package.__name__}`")
        for name in sorted(package.__all__, key=str.lower):
            value = getattr(package, name)
            parts += [f"### `{name}`", *_entry(name, value)]
            members = vars(value).items() if inspect.isclass(value) else ()
            for member, each in members:
                if member[0] != "_" and inspect.isfunction(each) and (each.__doc__ or member == "forward"):
                    parts += _entry(f"{name}.{member}", each)
    return "\n\n".join(filter(None, parts)) + "\n"


def _entry(name, value):
    words = inspect.cleandoc(value.__doc__ or "")
    words = "" if words.startswith(f"{name}(") else words.replace("``", "`")  # a dataclass's own repeats the signature
    # An indented list of arguments would render as code.
    words = re.sub(r"(?m)^ {4}(\S.*?): ", r"- `\1`: ", words)
    if inspect.isclass(value) and issubclass(value, Exception):
        return [words]
    return [f"```\n{_signature(name, value)}\n```", re.sub(r"(?m)^ {4,}", "  ", words)]


def _signature(name, value):
    signature = inspect.signature(value)
    kept = [
        each.replace(annotation=each.empty)
        for each in signature.parameters.values()
        if each.name not in ("self", "unknown")
    ]
    text = re.sub(
        r"<[^<>]*(<[^<>]*>)?[^<>]*>", "...", str(signature.replace(parameters=kept, return_annotation=signature.empty))
    )
    return textwrap.fill(name + text, 116, subsequent_indent="    ", break_long_words=False)


if __name__ == "__main__":
    PAGE.write_text(render())
