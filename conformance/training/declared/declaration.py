"""``conformance.trainer``: declaring a whole training step."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from conformance.core import keywords, registry
from conformance.core.declaration import Declaration, Shard
from conformance.core.errors import DeclarationError

if TYPE_CHECKING:
    import torch

CASE_PREFIX = "trainer"
MESH_DIMS = ("pp", "dp", "sp", "tp")
DTYPES = ("fp32", "bf16")


@dataclass(frozen=True, eq=False, kw_only=True)
class Trainer(Declaration):
    """What ``@trainer`` returns. Calling it calls your ``function``, and each keyword of ``trainer`` is a field."""

    CODE = (*Declaration.CODE, "model", "batch", "reference")

    model: Callable[[int], Any] | None
    batch: Callable[..., Any] | None
    reference: str | Callable[[Any, Any], Any]
    max_norm: float | None

    @property
    def case_prefix(self) -> str:
        return CASE_PREFIX


def trainer(
    *misplaced: object,
    mesh_dims: Iterable[str] = ("dp",),
    supports: Iterable[str] = (),
    model: Callable[[int], Any] | None = None,
    batch: Callable[..., Any] | None = None,
    reference: str | Callable[[Any, Any], Any] = "next_token",
    max_norm: float | None = None,
    dtypes: Iterable["torch.dtype | str"] | None = None,
    devices: Iterable["torch.device | str"] | None = None,
    world_sizes: Iterable[int] | None = None,
    setup: Callable[[Shard], Any] | None = None,
    context: Callable[[Shard], AbstractContextManager[Any]] | None = None,
    env: Mapping[str, str] | None = None,
    cpu_env: Mapping[str, str] | None = None,
    imports: str | Sequence[str] = (),
    note: str | None = None,
    name: str | None = None,
    **unknown: object,
) -> Callable[[Callable[..., Any]], Trainer]:
    """Declare a function ``(model, batch, shard)`` that trains for a step or more, to check its gradients and updates.

    The function gets a fresh model and the whole global batch, the same on every rank. It returns the loss as it would
    be logged, or None. The keywords that are not listed here are those of ``adapter``.

    Args:
        mesh_dims: Which of "dp", "sp", "tp" and "pp" the step can shard. With none, it runs on one rank.
        supports: ``{"accumulation"}`` if the function also takes ``micro_batches``.
        model: ``model(vocab_size)`` builds your own model, whose output is logits or has ``.logits``.
        batch: A function from the suite's batch to your own. It also gets the model if it has a parameter ``model``.
        reference: "next_token" for the mean cross-entropy, a function ``(model, batch)`` that gives the loss in one
            process, or "self" for this same step on one rank with one micro-batch.
        max_norm: The norm to which the step clips its gradient. With it, a clip that does nothing fails too.
        dtypes: ``{"bf16"}`` if the step always computes or reduces in 16 bits. By default it runs in fp32 and bf16.
    """
    if misplaced:
        raise DeclarationError('trainer takes keywords only, in parentheses: @conformance.trainer(mesh_dims={"dp"})')
    keywords.refuse_unknown(trainer, unknown)
    for keyword, hook, takes in (("model", model, "vocab_size"), ("batch", batch, "batch")):
        is_a_model = hasattr(hook, "named_parameters") and not isinstance(hook, type)
        if hook is not None and (is_a_model or not callable(hook)):
            raise DeclarationError(f"{keyword} must be a function {keyword}({takes}), got a {type(hook).__name__}")
    if not callable(reference):
        keywords.one_of("reference", reference, ("next_token", "self"))
    if max_norm is not None and (type(max_norm) not in (int, float) or not 0 < max_norm < math.inf):
        raise DeclarationError(f"max_norm must be a positive number, or None if it is not known, got {max_norm!r}")
    dims = frozenset(keywords.some_of("mesh_dims", mesh_dims, MESH_DIMS, may_be_empty=True))
    features = frozenset(keywords.some_of("supports", supports, ("accumulation",), may_be_empty=True))
    if reference == "self" and not dims and not features:
        raise DeclarationError(
            "reference='self' compares a split step with an unsplit one, so it needs mesh_dims or "
            "supports={'accumulation'}"
        )
    fields = keywords.shared(
        known_dtypes=DTYPES, dtypes=dtypes, devices=devices, world_sizes=world_sizes if dims else [1], setup=setup,
        context=context, env=env, cpu_env=cpu_env, imports=imports, note=note, name=name,
    )  # fmt: skip
    fields |= {"supports": features, "mesh_dims": dims, "model": model, "batch": batch, "reference": reference}
    fields["max_norm"] = max_norm

    def declare(function: Callable[..., Any]) -> Trainer:
        declared = Trainer(function=function, name=keywords.name_of(function, name, "trainer"), **fields)
        keywords.check_call(declared, ["model", "batch", "shard"], ["micro_batches"] if features else [])
        registry.announce(declared)
        return declared

    return declare
