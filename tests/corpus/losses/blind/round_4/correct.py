"""The correct twins of this round, which are those of the third."""

from tests.losses.blind.round_3.correct import *  # noqa: F403
