"""Torch's switches for TF32 and other reduced precisions of fp32, in cuBLAS, cuDNN and oneDNN.

Torch 2.9 added ``fp32_precision`` switches, which form a tree in which "none" means the parent's value. Torch refuses
to read an older switch, such as ``allow_tf32``, that disagrees with them.
"""

import contextlib
import operator
from collections.abc import Iterator

import torch

from conformance.ranks.instruments.global_state import Switch, attribute

_BELOW_THE_ROOT = ("cuda.matmul", "cudnn", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")


def _switches() -> list[Switch]:
    """List the switches in the order of writing, as each may overwrite later ones. ``positions[0]`` turns one off."""
    old = [
        Switch(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, ("highest",)),
        attribute(torch.backends.cudnn, "allow_tf32", (False,)),
    ]
    if not hasattr(torch.backends, "fp32_precision"):
        return old
    owners = [torch.backends, *operator.attrgetter(*_BELOW_THE_ROOT)(torch.backends)]
    return old + [attribute(owner, "fp32_precision", ("none",)) for owner in owners]


def turn_off() -> None:
    for switch in _switches():
        switch.write(switch.positions[0])


@contextlib.contextmanager
def restored() -> Iterator[None]:
    """Put every switch back after the block."""
    before = [(switch, switch.get()) for switch in _switches()]
    try:
        yield
    finally:
        if any(switch.get() != position for switch, position in before):
            turn_off()
            for switch, position in before:  # writing only what differs lets the others follow their parents
                if position is not None:
                    switch.put(position)
