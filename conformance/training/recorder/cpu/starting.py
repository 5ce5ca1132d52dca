"""Putting all the stand-ins in place, in a process that has just imported torch."""

from . import collectives, cuda, kernels, libraries, megatron, tensors


def start() -> None:
    for part in (tensors, cuda, collectives, kernels, libraries, megatron):
        part.stand_in()
