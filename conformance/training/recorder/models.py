"""Finding a script's models and their parameters, and naming them.

A model is an outermost module of which the script calls a part, or of which an optimizer holds a parameter, or a copy
of such a one, as for a moving average. The first one's parameters keep their names. Another model's get its class's
name as a prefix, unless it is trained too and no names clash, as with two pipeline stages. A run that follows another
takes that run's names instead. The parameters of a model that the suite has given always keep their names.
"""

import functools
import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from . import layouts, shards
from .given import Given
from .layouts import fsdp1, megatron
from .names import Renaming, Shapes, best_renaming, joined, plain, walk
from .parts import Held, Part, Stepped
from .records import ParameterRecord
from .steps import Step

LOOSE = "optimizer."  # the prefix of tensors that an optimizer holds and no module does


@dataclass(eq=False)
class Parameter:
    """A parameter, or one of the parts into which a framework has cut it."""

    tensor: Held
    owner: Tensor  # the module's parameter
    paths: list[str]  # its names within its model; several if it is tied
    names: list[str] = field(default_factory=list)  # in the recording; none if the followed run has no such parameter

    @property
    def is_copy(self) -> bool:
        return isinstance(self.tensor, Part) and self.tensor.is_copy


@dataclass(eq=False)
class Model:
    top: weakref.ref[nn.Module] | None  # None for tensors that are in no module
    is_trained: bool
    found_at: int  # on the clock that numbers new modules
    parameters: list[Parameter]
    prefix: str = ""
    claims: set[str] = field(default_factory=set)  # the names that no other model of this process can have

    def modules(self) -> list[nn.Module]:
        top = self.top() if self.top else None
        return [] if top is None else list(top.modules())

    @functools.cached_property
    def zeros(self) -> set[str]:
        """The paths of the trained parameters that are all 0 on this rank, as LoRA's B is at first."""
        present = [one for one in self.parameters if self.is_trained and shards.is_readable(one.tensor)]
        others = {one.paths[0] for one in present if not one.tensor.requires_grad or shards.local(one.tensor).any()}
        return {one.paths[0] for one in present} - others


