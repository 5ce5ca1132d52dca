"""Reading from the call stack who is calling the loss, where its arguments cannot tell.

A model's call looks the same from a transformers ``Trainer`` as from a user's own loop, but only the first scales the
loss afterwards.
"""

import inspect
from functools import partial
from typing import Any

from impls.kernels import torch_internals


@torch_internals.run_while_tracing
def trainer_name() -> str:
    """Return the class name of the calling ``Trainer``, such as "DPOTrainer", or "" if there is none."""
    trainer = _trainer()
    return "" if trainer is None else type(trainer).__name__


@torch_internals.run_while_tracing
def trainer_smooths_labels() -> bool:
    """Return whether the model is called for a ``Trainer``'s own loss with ``label_smoothing_factor``."""
    return getattr(_trainer("compute_loss"), "label_smoother", None) is not None


def stepping_trainer() -> Any:
    """Return the ``Trainer`` whose ``training_step`` is calling, or None."""
    return _trainer("training_step")


def _trainer(method: str | None = None) -> Any:
    """Return the innermost ``Trainer`` that is running ``method``, or by default any of its base class's methods."""
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        is_trainers = frame.f_globals.get("__name__") == "transformers.trainer" and code.co_varnames[:1] == ("self",)
        if is_trainers and method in (None, code.co_name):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


@torch_internals.run_while_tracing
def is_a_model_with_a_partial() -> bool:
    """Return whether the nearest caller outside torch and this package is a model whose loss is a ``partial``."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("torch.", "impls.")):
        frame = frame.f_back
    if frame is None or frame.f_code.co_name != "forward":  # reading a frame's locals keeps their tensors alive
        return False
    caller = frame.f_locals.get("self")
    return hasattr(caller, "get_output_embeddings") and isinstance(getattr(caller, "loss_function", None), partial)
