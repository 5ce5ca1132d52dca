"""Faults that nobody chose: every operator and constant of the vocab reference, changed one at a time."""

import ast
import copy
import functools
import inspect

import conformance
from tests.corpus.losses.reference import vocab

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
    "__init__: -100 -> +100": DEFAULT,
    "__init__: 100 -> 101": DEFAULT,
    "local_peak: 0 -> 1": SAME,
    "local_peak: 1 -> 2": SAME,
}


def mutants():
    """By a description of the change, an adapter with it."""
    tree, found = ast.parse(inspect.getsource(vocab)), {}
    methods = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    owners = {id(node): method.name for method in methods for node in ast.walk(method)}
    for index, node in enumerate(ast.walk(tree)):
        if id(node) in owners and _mutate(copy.deepcopy(node)):
            changed = copy.deepcopy(tree)
            twin = list(ast.walk(changed))[index]
            _mutate(twin)
            name = f"{owners[id(node)]}: {ast.unparse(node)[-50:]} -> {ast.unparse(twin)[-50:]}"
            while name in found:
                name += "'"
            loss = functools.partial(_call, ast.unparse(changed))
            found[name] = conformance.adapter(name=f"mutant_{len(found)}", **vocab.DECLARATION)(loss)
    return found


def _call(text, logits, target, shard, **options):
    return _compiled(text)(shard, **options)(logits, target)


@functools.cache
def _compiled(text):
    namespace = {}
    exec(compile(text, "mutant.py", "exec"), namespace)
    return namespace["Vocab"]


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
