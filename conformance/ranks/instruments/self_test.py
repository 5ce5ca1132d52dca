"""A test that collectives and host syncs are detected on this torch, which each rank runs before it tests any loss."""

import torch
import torch.distributed as dist

from conformance.ranks.instruments.devices import DeviceWatch
from conformance.ranks.instruments.tracer import Tracer


def run(tracer: Tracer, watch: DeviceWatch, device: torch.device) -> None:
    """Raise if, on this release of torch, the tracer misses a collective or the device watch misses a host sync."""
    leaf = torch.ones(2, device=device, requires_grad=True)
    with tracer.recording() as collectives, watch.watching("forward", [leaf]):
        peak = leaf.detach().clone()
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        doubled = leaf * 2
        doubled.register_hook(lambda gradient: gradient * gradient.tolist()[0])
        (doubled * peak).sum().backward()
    signatures = [dict(collective.signature) for collective in collectives]
    if [(each["op"], each["reduction"]) for each in signatures] != [("all_reduce", "MAX")]:
        raise RuntimeError(f"one all_reduce with MAX was traced as {signatures}")
    if (syncs := [sync.what for sync in watch.take().syncs]) != [".tolist()"]:
        raise RuntimeError(f"one .tolist() in backward was seen as {syncs}")
