"""Faults that nobody chose: every operator and constant of the vocab reference, changed one at a time."""

import ast
import copy

from tests.losses.editing import from_text, source

SWAPS = {
    ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult,
    ast.BitAnd: ast.BitOr, ast.BitOr: ast.BitAnd, ast.Or: ast.And, ast.USub: ast.UAdd,
    ast.Eq: ast.NotEq, ast.NotEq: ast.Eq, ast.Lt: ast.LtE, ast.Gt: ast.GtE, ast.GtE: ast.Gt, ast.Is: ast.IsNot,
}  # fmt: skip
NAMES = {"SUM": "AVG", "MAX": "MIN", "amax": "amin", "sum": "mean", "any": "all", "exp": "exp2", "log": "log2"}

# Why each survivor is no fault that the suite could see.
DEFAULT = "The default `ignore_index`: a case with ignored tokens always passes the option."
SAME = "No fault: one more `-inf` column leaves the maximum as it is."
EXPLAINED = {
    "def (63-67): -100 -> +100": DEFAULT,
    "def (64-67): 100 -> 101": DEFAULT,
    "local_peak (31-32): 0 -> 1": SAME,
    "local_peak (34-35): 1 -> 2": SAME,
}


def mutants():
    """By a description of the change, an adapter with it."""
    tree = ast.parse(source("vocab"))
    found = {}
    for index, node in enumerate(ast.walk(tree)):
        if _mutate(copy.deepcopy(node)):
            changed = copy.deepcopy(tree)
            twin = list(ast.walk(changed))[index]
            _mutate(twin)
            line = source("vocab").splitlines()[node.lineno - 1]
            old = ast.unparse(node)[-50:]
            name = f"{line.split()[0]} ({node.col_offset}-{node.end_col_offset}): {old} -> {ast.unparse(twin)[-50:]}"
            assert name not in found, name
            found[name] = from_text(f"mutant_{len(found)}", "vocab", ast.unparse(changed))
    return found


def _mutate(node):
    if isinstance(node, ast.BinOp | ast.BoolOp | ast.UnaryOp) and type(node.op) in SWAPS:
        node.op = SWAPS[type(node.op)]()
    elif isinstance(node, ast.Compare) and type(node.ops[0]) in SWAPS:
        node.ops[0] = SWAPS[type(node.ops[0])]()
    elif isinstance(node, ast.Constant) and isinstance(node.value, bool):
        node.value = not node.value
    elif isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        node.value += 1
    elif isinstance(node, ast.Attribute) and node.attr in NAMES:
        node.attr = NAMES[node.attr]
    else:
        return False
    return True
