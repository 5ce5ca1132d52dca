"""The correct twins of this round's faults, which are those of round 7."""

from tests.corpus.losses.blind.round_7.correct import *  # noqa: F403
