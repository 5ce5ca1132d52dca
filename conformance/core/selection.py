"""``-k`` expressions: words that must occur in a case id, joined by and, or, not and parentheses."""

import ast
import re
from collections.abc import Callable

from conformance.core.errors import UsageError

_WORD = re.compile(r"[^\s()]+")


def compile_expression(expression: str) -> Callable[[str], bool]:
    """Turn a ``-k`` expression into a case-insensitive predicate on case ids. An empty one selects every case."""
    try:
        tree = _parsed(expression)
        _holds(tree, "")
    except SyntaxError:
        raise UsageError(f"cannot read -k {expression!r}: join words with and, or, not and ( )") from None
    return lambda case_id: _holds(tree, case_id.lower())


def terms(expression: str) -> dict[str, bool]:
    """Return each word of a valid ``-k`` expression, and whether it selects cases, or only excludes them."""
    found: dict[str, bool] = {}

    def walk(node: ast.expr, selects: bool) -> None:
        if isinstance(node, ast.Constant) and node.value:
            found[str(node.value)] = found.get(str(node.value), False) or selects
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.expr):
                walk(child, selects != isinstance(node, ast.UnaryOp))

    walk(_parsed(expression), True)
    return found


def _parsed(expression: str) -> ast.expr:
    # Case ids hold hyphens, so quote the words, and let Python's parser do the rest.
    quoted = _WORD.sub(lambda m: m[0] if m[0] in ("and", "or", "not") else f"({m[0].lower()!r})", expression)
    return ast.parse(quoted.strip() or "''", mode="eval").body


def _holds(node: ast.expr, text: str) -> bool:
    match node:
        case ast.Constant(str(word)):
            return word in text
        case ast.UnaryOp(ast.Not(), operand):
            return not _holds(operand, text)
        case ast.BoolOp(operator, values):
            verdicts = [_holds(value, text) for value in values]
            return all(verdicts) if isinstance(operator, ast.And) else any(verdicts)
    raise SyntaxError
