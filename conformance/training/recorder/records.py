"""What one rank writes down about one step, as JSON. Users store these files, so a field keeps its meaning for good."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .plan import write_whole

FOLDER = "steps"
Region = list[list[list[int]]]  # for each dimension, the [start, stop) ranges of the whole tensor that a shard holds


@dataclass
class Piece:
    """One rank's part of a tensor."""

    digest: str | None  # None for a gradient that is None
    region: Region
    ranks: list[int]  # whose pieces add up to the tensor's values there; only this rank, unless it is a partial sum
    weight: float = 1.0  # in that sum
    rescale: float = 1.0  # of a gradient: what the optimizer got, over this


@dataclass
class ParameterRecord:
    """A parameter on one rank, or one box of it there. A run that follows another uses that run's names.

    Its ``pieces`` are, in the order of time:

    - "initial": its values when the recorder first saw it, in the first step only;
    - "own": the values that the script had given it when the step began;
    - "start": the values that it then ran on;
    - "gradient": what the optimizer was about to use, if one stepped it on this rank;
    - "stepped": its values when that optimizer returned;
    - "end": its values when the next step began or the process ended, where they are known.
    """

    names: list[str]  # several if it is tied
    shape: list[int]  # of the whole tensor
    model: str  # the prefix that tells its model from the script's others
    pieces: dict[str, Piece] = field(default_factory=dict)
    is_used: bool = True  # whether this rank calls its module; a pipeline's rank may keep the other stages around
    settings: dict[str, Any] | None = None  # the optimizer's, if one stepped it on this rank
    has_leftover: bool = False  # whether its gradient was added to that of the step before
    is_called: bool = False  # whether its own module was seen to run in a forward that trains
    is_passed_over: bool = False  # whether it had a gradient, other than 0, that the step's first optimizer left out
    is_copy: bool = False  # whether it is the forward's copy of master weights, which the other records describe

    @property
    def name(self) -> str:
        return self.names[0]


@dataclass
class PassRecord:
    """One micro-batch's forward and backward. Each activation is kept as a few numbers for each token."""

    kind: str  # of the input: "tokens", "values", or "activations" that an earlier pipeline stage sent
    inputs: str  # the digest of the token ids, or of a sketch of each row of values
    points: list[str]  # where it was watched, in order: "MODULE input N" or "MODULE output N", for its Nth call
    widths: list[int]  # of the activation at each point
    forward: str  # the digest of the sketches, [point, row, position, number]
    backward: str  # and of their gradients', with NaN where there is none
    is_cleared: bool = False  # whether it opened a job, and zero_grad came between its backward and the next pass


@dataclass
class RankRecord:
    """One optimizer step on one rank."""

    number: int  # from 1, counted on through a command's jobs
    rank: int
    ranks: int
    backend: str
    torch: str
    is_first_of_job: bool
    device: str = "cpu"
    probe: float = 1.0  # what the loss's gradient is multiplied by in this step
    is_probed: bool = False  # whether that happened on this rank
    has_scaler: bool = False
    has_compiled_code: bool = False
    overflows: int = 0  # the attempts at this step that a loss scaler skipped
    precisions: dict[str, int] = field(default_factory=dict)  # how many calls of modules ran in each
    dropout: list[float] = field(default_factory=list)  # the rates that were switched off
    redraws_dropout: bool = False  # whether a backward ran a dropout again without restoring the random state
    random_in: list[str] = field(default_factory=list)  # "forward" and "loss", if torch drew random numbers there
    unmatched: list[str] = field(default_factory=list)  # parameters that the followed run lacks; none has a gradient
    parameters: list[ParameterRecord] = field(default_factory=list)
    passes: list[PassRecord] = field(default_factory=list)
    buffers: dict[str, str] = field(default_factory=dict)  # the digest of each, when the optimizer stepped

    def path(self, folder: str | Path) -> Path:
        return Path(folder, FOLDER, f"{self.number}-{self.rank}.json")

    def digests(self) -> list[str]:
        """Return the digests of all the tensors that it refers to."""
        pieces = [piece.digest for parameter in self.parameters for piece in parameter.pieces.values()]
        sketches = [digest for one in self.passes for digest in (one.inputs, one.forward, one.backward)]
        return list(filter(None, [*pieces, *sketches, *self.buffers.values()]))

    def write(self, folder: str | Path) -> None:
        write_whole(self.path(folder), json.dumps(self, default=vars).encode())


def read(path: Path) -> RankRecord:
    def parameter(fields: dict[str, Any]) -> ParameterRecord:
        pieces = {kind: Piece(**piece) for kind, piece in fields.pop("pieces").items()}
        return ParameterRecord(**fields, pieces=pieces)

    fields = json.loads(path.read_bytes())
    parameters, passes = map(parameter, fields.pop("parameters")), fields.pop("passes")
    return RankRecord(**fields, parameters=list(parameters), passes=[PassRecord(**one) for one in passes])


def files(folder: str | Path) -> list[Path]:
    return list(Path(folder, FOLDER).glob("[0-9]*.json"))


def last_step(folder: str | Path) -> int:
    """Return the number of the latest step that any rank has taken, or 0."""
    return max((int(path.stem.partition("-")[0]) for path in files(folder)), default=0)
