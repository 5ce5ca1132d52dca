"""Whether a device error that a CPU run predicts for a GPU is a false alarm, caused by a test such as ``x.is_cuda``.

The suite simulates devices on a CPU, but such a test still takes the CPU's branch, so a GPU may run other code. That
excuses the error only if a GPU would skip the failing expression, or have the offending tensor on another device.
"""

import ast
import functools
import inspect
import linecache
import re
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType

_TESTS_THE_DEVICE = re.compile(
    r"\.is_cuda\b|\.get_device\(|cuda\.is_available\(|device(\.|_)type\s*(==|!=|in\b|not in\b)"
)
_PLACES_A_TENSOR = re.compile(r"\.(cuda|cpu|to|type_as|new_\w+|\w+_like)\(|\bdevice=")
_MAKES_A_TENSOR = re.compile(r"torch\.(arange|zeros|ones|full|empty|tensor|eye|linspace)\(")

Node = ast.stmt | ast.expr
Position = tuple[int, int]  # a line and a column


def decided(frame: FrameType, is_offender: Callable[[object], bool]) -> bool:
    """Return whether a test of the device in the frame's function may keep a GPU from the error that it has just met.

    ``is_offender`` says whether a value is the tensor that is on the wrong device, or comes from the same source.
    """
    function, at = _function(frame.f_code), inspect.getframeinfo(frame, 0).positions
    if function is None or at is None or at.lineno is None or at.end_lineno is None:
        return False
    start, end = (at.lineno, at.col_offset or 0), (at.end_lineno, at.end_col_offset or 0)
    error = _Error(function, start, end, lambda name: is_offender(_value(name, frame)))
    return error.is_bypassed() or error.is_moved()


class _Error:
    """The expression from ``start`` to ``end`` of a function, which met a device error, and the code that led to it."""

    def __init__(
        self, function: ast.AST, start: Position, end: Position, holds_the_offender: Callable[[ast.expr], bool]
    ) -> None:
        self._start, self._end, self._holds_the_offender = start, end, holds_the_offender
        self._nodes = sorted((n for n in ast.walk(function) if isinstance(n, Node) and _start(n) < end), key=_start)
        self._flags: dict[str, bool | None] = {}  # the variables that depend on the device, and their truth on a GPU
        for target, value in _assignments(self._nodes):
            if self._depends(value):
                self._flags[ast.unparse(target)] = self._on_a_gpu(value)

    def is_bypassed(self) -> bool:
        """Return whether a GPU run may skip the failing expression, by another branch or by an early exit."""
        for branch, arm, is_taken in self._arms():
            if any(_start(part) <= self._start and self._end <= _end(part) for part in arm):
                if is_taken is not True:
                    return True
            elif is_taken is not False and _end(branch) <= self._start and _leaves(arm):
                return True
        return False

    def is_moved(self) -> bool:
        """Return whether a GPU run may have the offending tensor on another device by the time of the error."""
        for _, arm, is_taken in self._arms():
            for target, value in _assignments([node for part in arm for node in ast.walk(part)]):
                if is_taken is not False and self._holds_the_offender(target) and _may_be_elsewhere(value, target):
                    return True
        for target, value in _assignments(self._nodes):
            if self._holds_the_offender(target) and self._chooses_a_place(value, target):
                return True
        operands = [node for node in self._nodes if self._start <= _start(node) and _end(node) <= self._end]
        return any(self._chooses_a_place(node) for node in operands)

    def _chooses_a_place(self, node: Node, target: ast.expr | None = None) -> bool:
        """Return whether a test of the device decides the device of ``node``, the value assigned to ``target``."""
        if isinstance(node, ast.IfExp) and self._depends(node.test):
            holders = [name for name in (target, node.body, node.orelse) if name and self._holds_the_offender(name)]
            for value, truth in ((node.body, True), (node.orelse, False)):
                is_other = _PLACES_A_TENSOR.search(ast.unparse(value)) or any(
                    _may_be_elsewhere(value, holder) for holder in holders
                )
                if is_other and self._on_a_gpu(node.test) in (truth, None):
                    return True
        keywords = [keyword for keyword in ast.walk(node) if isinstance(keyword, ast.keyword)]
        return any(keyword.arg == "device" and self._depends(keyword.value) for keyword in keywords)

    def _arms(self) -> Iterator[tuple[Node, Sequence[Node], bool | None]]:
        """Yield each branch on the device with each of its arms, and whether a GPU takes that arm; None if unknown."""
        for node in self._nodes:
            if isinstance(node, ast.If | ast.IfExp) and self._depends(node.test):
                truth = self._on_a_gpu(node.test)
                for arm, is_taken in ((node.body, truth), (node.orelse, _negated(truth))):
                    yield node, arm if isinstance(arm, list) else [arm], is_taken

    def _depends(self, expression: ast.expr) -> bool:
        names = (ast.unparse(node) for node in ast.walk(expression) if isinstance(node, ast.Name | ast.Attribute))
        return bool(_TESTS_THE_DEVICE.search(ast.unparse(expression))) or any(name in self._flags for name in names)

    def _on_a_gpu(self, test: ast.expr) -> bool | None:
        """Return the truth of ``test`` on a GPU, or None if it is unknown."""
        text = ast.unparse(test)
        match test:
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return _negated(self._on_a_gpu(operand))
            case ast.BoolOp(op=op, values=values):
                truths, decisive = {self._on_a_gpu(value) for value in values}, isinstance(op, ast.Or)
                return decisive if decisive in truths else None if None in truths else not decisive
            case ast.Attribute(attr="is_cuda") | ast.Call(func=ast.Attribute(attr="is_available")):
                return True
            case ast.Compare(ops=[op], comparators=[ast.Constant() | ast.Tuple() | ast.List() | ast.Set() as types]):
                if re.search(r"device[._]type$", ast.unparse(test.left)):
                    return ("'cuda'" in ast.unparse(types)) == isinstance(op, ast.Eq | ast.In)
        return self._flags.get(text)


