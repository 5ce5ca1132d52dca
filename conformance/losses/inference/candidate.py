"""A description of the user's function, read from its signature.

Parameter names only set the order in which calls are tried. The values that a call returns decide which is right.
"""

import ast
import contextlib
import inspect
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from conformance.core.errors import UsageError, suggest
from conformance.core.isolated import import_alone
from conformance.engine.loading import reading, references
from conformance.losses.declaration import Adapter

# Maps a pattern for a whole parameter name to its hint: the role that such a parameter usually has. First match wins.
_HINTS = {
    r"(.*_)?(tp|tensor|model|mp|vocab)_.*group": "tp",
    r"(.*_)?(sp|cp|seq|sequence|context|ring)_.*group": "sp",
    r"(.*_)?(dp|data)_.*group": "dp",
    r".*group|pg": "group",
    r"(.*_)?mesh": "mesh",
    r".*(start|offset)(_index|_idx|_id)?": "start",
    r".*(vocab|class)_(end|stop)(_index|_idx|_id)?|end|stop": "stop",
    r".*vocab_size|(n|num)_(classes|vocab)": "total",
    r"(.*_)?rank": "rank",
    r"(.*world|tp)_size": "world_size",
    r"ignored?_(index|idx|id|label)": "ignore_index",
    r".*smoothing": "label_smoothing",
    r"(class|ce)_weights?": "class_weight",
    r"(per_)?token_weights?": "token_weight",
    r"(.*_)?temperature|temp|tau": "temperature",
    r".*soft_?cap(ping)?": "softcap",
    r"z_loss(_(scale|weight|coeff?|multiplier))?|lse_square_scale": "z_loss",
    r"((lin|linear|head|lm_head)_)?bias": "bias",
    r"(jsd_)?beta": "beta",
    r"top_?k": "top_k",
    r"reduction": "reduction",
    r"num_items.*|(num|n|total|global)_.*tok(en)?s": "num_tokens",
    r"cu_seqlens.*": "cu_seqlens",
    r"(.*_)?mask": "mask",
    r"(num|n)_.*chunks": "chunks",
    r"(teacher|top_?k).*(ids|indices|index|idx)": "teacher_ids",
    r"teacher.*(hidden|input).*": "teacher_hidden",
    r"teacher.*(weights?|head)": "teacher_weight",
    r"teacher.*|top_?k.*|target_(logits|log_?probs|probs)|t_logits": "teacher",
    r".*hidden.*|e|h|embeddings?|features|student_input": "hidden",
    r".*weights?|w|classifier|(lm_)?head": "weight",
    r".*logits?.*|student.*|pred.*|source|scores": "logits",
    r".*(target|label)s?(_ids)?|.*ids|index|indices|tokens|y": "target",
}
# Libraries whose losses take their group from global state.
GLOBAL_GROUPS = ("megatron.core", "fairscale", "deepspeed")
_IMPORT_ALONE = "from conformance.adapters.isolated import import_alone"


@dataclass(frozen=True)
class Parameter:
    """One parameter of the user's function."""

    name: str
    hint: str | None  # the role that its name or annotation suggests, such as "logits"; None if there is no clue
    default: str | None  # as Python source; None if the parameter is required
    annotation: str = ""
    by_keyword: bool = True  # whether it can be passed as a keyword argument
    by_position: bool = True


@dataclass(frozen=True)
class Candidate:
    """The callable to infer an adapter for: a function, an ``autograd.Function``, or a class of callables."""

    importing: tuple[str, ...]  # the source lines that import the callable
    root: str | None  # the folder that must be on sys.path; None if the module is installed
    attribute: str  # the callable's name in its module, which may be dotted
    call: tuple[Parameter, ...]
    constructor: tuple[Parameter, ...] | None = None  # of a class; each name gets a leading dot, to avoid clashes
    applied: bool = False  # whether it is an autograd.Function, which is called through .apply
    mentions_entropy: bool = False  # whether its name or source has "entropy" other than in "cross entropy"
    global_groups: tuple[str, ...] = ()  # the libraries in GLOBAL_GROUPS that importing it loaded
    alone: bool = False  # whether its packages could not be imported, so that its module is loaded without them

    @property
    def name(self) -> str:
        return self.attribute.removesuffix(".apply").rpartition(".")[2]

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return *(self.constructor or ()), *self.call


