"""The model that the suite gives a declared step. Its names and weights hold however the step wraps or splits it."""

import weakref

from torch import nn

from . import shards
from .names import plain
from .records import ParameterRecord
from .steps import Copy, Sharded
from .store import Store

_TAG = "_xent_name"  # an attribute of each module, so that a copy of it has it too


class Given:
    """A model as it was built. With ``may_be_copied``, a pipeline's stages may be cut from copies of it."""

    def __init__(self, model: nn.Module, may_be_copied: bool = False) -> None:
        self.model, self.may_be_copied = model, may_be_copied
        self.parameters: dict[str, ParameterRecord] = {}  # by each name
        self._modules = weakref.WeakSet(model.modules())
        self._weights: dict[str, Sharded] = {}
        for path, module in model.named_modules():
            vars(module)[_TAG] = plain(path)
        records: dict[int, ParameterRecord] = {}
        for path, tensor in model.named_parameters(remove_duplicate=False):
            record = records.setdefault(id(tensor), ParameterRecord([], list(tensor.shape), ""))
            record.names.append(plain(path))
            self.parameters[plain(path)] = record

    def owns(self, module: nn.Module) -> bool:
        return module in self._modules

    def name_of(self, module: nn.Module) -> str | None:
        """Return the name that a module had in the model, wherever it is now."""
        return vars(module).get(_TAG) if self.may_be_copied or self.owns(module) else None

    def keep_weights(self, store: Store) -> None:
        for path, tensor in self.model.named_parameters():
            if shards.is_readable(tensor):
                whole = Copy([shards.placed(tensor, store.save(shards.local(tensor)))])
                self._weights[plain(path)] = Sharded(store, list(tensor.shape), [[whole]])

    def weights(self, name: str, shape: list[int]) -> Sharded | None:
        """Return a parameter's kept weights, unless the step has given it another shape."""
        found = self._weights.get(name)
        return found if found and found.shape == shape else None
