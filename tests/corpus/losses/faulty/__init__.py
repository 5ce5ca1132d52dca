"""Faulty losses. Each overrides a step of a correct one, and names the check that must catch it.

Run one with ``conformance check tests.corpus.losses.faulty:NAME``.
"""

import importlib
import pkgutil

from tests.corpus.losses.faulty.registry import FAULTS

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")
globals().update({name: adapter for name, (adapter, _) in FAULTS.items()})
