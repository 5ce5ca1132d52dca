"""Plain ``pytest`` here runs the project's tests and the suite on ``impls``, at level quick on two ranks."""

import pytest

pytest_plugins = ["conformance.plugin"]


def pytest_configure(config: pytest.Config) -> None:
    config.option.xent_level = config.option.xent_level or "quick"
    config.option.xent_world_sizes = config.option.xent_world_sizes or "2"
