"""Copying of an adapter's source into a generated test, which must run without the ``conformance`` package."""

import ast

from conformance.core.errors import UsageError

_HOOKS = ("setup", "context")


def standalone(source: str, attribute: str) -> str:
    """Extract the adapter function named ``attribute`` from a module's ``source``, and return it as stand-alone source.

    The function is renamed ``loss`` and loses its decorators. The imports and definitions that it uses come with it,
    and its decorator's ``setup=`` and ``context=`` become variables of those names. Raises ``UsageError`` if there is
    no such function, or if the extracted code imports ``conformance``.
    """
    body = ast.parse(source).body
    function = next((node for node in body if isinstance(node, ast.FunctionDef) and node.name == attribute), None)
    if function is None:
        raise UsageError("the built-in adapter has no source to copy; call the loss from an adapter of your own")
    declared = (keyword for call in function.decorator_list if isinstance(call, ast.Call) for keyword in call.keywords)
    hooks = [ast.parse(f"{each.arg} = {ast.unparse(each.value)}").body[0] for each in declared if each.arg in _HOOKS]
    function.name, function.decorator_list = "loss", []
    needed: list[ast.stmt] = [function, *hooks]
    for node in needed:  # which grows
        _strip_annotations(node)
        used = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
        needed += [each for each in body if each not in needed and not used.isdisjoint(_defines(each))]
    used = {each.id for node in needed for each in ast.walk(node) if isinstance(each, ast.Name)}
    for node in (each for top in needed for each in ast.walk(top) if isinstance(each, ast.Import | ast.ImportFrom)):
        if node in body:
            node.names = [alias for alias in node.names if _bound(alias) in used]
        modules = [node.module or ""] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
        if any(module.partition(".")[0] == "conformance" for module in modules):
            raise UsageError(f"the adapter needs `{ast.unparse(node)}`, and the test must run without conformance")
    kept = [ast.unparse(node) for node in (*body, *hooks) if node in needed]
    lines = [text for text in kept if text not in ("import torch", *(f"{hook} = {hook}" for hook in _HOOKS))]
    return "\n".join(f"\n\n{text}\n\n" if "\n" in text else text for text in lines).replace("\n" * 5, "\n" * 3).strip()


def _defines(node: ast.stmt) -> set[str]:
    """Return the names that a top-level statement binds."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        return set(map(_bound, node.names))
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}


def _bound(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _strip_annotations(top: ast.stmt) -> None:
    for node in ast.walk(top):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
