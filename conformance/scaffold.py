"""``conformance init``: a starting adapter, guessed from a function's signature."""

import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from conformance.errors import UsageError, suggest
from conformance.loading import reading

# What libraries call things, as patterns for a whole parameter name, and what the adapter passes.
_SHARD = {
    r".*group|pg": "shard.group",
    r"(device_)?mesh": "shard.mesh",
    r"(vocab|class|seq)_(start|offset)(_index|_idx)?": "shard.start",
    r"(vocab|class)_(end|stop)(_index|_idx)?": "shard.stop",
    r"(global_|total_)?vocab_size|num_classes|seq_len": "shard.total",
    r"(tp_)?rank": "shard.rank",
    r"(tp_|world_)size": "shard.world_size",
}
_OPTIONS = {
    r"ignore_(index|idx)": "ignore_index",
    r"(label_)?smoothing": "label_smoothing",
    r"(class_|ce_)?weights?": "class_weight",
    r"temperature": "temperature",
    r"(logit_)?soft_?cap(ping)?": "softcap",
    r"z_loss.*|lse_square_scale": "z_loss",
    r"(linear_)?bias": "bias",
    r"reduction": "reduction",
}
_TARGET = r".*(target|label)s?|(input_)?ids|y"
_HIDDEN = r"hidden.*|e|embeddings?|features"
_WEIGHT = r".*weights?|w|c|classifier|(lm_)?head"


def write(spec: str, output: str | None) -> tuple[str, Path | None]:
    """The adapter's source, and where it was written; ``output`` "-" writes no file."""
    source, _, name = spec.rpartition(":")
    if not source or not name:
        raise UsageError(f"init takes package.module:function or path/file.py:function, got {spec!r}")
    module, _ = reading.open_module(source)
    function = getattr(module, name, None)
    if not callable(function):
        public = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise UsageError(f"{source} has no function {name!r}{suggest(name, public)}")
    if inspect.isclass(function):
        raise UsageError(f"{spec} is a class: name a function that calls it")
    imports = f"from {module.__name__} import {name}"
    if source.endswith(".py"):
        root = Path(source).resolve().parents[module.__name__.count(".")]
        imports = f"import sys\nsys.path.append({str(root)!r})\n{imports}"
    text = render(function, name, imports)
    if output == "-":
        return text, None
    path = Path(output or f"{name}_adapter.py")
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise UsageError(f"{path} exists and was left alone: name another file with -o") from None
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    return text, path


def render(function: Callable[..., Any], name: str, imports: str) -> str:
    try:
        every = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        raise UsageError(f"{name} has no signature to read") from None
    parameters = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    names = [parameter.name.lower() for parameter in parameters]
    if len(names) < 2:
        raise UsageError(f"{name} must take at least logits and a target, but takes ({', '.join(names)})")
    layout = _layout(name, names)
    tensors = ["hidden", "weight", "target"] if layout == "linear" else ["logits", "target"]
    order = ["weight", "hidden", "target"] if layout == "linear" and re.fullmatch(_WEIGHT, names[0]) else tensors

    arguments, options, unknown = list(order), {}, []
    for parameter in parameters[len(tensors) :]:
        required = parameter.default is parameter.empty
        # In the sequence layout the shard's range is of steps, and says nothing of the classes.
        of_classes = layout == "sequence" and re.search("vocab|class", parameter.name)
        value = None if of_classes else _match(_SHARD, parameter.name)
        if option := _match(_OPTIONS, parameter.name):
            off = {"ignore_index": -100, "label_smoothing": 0.0, "temperature": 1.0, "z_loss": 0.0, "reduction": "none"}
            value, options[option] = option, off.get(option)
            if not required and option != "reduction" and parameter.default in (None, 0):
                options[option] = parameter.default
        elif value is None and (required or parameter.kind is parameter.POSITIONAL_ONLY):
            value = "None"
            unknown.append(parameter.name)
        if value is not None:
            arguments.append(value if parameter.kind is parameter.POSITIONAL_ONLY else f"{parameter.name}={value}")

    declaration = [f'layout="{layout}"']
    if supports := [option for option in options if option != "reduction"]:
        declaration.append("supports={" + ", ".join(f'"{option}"' for option in supports) + "}")
    if "reduction" in options:
        declaration.append('reductions={"none", "mean", "sum"}')
    signature = ", ".join([*tensors, "shard", *(f"{option}={default!r}" for option, default in options.items())])
    notes = [f"    # Fill in {parameter}, whose meaning the signature does not give.\n" for parameter in unknown]
    if not any("shard." in argument for argument in arguments) and layout != "mesh":
        notes.append("    # It takes no group. Declare world_sizes={1}, or a setup= that makes its groups.\n")
    body = "".join(f"        {argument},\n" for argument in arguments)
    return (
        f'"""An adapter for {name}, guessed from its signature: check it against what the function documents."""\n\n'
        f"import conformance\n{imports}\n\n\n"
        '# A loss that computes in fp32 also declares dtypes={"fp32", "bf16", "fp16"}.\n'
        f"@conformance.adapter({', '.join(declaration)})\n"
        f"def {name}_adapter({signature}):\n{''.join(notes)}    return {name}(\n{body}    )\n"
    )


def _layout(name: str, names: list[str]) -> str:
    third_is_target = len(names) > 2 and re.fullmatch(_TARGET, names[2]) and not re.fullmatch(_TARGET, names[1])
    if third_is_target or (len(names) > 2 and re.fullmatch(_HIDDEN, names[0])):
        return "linear"
    if "mesh" in name.lower() or "dtensor" in name.lower():
        return "mesh"
    return "sequence" if "sequence" in name.lower() or "sp_group" in names[:3] else "vocab"


def _match(patterns: dict[str, str], name: str) -> str | None:
    return next((value for pattern, value in patterns.items() if re.fullmatch(pattern, name.lower())), None)
