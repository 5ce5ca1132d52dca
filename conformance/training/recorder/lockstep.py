"""Recording weights and gradients, and then replacing them with those of the run that this one follows.

Two free runs cannot be compared sharply: Adam's first step is the sign of the gradient, and errors compound. In
lockstep each step starts from the same weights, and each optimizer gets the same gradient, so each is judged alone.
"""

import math
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from . import models, shards, steps, store
from .given import Given
from .models import Model, Parameter
from .parts import Held, Part
from .plan import Plan, Refusal, one_rounding
from .records import ParameterRecord, Piece
from .steps import Copy, Sharded

Stepping = list[tuple[Held, ParameterRecord]]  # the parameters that an optimizer steps
_OFF_ZERO = 0.02  # the largest value that a parameter which starts at 0 is given


@dataclass
class _Replaced:
    """A parameter's values before the recorder replaced them."""

    model: object  # its outermost module then. A wrapper that comes later, such as DDP, may overwrite it on purpose.
    initial: Piece
    own: Piece
    given: str | None  # the digest of the replacement, by which a later change by the script is known


class Lockstep:
    def __init__(self, plan: Plan, given: Given | None = None) -> None:
        self.plan, self._given = plan, given
        self.store = store.Store(plan.folder, plan.follow)
        self.followed = steps.read(plan.follow) if plan.follow else []
        self._replaced: dict[Tensor, dict[object, _Replaced]] = {}  # a weak reference would make Module.to fail
        if given and not plan.watches_only:
            given.keep_weights(self.store)

    def weights(self, tensor: Held) -> Piece:
        """Save a parameter's present values. A run on rounded weights needs only their digest."""
        values = shards.local(tensor)
        return shards.placed(tensor, store.digest(values) if self.plan.weight_rounding else self.store.save(values))

    def give_weights(self, model: Model, number: int) -> None:
        """Give the followed run's weights to a model that runs before step ``number`` begins, as in an evaluation."""
        for parameter, found in self._present(model):
            self._replace(model, parameter, found, number, "initial" if number == 1 else "start")

    def enrol(self, model: Model, number: int) -> Iterator[tuple[Parameter, ParameterRecord]]:
        """Give a model the weights for step ``number``, and yield its records. A second call changes nothing."""
        for parameter, found in self._present(model):
            before, start = self._replace(model, parameter, found, number, "start")
            pieces = ({"initial": before.initial} if number == 1 else {}) | {"own": before.own, "start": start}
            shape = list(parameter.tensor.shape)
            yield parameter, ParameterRecord(parameter.names, shape, model.prefix, pieces, is_copy=parameter.is_copy)

    def _present(self, model: Model) -> list[tuple[Parameter, Piece]]:
        """Save all of a model's weights before any is replaced, since master weights and their copy may be one."""
        known = (one for one in model.parameters if one.names and shards.is_readable(one.tensor))
        return [(one, self.weights(one.tensor)) for one in known]

    def _replace(
        self, model: Model, parameter: Parameter, found: Piece, number: int, kind: str
    ) -> tuple[_Replaced, Piece]:
        tensor, name, start = parameter.tensor, parameter.names[0], found
        replaced = self._replaced.setdefault(parameter.owner, {})
        place = (
            (name, tensor.is_copy, str(tensor.region)) if isinstance(tensor, Part) else None
        )  # surveys make new parts
        before = replaced.get(place)
        if before is None or before.model != model.top:
            before = replaced[place] = _Replaced(model.top, found, found, None)
        elif before.given != found.digest:
            before.own = found
        built = self._given.weights(name, list(tensor.shape)) if self._given and number == 1 else None
        source = built or self._followed(number, name, kind)
        if source:
            is_equal = any(copy.pieces == [replace(found, ranks=copy.pieces[0].ranks)] for copy in source.copies)
            if not (is_equal or (built and self._must_keep_given_weights)):
                shards.assign(tensor, source)
                start = self.weights(tensor)
        elif self.plan.follow is None and (number, kind) == (1, "start") and parameter.paths[0] in model.zeros:
            shards.assign(tensor, self._off_zero(name, list(tensor.shape)))
            start = self.weights(tensor)
        before.given = start.digest
        if self.plan.weight_rounding:
            shards.jitter(tensor, f"{name} {number}", self.plan.weight_rounding)
            before.given = store.digest(shards.local(tensor))
        if before.given != found.digest:
            models.reshard(model)
            torch.clear_autocast_cache()
        return before, start

    def _off_zero(self, name: str, shape: list[int]) -> Sharded:
        """Return small values for a parameter that starts at 0, which would make other gradients 0."""
        values = _OFF_ZERO * shards.noise(tuple(shape), name)
        return Sharded(self.store, shape, [[Copy([shards.placed(values, self.store.save(values))])]])

    @cached_property
    def _must_keep_given_weights(self) -> bool:
        """Whether a declared step left all its given weights alone on one rank. To change any here is then a fault."""
        if not (self._given and self.followed) or self.plan.weight_rounding:
            return False
        held = (one for name in self._given.parameters for one in self.followed[0].parameters.get(name, ()))
        return all(one.pieces.get("own") == one.pieces.get("start") for one in held)

    def close_step(self) -> None:
        """Forget the replaced values: from now on, the weights that the script goes on with are its own."""
        self._replaced.clear()

    def hand_over(self, stepping: Stepping, number: int, probe: float, scale: float) -> None:
        """Record each parameter's gradient, and replace it with the one that its optimizer is to use.

        The gradients are ``probe`` times too large, and the optimizer will divide them by the loss scale ``scale``.
        """
        gradients = [shards.local(tensor.grad) for tensor, _ in stepping if tensor.grad is not None]
        digests = iter(self.store.save_all(gradients))
        for tensor, record in stepping:
            piece = shards.placed(tensor, None) if tensor.grad is None else shards.placed(tensor.grad, next(digests))
            record.pieces["gradient"] = replace(piece, weight=piece.weight / scale)
            self._replace_gradient(tensor, record, number, probe, scale)

    def _replace_gradient(self, tensor: Held, record: ParameterRecord, number: int, probe: float, scale: float) -> None:
        followed = self.followed[number - 1] if number <= len(self.followed) else None
        source = followed and followed.has_gradient(record.name) and followed.tensor(record.name, "gradient")
        if self.plan.weight_rounding and (exact := self._followed(number, record.name, "start")):
            shards.assign(tensor, exact)
        if tensor.grad is None:
            return
        if source:
            shards.assign(tensor.grad, source, scale)
        elif probe != 1:
            # Undo the probe. But a small gradient has not been clipped, so it grows no further than to a norm of 1.
            norm = shards.norm(shards.local(tensor.grad)) / scale
            record.pieces["gradient"].rescale = rescale = min(1 / probe, 2.0 ** max(0, -math.frexp(norm)[1]))
            tensor.grad.mul_(rescale)
        if self.plan.weight_rounding and followed:
            rounding = one_rounding(followed.optimizer_precision(record.name))
            shards.jitter(tensor.grad, f"{record.name} {number} gradient", rounding)

    def stepped(self, stepping: Stepping, number: int) -> None:
        """Record the weights that an optimizer has just made."""
        digests = self.store.save_all([shards.local(tensor) for tensor, _ in stepping])
        for (tensor, record), digest in zip(stepping, digests, strict=True):
            record.pieces["stepped"] = record.pieces["end"] = shards.placed(tensor, digest)
            if self.plan.weight_rounding:  # for an evaluation that follows
                shards.jitter(tensor, f"{record.name} {number + 1}", self.plan.weight_rounding)

    def check_room(self, found: list[Model]) -> None:
        """Refuse a run whose weights and gradients would not fit the disk. A first run leaves room for a second."""
        stored = (one for model in found for one in model.parameters if not one.is_copy)
        whole = {(id(one.owner), one.paths[0]): one.tensor for one in stored}.values()
        sizes = [(math.prod(tensor.shape) * shards.local(tensor).element_size(), tensor) for tensor in whole]
        trained = sum(size for size, tensor in sizes if tensor.requires_grad)
        needed = sum(size for size, _ in sizes) + 2 * self.plan.steps * trained * (1 if self.plan.follow else 2)
        copies = (one.tensor for model in found for one in model.parameters if one.is_copy)
        needed += self.plan.steps * sum(shards.local(copy).nbytes for copy in copies if shards.is_readable(copy))
        free = shutil.disk_usage(self.plan.folder).free
        if needed > free:
            raise Refusal(
                f"{self.plan.steps} steps of this model need {needed / 1e9:,.3g} GB in {self.plan.folder}, which has "
                f"{free / 1e9:,.3g} GB free. Use fewer --steps or a smaller model, or a larger disk: temporary "
                "recordings go to $TMPDIR"
            )

    def _followed(self, number: int, name: str, kind: str) -> Sharded | None:
        return self.followed[number - 1].tensor(name, kind) if number <= len(self.followed) else None
