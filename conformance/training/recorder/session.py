"""The recorder in one process: when a step begins and ends, and what is written down then.

A step begins with the first forward that records a graph, and takes in every optimizer that steps before the next one.
"""

import multiprocessing.util
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from . import dropout, optimizers, precision, records, shards
from .forwards import Forwards
from .leftovers import Leftovers
from .lockstep import Lockstep, Stepping
from .models import Model, Models, Parameter
from .parts import Held
from .plan import ENOUGH, LARGE, REJECTS_LARGE, SAME_NAMES, Plan, Refusal, notify, stop
from .records import ParameterRecord, RankRecord

# A clip that takes effect hides a constant factor, and one that does not hides a wrong norm. So the loss's gradient is
# made this much larger in the first step, and this much smaller in the second.
_PROBE = 2.0**10
_PROBE_IN_FP16 = 2.0**3  # with no loss scaler, since the range is narrow
_MOST_REJECTIONS = 3


@dataclass
class _OpenStep:
    record: RankRecord
    is_judged: bool  # false for the step after the last, which runs only to show that there is one
    forwards: Forwards
    enrolled: dict[int, tuple[Parameter, ParameterRecord]] = field(default_factory=dict)  # by the tensor's id
    unscaled: set[int] = field(default_factory=set)  # the ids of the optimizers whose gradients a scaler has unscaled
    backwards: int = 0
    cleared_at: set[int] = field(default_factory=set)  # the counts of backwards at which zero_grad was called
    optimizer_steps: int = 0
    would_redraw: bool = False  # during a backward, until it restores the random state


