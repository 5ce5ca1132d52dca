"""Loading one module of a library without its package. The files that ``conformance init`` writes import from here."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from conformance.core.declaration import Shard
from conformance.core.isolated import import_alone

Context = Callable[[Shard], contextlib.AbstractContextManager[Any]]
ALONE = "its loss module is loaded without the package around it"


def loaded_alone(name: str, stubbed: Sequence[str] = (), within: Context = contextlib.nullcontext) -> Context:
    """Return a value for ``@adapter(context=...)`` that calls ``import_alone`` and then enters ``within(shard)``.

    ``@adapter(setup=...)`` could import the module too, but would need new processes for each process group.
    """

    def context(shard: Shard) -> contextlib.AbstractContextManager[Any]:
        import_alone(name, stubbed)
        return within(shard)

    return context
