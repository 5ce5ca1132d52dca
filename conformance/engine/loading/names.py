"""The entries of ``conformance list``: implementations that can be checked by a short name, such as "megatron"."""

import contextlib
import importlib.util
from dataclasses import dataclass
from importlib import metadata
from typing import Self

from conformance.core.errors import UsageError

OURS = "xent-conformance"


@dataclass(frozen=True)
class Listed:
    name: str
    layout: str  # or "trainer" or "program"
    target: str  # package.module:name
    distribution: str = OURS
    install: str = ""
    strict: bool = False  # held to the plain tolerance, with no allowance for PyTorch's own error
    default: bool = False  # checked when no implementation is named
    untried: bool = False  # the adapter has never been run
    foreign: bool = False  # added by another package

    @property
    def version(self) -> str | None:
        # Nightly and vendors' builds of torch bring Triton under another name.
        for name in (self.distribution, *(["pytorch-triton"] if self.distribution == "triton" else [])):
            with contextlib.suppress(metadata.PackageNotFoundError):
                return metadata.version(name)
        return "from source" if self.distribution == OURS else None

    @property
    def state(self) -> str:
        """Return the status that ``conformance list`` shows: the library's version, how to install it, or "broken"."""
        if self.foreign and not _findable(self.target):
            return f"broken: {self.distribution} points to {self.target!r}, which is not there"
        state = f"{self.distribution} {self.version}" if self.version else f"not installed: {self.install}"
        return state + (" (this adapter has not been run on the library itself)" if self.untried else "")

    def require(self) -> Self:
        if self.version is None:
            raise UsageError(f"{self.name} needs {self.distribution}, which is not installed: {self.install}")
        return self


def _findable(target: str) -> bool:
    """Return whether the top-level package of ``target`` is installed. Looking any deeper would import it."""
    top = target.partition(":")[0].partition(".")[0]
    return top.isidentifier() and importlib.util.find_spec(top) is not None
