"""The implementations that have a name. Listing them imports none of their libraries."""

from dataclasses import dataclass
from importlib import metadata
from typing import Self

from conformance.errors import UsageError

OURS = "xent-conformance"


@dataclass(frozen=True)
class Listed:
    name: str
    layout: str
    target: str  # package.module:name
    distribution: str = OURS
    install: str = ""
    strict: bool = False  # held to the plain bound, with no allowance for PyTorch's own error
    default: bool = False  # checked when no implementation is named

    @property
    def version(self) -> str | None:
        try:
            return metadata.version(self.distribution)
        except metadata.PackageNotFoundError:
            return "from source" if self.distribution == OURS else None

    def require(self) -> Self:
        if self.version is None:
            raise UsageError(f"{self.name} needs {self.distribution}, which is not installed: {self.install}")
        return self


def _ours(layout: str, stem: str) -> list[Listed]:
    """One of our losses on the back end that it picks, and on each by name."""
    target = f"{__name__}.ours:{stem}"
    return [
        Listed(f"impls-{stem}", layout, target, strict=True, default=True),
        Listed(f"impls-{stem}-torch", layout, f"{target}_torch", strict=True),
        Listed(f"impls-{stem}-triton", layout, f"{target}_triton", "triton", "pip install triton", strict=True),
    ]


LISTED = [
    *_ours("vocab", "vocab"),
    *_ours("sequence", "sequence"),
    *_ours("mesh", "mesh"),
    *_ours("linear", "linear"),
    *_ours("linear", "ppo"),
    Listed("loss_parallel", "vocab", f"{__name__}.loss_parallel:loss_parallel", "torch", "pip install torch"),
]


def names() -> list[str]:
    return ["impls", *(entry.name for entry in LISTED)]


def lookup(name: str) -> list[Listed]:
    return [entry for entry in LISTED if entry.name == name or (name == "impls" and entry.default)]
