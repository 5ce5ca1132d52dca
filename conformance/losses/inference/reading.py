"""Readings: hypotheses of how to call a function and what its result means.

A reading is tried by running the same adapter source that ``conformance init`` writes.
"""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from conformance.losses.declaration import layout_and_head
from conformance.losses.inference.candidate import Candidate, Parameter
from conformance.losses.operations import OPERATIONS

LINE = 116
# What the adapter passes for each option when a case doesn't use it, if not the function's own default.
OFF = {"ignore_index": "-100", "label_smoothing": "0.0", "temperature": "1.0", "z_loss": "0.0", "beta": "0.5"}
OFF |= {"return_predictions": "False"}
WORDS = {"cu_seqlens": "packed", "vocab_size": "padded"}  # keywords with another name in `supports`
# The forms in which a function may expect its inputs. Each has two source templates: one for a [B, S, X] tensor such as
# the logits, and one for a [B, S] tensor such as the target.
FORMS = {
    "as they come": ("{}", "{}"),
    "as rows": ("{0}.reshape(-1, {0}.shape[-1])", "{}.reshape(-1)"),
    "with the classes second": ("{}.movedim(-1, min(1, {first}.ndim - 1))", "{}"),
    "with the positions first": ("{}.transpose(0, 1).contiguous()", "{}.transpose(0, 1).contiguous()"),
    "as a list of chunks": ("list({}.chunk(2, dim=1))", "{}"),
    "with a local target": ("{}", "{}.to_local()"),
}
# How predictions in such a form get the target's shape again.
_FROM_FORM = {"as rows": ".reshape(*target.shape[:-1], -1)", "with the positions first": ".transpose(0, 1)"}
_SETUPS = {
    "megatron.core": (
        "from megatron.core import parallel_state",
        "parallel_state.initialize_model_parallel(tensor_model_parallel_size=shard.world_size)",
        "yield",
        "parallel_state.destroy_model_parallel()",
    ),
    "fairscale": (
        "from fairscale.nn import model_parallel",
        "model_parallel.initialize_model_parallel(shard.world_size)",
        "yield",
        "model_parallel.destroy_model_parallel()",
    ),
    "deepspeed": ("import deepspeed", "deepspeed.init_distributed(auto_mpi_discovery=False)"),
}


@dataclass(frozen=True)
class Output:
    """One output of the adapter: how to get it from the function's result, and what it means."""

    source: str  # an expression of `result`
    meaning: str = "loss"


