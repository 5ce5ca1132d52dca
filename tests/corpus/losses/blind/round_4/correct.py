"""The correct twins of this round, which are those of the third."""

from tests.corpus.losses.blind.round_3.correct import *  # noqa: F403
