"""The correct twins of this round, which are those of round 3."""

from tests.corpus.losses.blind.round_3.correct import *  # noqa: F403
