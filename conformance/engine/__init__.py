"""Plan, run, judge, then decide whether enough was checked: for the command, pytest and Python alike."""

from conformance.engine.execution import Engine, run
from conformance.engine.preparation import Plan, plan, resolve

__all__ = ["Engine", "Plan", "plan", "resolve", "run"]
