"""Rounds of faulty losses that a model wrote from the docs alone, with no sight of the cases or tests.

In each round, ``correct`` has the losses that the faults override.
"""

import importlib
import pkgutil

from conformance import Adapter


def _adapters(module):
    found = vars(importlib.import_module(f"{__name__}.{module}"))
    return {name: value for name, value in found.items() if isinstance(value, Adapter)}


_NAMES = [module.name for module in pkgutil.iter_modules(__path__)]
BASES = {name: _adapters(f"{name}.correct") for name in _NAMES}
ROUNDS = {name: _adapters(f"{name}.faults") for name in _NAMES}

# Why a loss that still passes is no fault that the suite may fail.
ALLOWED = {
    "vocab_softcap_through_sigmoid": "It loses digits of the capped logits that the tolerance allows.",
    "TeacherTemperedBeforeUpcast": "PyTorch's own 16-bit division errs as much. It gets a note, and fails --strict.",
    "TemperatureInLogitsDtype": "The same, for a temperature that is rounded to 16 bits.",
    "IgnoredHiddenStatesReachWeight": "A NaN at an ignored token reaches the weight's gradient in PyTorch too.",
    "offset_from_global_rank": "The batch layout always orders its ranks so, for libraries that make their own groups.",
    "total_reduced_in_input_dtype": "PyTorch's own fp16 mean overflows on the same input.",
    "linear_padding_rows_enter_hidden_gradient": "A NaN in the weight's padding reaches the gradient in PyTorch too.",
    "prompt_candidates_validated": "It refuses repeated candidates at an ignored token, and no loss is given those.",
}