def _may_be_elsewhere(value: ast.expr, holder: ast.expr) -> bool:
    """Return whether ``value``, which a GPU run uses in place of the tensor ``holder``, may be on another device."""
    text, name = ast.unparse(value), ast.unparse(holder)
    has_a_call = any(isinstance(node, ast.Call) for node in ast.walk(value))
    is_made_from_it = (re.match if has_a_call else re.search)(rf"\b{re.escape(name)}\b", text)
    stays = _MAKES_A_TENSOR.match(text) or is_made_from_it
    return bool(_PLACES_A_TENSOR.search(text)) or not stays


def _leaves(arm: Sequence[Node]) -> bool:
    return any(isinstance(node, ast.Return | ast.Continue | ast.Break) for part in arm for node in ast.walk(part))


def _assignments(nodes: Sequence[ast.AST]) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Yield (a variable or attribute, its value) for each assignment among ``nodes``."""
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                names = target.elts if isinstance(target, ast.Tuple) else [target]
                values = [node.value] * len(names)
                if isinstance(node.value, ast.Tuple) and len(node.value.elts) == len(names):
                    values = node.value.elts
                yield from zip(names, values, strict=True)


def _value(name: ast.expr, frame: FrameType) -> object:
    """Return what a variable or an attribute of one holds in ``frame``, and None for any other expression."""
    if isinstance(name, ast.Attribute):
        return getattr(_value(name.value, frame), "__dict__", {}).get(name.attr)
    return frame.f_locals.get(name.id, frame.f_globals.get(name.id)) if isinstance(name, ast.Name) else None


@functools.cache
def _function(code: CodeType) -> ast.AST | None:
    """Return the definition of ``code``'s function, if its file is at hand and has a test of the device."""
    source = "".join(linecache.getlines(code.co_filename))
    if not _TESTS_THE_DEVICE.search(source):
        return None
    try:
        module = ast.parse(source)
    except SyntaxError:
        return None
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            if first == code.co_firstlineno:
                return node
    return None


def _negated(truth: bool | None) -> bool | None:
    return None if truth is None else not truth


def _start(node: Node) -> Position:
    return node.lineno, node.col_offset


def _end(node: Node) -> Position:
    return node.end_lineno or node.lineno, node.end_col_offset or 0
