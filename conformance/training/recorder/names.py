"""Names of parameters and modules that are the same in two runs, however each wraps or splits its model."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from torch import nn

# What DDP, FSDP, checkpointing, torch.compile and Lightning insert into names.
_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module"}
Shapes = Mapping[str, list[int]]


def plain(name: str) -> str:
    """Remove from the name of a parameter or module the parts that wrappers insert."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def walk(
    module: nn.Module, known: Callable[[nn.Module], str | None], key_of: Callable[[nn.Module, str], str], path: str = ""
) -> Iterator[tuple[str, nn.Module]]:
    """Yield a module and all within it, each with its ``known`` name, or else its plain path from the last such.

    ``key_of`` may change the name that a module has in its parent.
    """
    name = known(module)
    path = plain(path) if name is None else name
    yield path, module
    for key, child in module._modules.items():
        if child is not None:
            yield from walk(child, known, key_of, joined(path, key_of(child, key)))


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


class Renaming(NamedTuple):
    """The replacement of one prefix by another. Each is empty, or ends with a dot."""

    old: str
    new: str

    def __call__(self, name: str) -> str | None:
        """Return the new name, or None if ``name`` lacks the prefix."""
        dotted = f"{name}." if name else ""
        return (self.new + dotted[len(self.old) :]).removesuffix(".") if dotted.startswith(self.old) else None


def best_renaming(ours: Shapes, theirs: Shapes) -> Renaming | None:
    """Return the renaming that turns the most of our names into one of theirs with the same shape, if any does.

    Of equally good ones it takes that which keeps the most of our names, and then the first in their order.
    """
    renamings = []
    for anchor in (next(iter(ours)), list(ours)[-1]):
        parts = anchor.split(".")
        for suffix in (".".join(parts[start:]) for start in range(len(parts))):
            ending_alike = (name for name in theirs if f".{name}".endswith(f".{suffix}"))
            renamings += [Renaming(anchor.removesuffix(suffix), name.removesuffix(suffix)) for name in ending_alike]

    def matches(renaming: Renaming) -> int:
        return sum(theirs.get(renaming(name) or "") == shape for name, shape in ours.items())

    best = max(dict.fromkeys(renamings), key=lambda renaming: (matches(renaming), -len(renaming.old)), default=None)
    return best if best and matches(best) else None