class Models:
    """The models of this process."""

    def __init__(self, given: Given | None = None) -> None:
        self.given = given
        self.found: list[Model] = []
        self.module_names = WeakIdKeyDictionary()
        self._clock = itertools.count()
        self._modules = weakref.WeakValueDictionary[int, nn.Module]()  # all that exist, by when they were made
        self._optimizers = weakref.WeakValueDictionary[int, Optimizer]()
        self._called = WeakIdKeyDictionary()  # the modules that the script has called, with all that they contain
        self._followed: dict[str, ParameterRecord] | None = None  # by each of its names
        for module in given.model.modules() if given else ():
            self.note_module(module)

    def follow(self, steps: list[Step]) -> None:
        firsts = (held[0] for step in steps for held in step.parameters.values())
        self._followed = {name: parameter for parameter in firsts for name in parameter.names}

    def note_module(self, module: nn.Module) -> None:
        self._modules[next(self._clock)] = module

    def note_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer not in self._optimizers.values():
            self._optimizers[next(self._clock)] = optimizer

    def note_call(self, module: nn.Module) -> bool:
        """Note that the script calls ``module``. Return whether that is the first call of it."""
        if module in self._called:
            return False
        self._called.update(dict.fromkeys(module.modules()))
        for older in set(module.modules()).difference(self._modules.values()):  # than the recording
            self.note_module(older)
        return True

    @property
    def has_calls(self) -> bool:
        return bool(self._called)

    def unused(self, model: Model) -> list[Parameter]:
        """Return the model's parameters whose modules the script has never called."""
        top = model.top() if model.top else None
        if top is None:
            return []
        called = {path for path, module in self._walk(top) if module in self._called}
        whole = (one for one in model.parameters if one.tensor is one.owner)
        return [one for one in whole if called.isdisjoint(path.rpartition(".")[0] for path in one.paths)]

    def buffers(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the buffers that a checkpoint would hold, of the modules that the script has called."""
        for module, path in self.module_names.items():
            for name, tensor in module.named_buffers(recurse=False) if module in self._called else ():
                if name not in module._non_persistent_buffers_set and shards.is_readable(tensor):
                    yield joined(path, name), tensor

    def held(self) -> dict[int, Tensor]:
        """Return the tensors that any optimizer holds, by id."""
        groups = [group for optimizer in self._optimizers.values() for group in optimizer.param_groups]
        return {id(tensor): tensor for group in groups for tensor in group["params"]}

    def is_outdated(self) -> bool:
        """Return whether an optimizer holds a tensor that is in no model which is known to be trained."""
        untrained = {id(one.owner) for model in self.found if not model.is_trained for one in model.parameters}
        return not untrained.isdisjoint(self.held()) or bool(self._loose())

    def stepped(self) -> Stepped:
        return Stepped(one.tensor for model in self.found for one in model.parameters)

    def _loose(self) -> list[Tensor]:
        """Return the optimizers' tensors that are in no known model, and hold no part of one."""
        taken, stepped = self._taken(), self.stepped()
        others = (tensor for key, tensor in self.held().items() if key not in taken and shards.is_readable(tensor))
        return [tensor for tensor in others if tensor.numel() and not stepped.within(tensor)]

    def survey(self, afresh: bool) -> list[Model]:
        """Look for models, and return those that are new. With ``afresh``, first forget the known ones."""
        held = self.held()

        def is_trained(top: nn.Module) -> bool:
            _reshard(list(top.modules()) if afresh else [])
            stepped = (id(one) in held or layouts.is_trained_by_framework(one) for one in top.parameters())
            return any(stepped if held else (one.requires_grad for one in top.parameters()))

        def is_current(model: Model) -> bool:
            return model.is_trained or (
                bool(model.modules()) and not any(id(p.owner) in held for p in model.parameters)
            )

        self.found = [] if afresh else list(filter(is_current, self.found))
        before = list(self.found)
        tops = [(made_at, top, is_trained(top)) for made_at, top in self._tops()]
        given, is_fixed = self.given and self.given.model, bool(self.given and not self.given.may_be_copied)

        def precedence(entry: tuple[int, nn.Module, bool]) -> tuple[bool, bool, int, int]:
            made_at, top, trained = entry
            return not (top is given and (trained or is_fixed)), not trained, -len(list(top.parameters())), made_at

        tops.sort(key=precedence)
        of_trained = [_layout(top) for _, top, trained in tops if trained and held]
        for made_at, top, trained in tops:
            is_called = any(module in self._called for module in top.modules())
            if is_called or _layout(top) in of_trained or (top is given and is_fixed):
                self._add_top(top, made_at, trained)
        if loose := self._loose():
            first = sum(len(model.parameters) for model in self.found if model.top is None)
            parameters = [Parameter(one, one, [f"{LOOSE}{index}"]) for index, one in enumerate(loose, first)]
            self._add(Model(None, True, next(self._clock), parameters), "")
        return [model for model in self.found if model not in before]

    def _tops(self) -> Iterator[tuple[int, nn.Module]]:
        """Yield each module that is in no other, and any given one, with the time at which its oldest part was made."""
        made_at = {id(module): time for time, module in self._modules.items()}
        modules = list(self._modules.values())
        children = {id(child) for module in modules for child in module.children()}
        children.discard(id(self.given and self.given.model))
        for top in (module for module in modules if id(module) not in children):
            yield min(made_at.get(id(module), made_at[id(top)]) for module in top.modules()), top

    def _walk(self, top: nn.Module) -> list[tuple[str, nn.Module]]:
        return list(walk(top, self.given.name_of if self.given else lambda module: None, megatron.key_in_list))

    def _taken(self) -> set[int]:
        return {id(parameter.owner) for model in self.found for parameter in model.parameters}

    def _add_top(self, top: nn.Module, made_at: int, is_trained: bool) -> None:
        """Add the model of those parameters of ``top`` that are in no known model, if there are any."""
        taken = self._taken()
        if all(id(tensor) in taken for tensor in top.parameters()):
            return
        _reshard(list(top.modules()))
        parameters = [one for one in _parameters(self._walk(top)) if id(one.owner) not in taken]
        if not parameters:
            return
        model = Model(weakref.ref(top), is_trained, next(self._clock), parameters)

        def is_replaced(old: Model) -> bool:  # as when a script builds its model anew and loads a checkpoint
            is_later = made_at > old.found_at or (old.top is not None and old.top() is top)
            return is_later and old.is_trained == is_trained and _shapes(old) == _shapes(model)

        self.found = [old for old in self.found if not is_replaced(old)]
        inner = [module for path, module in top.named_modules() if not plain(path)][-1]
        renaming = self._add(model, type(inner).__name__)
        paths: dict[nn.Module, str] = {}
        for path, module in self._walk(top):
            path = paths.setdefault(module, path)  # a shared module keeps its first name
            renamed = path if self.given and self.given.owns(module) else renaming(path) if renaming else None
            if renamed is not None:
                self.module_names[module] = renamed

    def _add(self, model: Model, class_name: str) -> Renaming | None:
        """Name the model's parameters, add it, and return what turns its own names into those of the recording."""
        renaming: Renaming | None = Renaming("", "")
        if not self._keeps_its_names(model):
            renaming = self._prefixed(class_name) if self._followed is None else self._match(model)
        self.found.append(model)
        if renaming is None:
            return None
        model.prefix, known = renaming.new, (self._followed or {}) | (self.given.parameters if self.given else {})
        for parameter in model.parameters:
            names = [name for path in parameter.paths if (name := renaming(path))]
            model.claims.update(names)
            theirs = next((known[name] for name in names if name in known), None)
            if theirs and theirs.shape == list(parameter.tensor.shape):
                parameter.names, model.prefix = theirs.names, theirs.model
            elif self._followed is None:
                parameter.names = names
        return renaming

    def _keeps_its_names(self, model: Model) -> bool:
        paths, given = _shapes(model).keys(), self.given
        is_free = all(other.claims.isdisjoint(paths) for other in self.found)
        if given is None or model.top is None:
            return self._followed is None and (not self.found or (model.is_trained and is_free))
        is_unused = all(other.top != weakref.ref(given.model) for other in self.found)
        is_a_stage = given.may_be_copied and model.is_trained and is_unused  # which may hold other stages' modules too
        return not paths.isdisjoint(given.parameters) and (is_free or is_a_stage)

    def _prefixed(self, class_name: str) -> Renaming:
        prefixes = {other.prefix for other in self.found}
        numbered = (f"{class_name}{number if number > 1 else ''}." for number in itertools.count(1))
        return Renaming("", next(prefix for prefix in numbered if prefix not in prefixes))

    def _match(self, model: Model) -> Renaming | None:
        """Match a model with parameters of the followed run that are still free.

        A model that is not trained, such as a copy for evaluation, cannot be another part of a model that is here.
        """
        assert self._followed is not None
        claims = defaultdict[str, set[str]](set)
        for other in self.found:
            claims[other.prefix] |= other.claims
        claimed = set().union(*claims.values())
        free = {
            name: theirs.shape
            for name, theirs in self._followed.items()
            if name not in claimed and (model.is_trained or not claims[theirs.model])
        }
        return best_renaming(_shapes(model), free)


def _parameters(modules: list[tuple[str, nn.Module]]) -> Iterator[Parameter]:
    """Yield the modules' readable parameters, or the parts of those that a framework has laid out."""
    whole: dict[int, Parameter] = {}
    for path, module in modules:
        for name, tensor in module.named_parameters(recurse=False, remove_duplicate=False):
            whole.setdefault(id(tensor), Parameter(tensor, tensor, [])).paths.append(joined(path, name))
    laid_out = layouts.read(modules)
    for key, one in whole.items():
        if key in laid_out:
            yield from (Parameter(part, one.owner, paths or one.paths) for paths, part in laid_out[key])
        elif shards.is_readable(one.tensor):
            yield one


def reshard(model: Model) -> None:
    """Make FSDP drop any whole weights that it has gathered, so that it gathers them again from the shards."""
    _reshard(model.modules())


def _reshard(modules: list[nn.Module]) -> None:
    for module in modules:
        if hasattr(type(module), "_get_fsdp_state"):
            module.reshard()  # type: ignore[operator]
        fsdp1.reshard(module)


def _layout(top: nn.Module) -> list[torch.Size]:
    return [tensor.shape for tensor in top.parameters() if shards.is_readable(tensor)]


def _shapes(model: Model) -> Shapes:
    return {path: list(parameter.tensor.shape) for parameter in model.parameters for path in parameter.paths}
