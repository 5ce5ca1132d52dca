"""How to start a framework's own training program, and the ways in which it can split a step."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from conformance.core.declaration import Declaration

CASE_PREFIX = "program"
ROWS = 8  # of the global batch
STEPS = 3  # with a large gradient, with a small one, and with the program's own


@dataclass(frozen=True)
class Split:
    """One way to run a step. Its reference is the same program on one rank, with one micro-batch."""

    name: str
    ranks: int = 2
    flags: str = ""  # which make the split
    data_ranks: int = 1  # how many of the ranks get other rows
    micro_batches: int = 1
    shared: str = ""  # flags that the reference gets too, as for another model or optimizer
    dtype: str = "fp32"
    level: str = "standard"  # the lowest that has it
    why_not_on_cpu: str = ""

    @property
    def rows(self) -> int:
        """The rows of each micro-batch."""
        return ROWS // (self.data_ranks * self.micro_batches)

    @property
    def all_flags(self) -> str:
        return f"{self.shared} {self.flags}".strip()

    @property
    def reference(self) -> Self:
        return replace(self, name="", ranks=1, flags="", data_ranks=1, micro_batches=1, level="", why_not_on_cpu="")


Command = Callable[[Path, Split], str]  # writes what a split needs into a folder, and returns its line for the shell


@dataclass(frozen=True, eq=False, kw_only=True)
class Program(Declaration):
    splits: tuple[Split, ...]

    @property
    def case_prefix(self) -> str:
        return CASE_PREFIX

    def command(self, folder: Path, split: Split) -> str:
        """Return the split's whole line for the shell. What it writes goes to the run's own folder."""
        exports = "".join(f"export {name}={shlex.quote(value)}; " for name, value in self.env.items())
        return f'cd "$XENT_RUN_DIR"; {exports}{self.function(folder, split)}'


def program(
    splits: Sequence[Split], env: Mapping[str, str] | None = None, note: str | None = None
) -> Callable[[Command], Program]:
    """Declare a program. All its commands get one folder. ``note`` names the settings that are not its defaults."""
    return lambda command: Program(
        function=command,
        name=command.__name__,
        splits=tuple(splits),
        dtypes=frozenset(split.dtype for split in splits),
        world_sizes=frozenset(split.ranks for split in splits),
        devices=frozenset({"cpu", "cuda"}),
        supports=frozenset(),
        mesh_dims=frozenset(),
        setup=None,
        context=None,
        env=env or {},
        cpu_env={},
        imports=(),
        note=note,
    )
