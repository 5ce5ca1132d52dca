"""Mark some of a test's parameters as slow, so that plain ``pytest`` runs a sample and ``.ci/run`` all of them."""

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_but(names, always):
    assert set(always) <= set(names)
    return [name if name in always else slow(name) for name in names]


def slow_after(count, rows):
    """The first ``count`` rows always run. Each row is a tuple of parameters."""
    return [row if index < count else slow(*row) for index, row in enumerate(rows)]
