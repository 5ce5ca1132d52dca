"""The Triton kernels' launch shapes, or *tiles*: ``default.json``, and a table for each tuned GPU (``sm90.json``).

``conformance bench --tune`` writes a table, and ``IMPLS_TILES`` may name one that is kept elsewhere. Nothing is tuned
at run time. A tile sets the order in which a row is summed, so ranks that hold the same logits must use the same tile
to hold the same bits.
"""

import functools
import json
import os
from pathlib import Path
from typing import NamedTuple

import torch

FOLDER = Path(__file__).parent
VARIABLE = "IMPLS_TILES"


class Tile(NamedTuple):
    """The launch shape with which one Triton program loops over a wide, contiguous row."""

    block: int  # the columns in one iteration of the loop
    warps: int
    stages: int  # the iterations whose loads are in flight together; 1 loads straight into registers

    @property
    def threads(self) -> int:
        return 32 * self.warps

    def is_valid(self) -> bool:
        """Return whether the kernels can use this tile. Each thread must get a whole 16-byte vector of bf16."""
        return (
            all(type(each) is int for each in self)
            and self.warps in (1, 2, 4, 8, 16)
            and self.block in (2**power for power in range(11, 16))
            and self.block >= 8 * self.threads
            and 1 <= self.stages <= 4
        )


def architecture(device: torch.device) -> str:
    """Return the name under which a device's launch shapes are stored: "sm90", "gfx942", or "default" on a CPU."""
    if device.type != "cuda":
        return "default"
    properties = torch.cuda.get_device_properties(device)
    return properties.gcnArchName.partition(":")[0] if torch.version.hip else f"sm{properties.major}{properties.minor}"


@functools.cache
def table(device: torch.device) -> dict[str, Tile]:
    """Return each Triton kernel's launch shape (block, warps and stages) on this device, by kernel name.

    They come from the file that ``IMPLS_TILES`` names, or else the architecture's. ``default.json`` supplies the rest.
    """
    tiles = read(FOLDER / "default.json")
    own = Path(os.environ.get(VARIABLE) or FOLDER / f"{architecture(device)}.json")
    if os.environ.get(VARIABLE) or own.exists():
        tuned = read(own)
        if unknown := tuned.keys() - tiles.keys():
            raise ValueError(
                f"{own} has a tile for {min(unknown)!r}, which is no kernel's name. Use {', '.join(tiles)}"
            )
        tiles |= tuned
    return tiles


def read(path: Path) -> dict[str, Tile]:
    try:
        tiles = {name: Tile(**fields) for name, fields in json.loads(path.read_bytes())["tiles"].items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"cannot read {path} as a table of tiles from `conformance bench --tune`: {error!r}") from None
    for name, tile in tiles.items():
        if not tile.is_valid():
            raise ValueError(
                f"{path} gives {name!r} the {tile}. The block must be a power of two from 2048 to 32768, and at least "
                "256 for each warp; the warps a power of two up to 16; and the stages 1 to 4"
            )
    return tiles


def write(path: Path, tiles: dict[str, Tile], tuned_on: str) -> None:
    """Write the kernels' launch shapes to a JSON file. ``tuned_on`` says where and with what they were measured."""
    rows = ",\n".join(f"    {json.dumps(name)}: {json.dumps(tile._asdict())}" for name, tile in tiles.items())
    path.write_text(f'{{\n  "tuned_on": {json.dumps(tuned_on)},\n  "tiles": {{\n{rows}\n  }}\n}}\n')