@dataclass(frozen=True)
class Reading:
    """One hypothesis of how to call a function, from which an adapter's source and declaration are generated."""

    candidate: Candidate
    operation: str
    layout: str
    tensors: Mapping[str, str]  # parameter name -> expression of the adapter's arguments, before `form` is applied
    values: Mapping[str, str]  # parameter name -> expression, for the parameters that are not tensors
    options: Mapping[str, str] = field(default_factory=dict)  # parameter name -> the adapter's keyword
    form: str = "as they come"
    outputs: tuple[Output, ...] = (Output("result"),)
    reductions: tuple[str, ...] = ("none",)
    supports: frozenset[str] = frozenset()  # features other than those that `options` implies
    conventions: Mapping[str, str] = field(default_factory=dict)
    declares: Mapping[str, Any] = field(default_factory=dict)  # any other keyword of the decorator
    unchecked: tuple[str, ...] = ()  # the options, reductions and outputs of the function that the adapter leaves out
    setup: str | None = None  # the library whose global group it uses

    @property
    def inputs(self) -> list[str]:
        """The names of the adapter's tensor arguments, such as ["logits", "target"]."""
        head = layout_and_head(self.layout)[1]
        return [spec.name for spec in OPERATIONS[self.operation].arguments(head, {"hidden_grad": "summed"})]

    def following(self, **conventions: str) -> Self:
        """Return a copy with these conventions added."""
        return replace(self, conventions={**self.conventions, **conventions})

    def declaring(self, **keywords: Any) -> Self:
        """Return a copy with these keywords added to the adapter's decorator."""
        return replace(self, declares={**self.declares, **keywords})

    def leaving_out(self, *what: str) -> Self:
        """Return a copy that names these as unchecked."""
        return replace(self, unchecked=(*self.unchecked, *what))

    def supporting(self, word: str) -> Self:
        """Return a copy with this feature added to ``supports``."""
        return replace(self, supports=self.supports | {word})

    @property
    def name(self) -> str:
        return f"{self.candidate.name}_adapter"

    @property
    def declaration(self) -> dict[str, Any]:
        """Return the keywords for ``conformance.adapter``, without ``setup`` and most of those at their defaults."""
        supports = self.supports | {WORDS.get(option, option) for option in self.options.values()} - {"reduction"}
        declared = {
            "layout": self.layout,
            "operation": self.operation,
            "supports": set(supports),
            "reductions": set(self.reductions),
            "returns": tuple(output.meaning for output in self.outputs),
            "conventions": dict(self.conventions),
            "groups": "contiguous" if self.setup in ("megatron.core", "fairscale") else None,
        }
        usual = "cross_entropy", {"none"}, ("loss",)
        return {key: value for key, value in declared.items() if value and value not in usual} | dict(self.declares)

    def source(self, notes: Sequence[str] = (), root: str | None = None) -> str:
        """Return the source of a module that defines the adapter.

        ``notes`` become comments above the adapter. ``root``, if given, is put first on ``sys.path``.
        """
        declaration = [f"{key}={_literal(value)}" for key, value in self.declaration.items()]
        body, setup = self._body(self.inputs[0]), _SETUPS.get(self.setup or "")
        imports = [f"import {name}" for name in ("torch",) if f"{name}." in body]
        imports += ["from torch.distributed.tensor import DTensor, Replicate"] * ("DTensor." in body)
        imports += ["import conformance"]
        imports += ["import sys", f"sys.path.insert(0, {root!r})"] if root else []
        imports += self.candidate.importing
        comments = [
            line for note in notes for line in textwrap.wrap(note, LINE, initial_indent="# ", subsequent_indent="#   ")
        ]
        parts = [
            "\n".join([f'"""An adapter for {self.candidate.name}, from `conformance init`."""\n', *imports]),
            *(["def setup(shard):\n" + textwrap.indent("\n".join(setup), "    ")] if setup else []),
            "\n".join([
                *comments,
                _call("@conformance.adapter", declaration + ["setup=setup"] * bool(setup)),
                _call(f"def {self.name}", [*self.inputs, "shard", *self._keywords()], ":"),
                textwrap.indent(body, "    "),
            ]),
        ]  # fmt: skip
        return "\n\n\n".join(parts) + "\n"

    def _keywords(self) -> list[str]:
        """Return the adapter's keyword parameters as source, each with a default that turns its option off."""
        defaults = {parameter.name: parameter.default for parameter in self.candidate.parameters}
        off = {
            option: OFF.get(option) or ("0.0" if defaults[name] == "0.0" else "None")
            for name, option in self.options.items()
        }
        off |= {word: OFF.get(word, "None") for word in self.supports & {"ignore_index", "mask"}}
        if "reduction" in off or self.reductions != ("none",):
            off["reduction"] = '"none"' if "reduction" in off else f'"{self.reductions[0]}"'
        return [f"{option}={value}" for option, value in off.items()]

    def _body(self, first: str) -> str:
        """Return the source of the adapter's body. ``first`` is the name of its first tensor argument."""
        wide, narrow = FORMS[self.form]
        given = {**self.values, **{name: option for name, option in self.options.items() if name not in self.values}}
        for name, tensor in self.tensors.items():
            per_token = tensor.startswith(("target", "mask", "(target", "torch.where"))
            given[name] = tensor if "weight" in tensor else (narrow if per_token else wide).format(tensor, first=first)
        for name in (name for name, option in self.options.items() if option == "token_weight" and narrow != "{}"):
            given[name] = f"None if token_weight is None else {narrow.format('token_weight')}"
        candidate, lines = self.candidate, []
        if "mask" in self.supports:
            lines.append(f"mask = {first}.new_ones({first}.shape[:-1], dtype=torch.bool) if mask is None else mask")
        called = f"{candidate.attribute}.apply" if candidate.applied else candidate.attribute
        if candidate.constructor is not None:
            lines.append(_call(f"module = {called}", _arguments(candidate.constructor, given, self.tensors)))
            called = "module"
        arguments, outputs = _arguments(candidate.call, given, self.tensors), [output.source for output in self.outputs]
        predicts = "return_predictions" in self.options.values()
        if outputs == ["result"] and not (predicts and self.form in _FROM_FORM):
            return "\n".join([*lines, _call(f"return {called}", arguments)])
        lines.append(_call(f"result = {called}", arguments))
        if predicts:
            lines += ["if return_predictions:", "    *others, predictions = result"]
            lines += ["    result = others if len(others) > 1 else others[0]"]
            lines += [f"    return {', '.join(outputs)}, predictions{_FROM_FORM.get(self.form, '')}"]
        return "\n".join([*lines, f"return {', '.join(outputs)}"])


def _arguments(parameters: Sequence[Parameter], given: Mapping[str, str], tensors: Mapping[str, str]) -> list[str]:
    """Return a call's arguments as source: leading tensors and positional-only ones first, then keywords."""
    last = max((i for i, each in enumerate(parameters) if each.name in given and not each.by_keyword), default=-1)
    while last + 1 < len(parameters) and parameters[last + 1].name in tensors and parameters[last + 1].by_position:
        last += 1
    positional = [given.get(each.name, str(each.default)) for each in parameters[: last + 1]]
    return positional + [
        f"{each.name.lstrip('.')}={given[each.name]}" for each in parameters[last + 1 :] if each.name in given
    ]


def _call(head: str, arguments: Sequence[str], tail: str = "") -> str:
    """Format ``head(arguments)tail`` on one line, or with one argument to a line if that would be too long."""
    line = f"{head}({', '.join(arguments)}){tail}"
    return line if len(line) <= LINE else f"{head}(\n" + "".join(f"    {each},\n" for each in arguments) + f"){tail}"


def _literal(value: Any) -> str:
    text = "{" + ", ".join(map(repr, sorted(value))) + "}" if isinstance(value, set) else repr(value)
    return text.replace("'", '"')
