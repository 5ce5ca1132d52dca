"""Adapters made from a reference loss by editing its text, so that each differs by just what it names."""

import functools
from pathlib import Path

import conformance

EVERY_REDUCTION = {"none", "mean", "sum"}
OPTIONS = {"ignore_index", "label_smoothing", "class_weight", "temperature", "softcap", "z_loss"}
DECLARATIONS = {
    "vocab": {"supports": OPTIONS | {"token_temperature", "uneven", "padded"}, "reductions": EVERY_REDUCTION},
    "sequence": {"supports": {"ignore_index", "label_smoothing", "uneven"}, "reductions": EVERY_REDUCTION},
    "mesh": {
        "supports": {"ignore_index", "dim", "soft_labels", "uneven"},
        "reductions": EVERY_REDUCTION,
        "mesh_dims": {"dp", "sp", "tp"},
    },
    "linear": {"supports": {"bias", "temperature", "token_temperature", "uneven"}, "returns": ("log_probs", "entropy")},
}


@functools.cache
def source(layout):
    return (Path(__file__).parent / "reference" / f"{layout}.py").read_text()


def edited(name, layout, *edits, **declaration):
    """``edits`` alternate between a piece of the reference, which must occur once, and its replacement."""
    text = source(layout)
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert text.count(old) == 1, f"{name}: {old!r} occurs {text.count(old)} times in the {layout} reference"
        text = text.replace(old, new)
    return from_text(name, layout, text, **declaration)


def from_text(name, layout, text, **declaration):
    function = functools.partial(_call, name, text)
    return conformance.adapter(layout, name=name, **DECLARATIONS[layout] | declaration)(function)


def _call(name, text, *arguments, **options):
    return _compiled(name, text)(*arguments, **options)


@functools.cache
def _compiled(name, text):
    namespace = {"__name__": name, "STATE": {}}
    exec(compile(text, f"{name}.py", "exec"), namespace)
    return namespace["loss"]
