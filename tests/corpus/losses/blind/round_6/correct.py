"""The correct twins of this round's faults, which are those of the third round."""

from tests.corpus.losses.blind.round_3.correct import *  # noqa: F403