def read(spec: str) -> Candidate:
    """Import the callable that ``spec`` names, as "module:name" or "file.py:name", and describe it.

    This imports the user's code, so call it only in a child process.
    """
    source, attribute = reading.split_spec(spec)
    if not source or not attribute:
        raise UsageError(f"init takes package.module:function or path/file.py:function, got {spec!r}")
    references.distrust_stale_bytecode()
    found, root, importing, alone = _open(source, attribute.partition(".")[0])
    for name in (attribute := attribute.removesuffix(".apply")).split("."):
        if not hasattr(found, name):
            public = [key for key, value in vars(found).items() if callable(value) and not key.startswith("_")]
            raise UsageError(f"{source} has no function {name!r}{suggest(name, public)}")
        found = getattr(found, name)
        if not callable(found):
            raise UsageError(f"{spec} is not an adapter or a function, but a {type(found).__name__}")
    if isinstance(found, Adapter):
        raise UsageError(f"{spec} is an adapter already: run `conformance check {spec}`")

    applied = inspect.isclass(found) and issubclass(found, torch.autograd.Function)
    is_module = isinstance(found, torch.nn.Module) or (inspect.isclass(found) and hasattr(found, "forward"))
    called = found.forward if is_module else found.__call__ if inspect.isclass(found) else found
    has_ctx = applied and found.setup_context is torch.autograd.Function.setup_context
    is_constructed = inspect.isclass(found) and not applied
    call = _parameters(called, by_keyword=not applied)[has_ctx or is_constructed :]
    if not call and _is_opaque(called):
        call = tuple(Parameter(name, None, None, by_keyword=False) for name in "ab")
    if not call:
        raise UsageError(f"{attribute} has no parameters, so it cannot be given logits")
    text = ""
    with contextlib.suppress(OSError, TypeError):
        text = inspect.getsource(called)
    return Candidate(
        importing,
        root,
        attribute,
        call,
        _parameters(found, prefix=".") if is_constructed else None,
        applied,
        re.search(r"(?i)(?<!cross)(?<!cross[-_ ])entropy", attribute + text) is not None,
        tuple(name for name in GLOBAL_GROUPS if name in sys.modules),
        alone,
    )


def _open(source: str, name: str) -> tuple[Any, str | None, tuple[str, ...], bool]:
    """Import ``source``, without its parent packages if those fail to import.

    Returns the module, the folder that must be on ``sys.path`` (or None), the source lines that import ``name`` from
    the module, and whether the parent packages were bypassed.
    """
    reference = reading.reference_to(source)
    dotted = str(reference.module)
    try:
        module = reading.open_module(source)[0]
        if "." in dotted:
            reading.open_module(dotted)  # a file loads even where its package does not
    except UsageError:
        if "." not in dotted:
            raise
        for loaded in [each for each in sys.modules if each.partition(".")[0] == dotted.partition(".")[0]]:
            del sys.modules[loaded]
        try:
            module = import_alone(dotted)
        except Exception as error:
            raise UsageError(
                f"cannot import {dotted}, even without its package: {type(error).__name__}: {error}"
            ) from None
        lines = _IMPORT_ALONE, f'{name} = import_alone("{dotted}").{name}'
        return module, reference.root, lines, True
    if all(map(str.isidentifier, dotted.split("."))) and (reference.file is None or dotted.endswith(Path(source).stem)):
        return module, reference.root, (f"from {dotted} import {name}",), False
    return module, reference.root, ("import runpy", f'{name} = runpy.run_path({reference.file!r})["{name}"]'), False


def _is_opaque(function: Any) -> bool:
    """Return whether the function's signature takes ``*args`` or cannot be read."""
    try:
        return any(each.kind is each.VAR_POSITIONAL for each in inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return True


def _parameters(function: Any, prefix: str = "", by_keyword: bool = True) -> tuple[Parameter, ...]:
    try:
        every = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ()
    return tuple(
        Parameter(
            prefix + each.name,
            _hint(each.name.lower().strip("_"), str(each.annotation), each.default),
            None if each.default is each.empty else _literal(each.default),
            "" if each.annotation is each.empty else getattr(each.annotation, "__name__", "") + str(each.annotation),
            by_keyword and each.kind is not each.POSITIONAL_ONLY,
            each.kind is not each.KEYWORD_ONLY,
        )
        for each in every
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    )


def _hint(name: str, annotation: str, default: object) -> str | None:
    """Guess a parameter's role from its name and annotation. Of the switches, only one has a role."""
    if isinstance(default, bool):
        return name if name == "return_predictions" else None
    found = next((hint for pattern, hint in _HINTS.items() if re.fullmatch(pattern, name)), None)
    return "group" if found not in ("tp", "sp", "dp") and "ProcessGroup" in annotation else found


def _literal(value: object) -> str:
    """Return a default value as Python source, or "None" if it cannot be written as a literal."""
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        return "None"
    return repr(value)
