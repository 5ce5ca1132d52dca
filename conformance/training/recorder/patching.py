"""Putting a function of ours in the place of one of torch's."""

import functools
from typing import Any

import torch


def standing_for(original: Any, ours: Any) -> Any:
    """Return a function that looks like ``original``, and calls ``ours`` with it and its arguments."""

    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        return ours(original, *args, **kwargs)

    return function


def replace(owner: Any, name: str, ours: Any, uncompiled: bool = False) -> Any:
    function = standing_for(getattr(owner, name), ours)
    vars(function).pop("_torchdynamo_orig_callable", None)  # by which torch would look through to a compiled original
    setattr(owner, name, torch._disable_dynamo(function) if uncompiled else function)
    return getattr(owner, name)
