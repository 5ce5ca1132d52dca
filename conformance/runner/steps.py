"""The steps of a case on one rank, each a short script of forward and backward calls."""

import contextlib

import torch
import torch.distributed as dist

from conformance.cases import inputs
from conformance.declaration import Adapter, Shard
from conformance.observation import BAD, INTERLEAVED, OTHER, TWICE, WATCHED, Call, Observation
from conformance.runner import frames
from conformance.runner.devices import DeviceWatch
from conformance.runner.invocation import Invocation
from conformance.runner.tracer import Tracer
from conformance.runner.wire import Step


def perform(step: Step, adapter: Adapter, shard: Shard, tracer: Tracer, watch: DeviceWatch) -> Observation:
    script = _Script(step, adapter, shard, tracer, watch if step.name == WATCHED else None)
    if not step.case.watched:
        watch.forget()
    before = _global_state(shard)
    raised = None
    try:
        with adapter.context(shard) if adapter.context else contextlib.nullcontext():
            script.play()
    except BaseException as error:  # sys.exit() in a loss is its failure, not the rank's end
        raised = frames.raised(error, script.phase)
    if tracer.stranded:  # even if the loss caught the exception that stopped it
        raised = frames.raised(tracer.stranded, script.phase, stranded=True)
    after = _global_state(shard)
    changed = [name for name in before if before[name] != after[name]]
    leak = f"left global state changed: {', '.join(changed)}" if changed else None
    if "the process group" in changed:
        leak = "destroyed the process group"
    return Observation(script.calls(), raised, leak, tuple(sorted(tracer.bridges)), watch.take())


class _Script:
    def __init__(self, step: Step, adapter: Adapter, shard: Shard, tracer: Tracer, watch: DeviceWatch | None) -> None:
        self.phase, self._watch = "setup", watch
        self._step, self._adapter, self._shard, self._tracer = step, adapter, shard, tracer
        self._earlier: list[Call] = []
        self._invocations: list[Invocation] = []

    def calls(self) -> tuple[Call, ...]:
        return (*self._earlier, *(invocation.seen() for invocation in self._invocations))

    def play(self) -> None:
        name = self._step.name
        if name == INTERLEAVED:
            # One backward through both unwinds them last first; two separate ones can go first first.
            self._backward(*self._forward(0, 1))
            for invocation in self._forward(0, 1):
                self._backward(invocation)
            return
        (invocation,) = self._forward(int(name == OTHER))
        if name == TWICE:
            self._backward(invocation, retain=True)
            self._earlier.append(invocation.seen())
        if name != BAD and self._step.case.differentiates:
            self._backward(invocation)

    def _forward(self, *variants: int) -> list[Invocation]:
        case, seed = self._step.case, self._step.seed
        group = case.grouping.locate(dist.get_rank())[0]
        made = [inputs.make(case, seed, group, variant, bad=self._step.name == BAD) for variant in variants]
        fresh = [Invocation(self._adapter, case, whole, self._shard, self._tracer, self._watch) for whole in made]
        self._invocations += fresh
        self.phase = "forward"
        for invocation in fresh:
            invocation.forward()
        for invocation in fresh[:-1]:  # a later call may have reused an earlier one's result
            invocation.read_outputs()
        return fresh

    def _backward(self, *invocations: Invocation, retain: bool = False) -> None:
        self.phase = "backward"
        if roots := [root for invocation in invocations for root in invocation.roots()]:
            values, upstream = zip(*roots, strict=True)
            with self._tracer.phase("backward"), invocations[0].watched("backward"):
                torch.autograd.backward(values, upstream, retain_graph=retain)
        for invocation in invocations:
            invocation.after_backward()


def _global_state(shard: Shard) -> dict[str, object]:
    try:
        group: object = dist.get_backend(shard.group), dist.get_backend()
    except (ValueError, RuntimeError):
        group = None
    state = {
        "the process group": group,
        "the default dtype": torch.get_default_dtype(),
        "the default device": torch.get_default_device(),
        "grad mode": torch.is_grad_enabled(),
        "autocast": torch.is_autocast_enabled(shard.device.type),
        "the RNG": torch.get_rng_state().numpy().tobytes(),
    }
    if shard.device.type == "cuda":
        state["the CUDA RNG"] = torch.cuda.get_rng_state(shard.device).numpy().tobytes()
    return state