class Session:
    def __init__(self, plan: Plan, models: Models) -> None:
        self.plan, self.models = plan, models
        self.lockstep, self._leftovers = Lockstep(plan, models.given), Leftovers()
        self.step: _OpenStep | None = None
        self._first = 1 if models.given else records.last_step(plan.folder) + 1  # a command may have several jobs
        self._is_settled = False  # until the first backward, a script may still wrap, shard or load its models
        self._has_scaler = self._has_stepped = False
        if plan.follow:
            models.follow(self.lockstep.followed)

    # Forward

    def before_outermost_call(self, caller: Any, batch: Tensor | None, trains: bool) -> Forwards:
        """Get the weights ready for a call of a module, or of a compiled function, and return what watches it."""
        is_new = isinstance(caller, nn.Module) and self.models.note_call(caller)
        step = self.step
        if trains and (step is None or step.optimizer_steps):
            step = self._begin(survey=is_new)
        elif step and not step.optimizer_steps:
            if is_new or (trains and not self._is_settled and step.forwards.opens_pass(caller, batch)):
                self._enrol(step, self.models.survey(afresh=not self._is_settled))
        elif is_new and not self.plan.watches_only:
            for model in self.models.survey(afresh=not self._is_settled):
                self.lockstep.give_weights(model, step.record.number + 1 if step else self._first)
        forwards = step.forwards if step and not step.optimizer_steps else Forwards(sketches=False)
        forwards.entering_outermost(caller, batch, trains)
        return forwards

    def note_dropout(self, rate: float) -> None:
        step = self.step
        if step and not step.optimizer_steps:
            step.record.dropout = sorted({*step.record.dropout, rate})
            step.record.redraws_dropout |= step.would_redraw

    def note_random_state_set(self) -> None:
        if self.step:
            self.step.would_redraw = False

    def _begin(self, survey: bool = False) -> _OpenStep:
        last = self.step
        if last:
            self._end(last, [*last.enrolled.values()])
        number = last.record.number + 1 if last else self._first
        backend = str(dist.get_backend()) if dist.is_initialized() else "no group"
        record = RankRecord(number, shards.rank(), shards.ranks(), backend, str(torch.__version__), last is None)
        if self.plan.probe is not None:  # a rank with nothing to learn may run no backward, and get the others' sum
            record.probe, record.has_scaler = self.plan.probe, self._has_scaler
        self.step = step = _OpenStep(record, number <= self.plan.steps, Forwards(self.plan.sketches))
        if survey or last is None or self.models.is_outdated():
            self.models.survey(afresh=last is None)
        if number == 1 and not self.models.given:
            self.lockstep.check_room(self.models.found)
        self._enrol(step, self.models.found)
        return step

    def _enrol(self, step: _OpenStep, found: list[Model]) -> None:
        known = {id(parameter) for model in self.models.found for parameter in model.parameters}
        step.enrolled = {key: pair for key, pair in step.enrolled.items() if id(pair[0]) in known}
        for model in found:
            rates = dropout.switch_off_in(model.modules())
            for rate in rates if model.is_trained else ():
                self.note_dropout(rate)
            if step.is_judged and not self.plan.watches_only:
                step.enrolled |= {id(pair[0].tensor): pair for pair in self.lockstep.enrol(model, step.record.number)}

    # Backward

    def before_backward(self, is_of_a_loss: bool) -> float:
        """Return what to multiply the loss's gradient by, if this backward starts from a loss."""
        step = self.step
        if step is None or (step.optimizer_steps and not (self.models.has_calls or step.forwards.passes)):
            step = self._begin_late()
        self._is_settled = True
        step.forwards.starting_backward()
        step.backwards, step.would_redraw = step.backwards + 1, True
        step.record.is_probed |= is_of_a_loss  # now, since an optimizer may step within this backward
        self._leftovers.before_backward()
        if step.backwards == 1:
            step.record.probe = self._probe(step)
            if self._has_made_large(step):
                notify(self.plan, LARGE)
        return (1.0 if step.record.has_scaler else step.record.probe) * (1 + self.plan.loss_rounding)

    def after_backward(self) -> None:
        assert self.step
        step = self.step
        step.would_redraw = False
        self._leftovers.after_backward()
        if step.backwards == 1 and step.forwards.has_compiled_code:
            gradients = (one.tensor.grad for one, _ in step.enrolled.values())
            narrow = precision.of_gradients(shards.local(gradient) for gradient in gradients if gradient is not None)
            step.forwards.precisions.update([narrow] if narrow else [])

    def _begin_late(self) -> _OpenStep:
        """Begin a step whose forward called no module, and so has run on the script's own weights."""
        step = self._begin()
        if self.plan.follow and step.record.number == 1:
            for _, record in step.enrolled.values():
                theirs = self.lockstep.followed[0].tensor(record.name, "own")
                own = record.pieces["own"]
                if theirs and not theirs.read(own.region).equal(self.lockstep.store.load(str(own.digest))):
                    raise Refusal("it calls no nn.Module, so its initial weights cannot be replaced: seed them")
        return step

    def _probe(self, step: _OpenStep) -> float:
        number = step.record.number
        if not step.is_judged:
            return 1.0
        is_narrow = "fp16" in step.forwards.precisions and not step.record.has_scaler
        if self.plan.probe is not None:
            return min(max(self.plan.probe, 1 / _PROBE_IN_FP16), _PROBE_IN_FP16) if is_narrow else self.plan.probe
        if self.plan.follow:
            return self.lockstep.followed[number - 1].ranks[0].probe
        size = _PROBE_IN_FP16 if is_narrow else _PROBE
        return {1: size if self.plan.tests_clip else 1 / size, 2: 1 / size}.get(number, 1.0)

    def _has_made_large(self, step: _OpenStep) -> bool:
        """Return whether a command's gradient is made large in this step, which its runner must hear of."""
        return self.plan.probe is None and step.record.probe > 1

    def note_zero_grad(self) -> None:
        """Note a dry run. Stop a first run that keeps throwing the large gradient away, as when it skips spikes."""
        step = self.step
        if step and step.backwards and step.record.is_first_of_job:
            step.forwards.note_zero_grad()
        if step and self._has_made_large(step) and not step.optimizer_steps and not self.plan.follow:
            step.cleared_at.add(step.backwards)
            if len(step.cleared_at) - step.record.overflows >= _MOST_REJECTIONS:
                stop(self.plan, REJECTS_LARGE)

    # A loss scaler. Its gradients are probed once they are unscaled, where there is no fp16 to overflow.

    def note_scaler(self) -> None:
        self._has_scaler = True
        if self.step:
            self.step.record.has_scaler = True

    def after_unscaling(self, optimizer: Optimizer) -> None:
        if self.step is None and self._has_scaler:
            self._begin_late()
        step, tensors = self.step, optimizers.tensors_of(optimizer)
        if step and step.record.has_scaler:
            for tensor in tensors:
                if tensor.grad is not None and id(tensor) not in step.unscaled:
                    tensor.grad.mul_(step.record.probe)
            step.unscaled.update(map(id, tensors))

    def note_overflow_unless_stepped(self) -> None:
        if self.step and not self.step.optimizer_steps:
            self.step.record.overflows += 1
            self.step.forwards.passes.clear()
            self.step.unscaled.clear()

    # The optimizer

    def before_optimizer(self, optimizer: Optimizer) -> Stepping | None:
        """Record and replace the gradients. Return None if this is no real step, as ``get_state_dict`` takes one."""
        if self.plan.watches_only:
            return None
        self.models.note_optimizer(optimizer)
        step, tensors = self.step, optimizers.tensors_of(optimizer)
        stepped = self.models.stepped()
        held: list[Held] = [*tensors, *(part for tensor in tensors for part in stepped.within(tensor))]
        taken = (step.enrolled[id(one)][1] for one in held if step and id(one) in step.enrolled)
        is_again = any(record.settings for record in taken)
        if step is None or is_again or not step.backwards:
            if not any(tensor.grad is not None and shards.local(tensor.grad).any() for tensor in tensors):
                return None
            if step is None or is_again:
                step = self._begin_late()
        if not step.is_judged:
            stop(self.plan, ENOUGH, ranks=step.record.ranks)
        self._is_settled = True
        if self.models.is_outdated():
            self._enrol(step, self.models.survey(afresh=False))
        self.after_unscaling(optimizer)  # which a fused optimizer does by itself
        stepping = list(self._stepping(step, optimizer))
        scale = getattr(optimizer, "grad_scale", None)
        self.lockstep.hand_over(stepping, step.record.number, step.record.probe, float(scale or 1))
        return stepping

    def _stepping(self, step: _OpenStep, optimizer: Optimizer) -> Iterator[tuple[Held, ParameterRecord]]:
        """Yield each parameter or part that an optimizer steps, with its record, which gets the settings."""
        stepped = self.models.stepped()
        for tensor, settings in optimizers.settings_of(optimizer):
            has_leftover, held = self._leftovers.take(tensor), list[Held](stepped.bind(tensor))
            for one in held or [tensor]:
                if id(one) in step.enrolled:
                    record = step.enrolled[id(one)][1]
                    record.settings, record.has_leftover = settings, has_leftover
                    step.record.device = tensor.device.type
                    yield one, record
                elif tensor.grad is not None and tensor.numel():
                    raise Refusal(self._why_unknown(one))

    def after_optimizer(self, stepping: Stepping, watch: optimizers.Watch) -> None:
        assert self.step
        step = self.step
        for _, record in stepping:
            if watch.has_averaged_gradients:
                piece = record.pieces["gradient"]
                piece.ranks, piece.weight = list(range(step.record.ranks)), piece.weight / step.record.ranks
            record.settings = (record.settings or {}) | {"precision": watch.precision}
        self.lockstep.stepped(stepping, step.record.number)
        if not step.optimizer_steps:
            self._complete(step)
            self.lockstep.close_step()
        step.optimizer_steps, self._has_stepped = step.optimizer_steps + 1, True
        step.record.write(self.plan.folder)

    def _complete(self, step: _OpenStep) -> None:
        """Fill in the record when the step's first optimizer has stepped, and claim its file."""
        record, forwards = step.record, step.forwards
        record.precisions, record.random_in = dict(forwards.precisions), sorted(forwards.random_in)
        record.has_compiled_code = forwards.has_compiled_code
        record.passes = forwards.saved(self.lockstep.store)
        record.parameters = [parameter for _, parameter in step.enrolled.values()]
        for parameter, its in step.enrolled.values():
            its.is_called = any(name.rpartition(".")[0] in forwards.called - {""} for name in its.names)
            left = None if its.settings else parameter.tensor.grad
            its.is_passed_over = left is not None and bool(shards.local(left).any())
        record.buffers = {name: self.lockstep.store.save(shards.local(one)) for name, one in self.models.buffers()}
        for model in self.models.found:
            record.unmatched += [parameter.paths[0] for parameter in model.parameters if not parameter.names]
            for parameter in self.models.unused(model):
                if id(parameter.tensor) in step.enrolled and parameter.tensor.grad is None:
                    step.enrolled[id(parameter.tensor)][1].is_used = False
        claim = record.path(self.plan.folder).with_suffix(".claim")
        try:
            os.close(os.open(claim, os.O_CREAT | os.O_EXCL))
        except FileExistsError:
            raise Refusal(f"two of its processes take step {record.number} as rank {record.rank}") from None
        if record.is_first_of_job and not self.models.given:  # unlike atexit, this also runs in a forked process
            multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)

    def _why_unknown(self, tensor: Any) -> str:
        path = next((p.paths[0] for m in self.models.found for p in m.parameters if p.tensor is tensor), None)
        if path is None and shards.is_readable(tensor):
            return f"its optimizer steps a tensor of shape {list(tensor.shape)}, whose layout is not understood"
        if path is None:
            return f"it trains a {type(tensor).__name__} of {tensor.dtype}, whose values cannot be recorded"
        return (
            f"it trains {path}, of shape {list(tensor.shape)}, and the reference has no parameter of that name and "
            f"shape. {SAME_NAMES}"
        )

    # The end of a step

    def _end(self, step: _OpenStep, parameters: list[tuple[Parameter, ParameterRecord]]) -> None:
        """Record the weights again, since a script may change or broadcast them after its optimizer has returned."""
        if step.optimizer_steps and not self.plan.weight_rounding:
            before = [record.pieces.get("end") for _, record in parameters]
            for parameter, record in parameters:
                if shards.is_readable(parameter.tensor) and list(parameter.tensor.shape) == record.shape:
                    record.pieces["end"] = self.lockstep.weights(parameter.tensor)
            if before != [record.pieces.get("end") for _, record in parameters]:
                step.record.write(self.plan.folder)

    def finish(self, gradients: Mapping[str, Tensor | None] | None = None) -> None:
        """End a declared step. If no optimizer has stepped, record these gradients by name, or else each ``.grad``."""
        assert self.models.given
        step, given = self.step or self._begin(), self.models.given.parameters
        if self._has_stepped:
            self._end(step, [*step.enrolled.values()])
            return
        held = [one for model in self.models.found for one in model.parameters if one.names and one.names[0] in given]
        pairs = [(one.names[0], one.tensor.grad) for one in held] if gradients is None else gradients.items()
        self._complete(step)
        step.record.parameters = [self._handed_in(given[name], gradient) for name, gradient in pairs]
        step.record.write(self.plan.folder)

    def _handed_in(self, parameter: ParameterRecord, gradient: Held | None) -> ParameterRecord:
        if gradient is None:
            return replace(
                parameter, pieces={"gradient": shards.placed(torch.empty(parameter.shape, device="meta"), None)}
            )
        piece = shards.placed(gradient, self.lockstep.store.save(shards.local(gradient)))
        return replace(parameter, shape=list(gradient.shape), pieces={"gradient": piece})

    def _at_exit(self) -> None:
        """Record only what other ranks have stepped. A script that has finished may merge or convert its weights."""
        step, self.step = self.step, None
        if step:
            pairs = [pair for pair in step.enrolled.values() if not pair[0].is_copy]
            self._end(
                step, [(one, record) for one, record in pairs if one.tensor.requires_grad and not record.settings]
            )
        self.models.found = []
