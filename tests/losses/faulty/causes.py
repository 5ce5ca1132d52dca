"""Which likely causes are true of which faulty losses. The labels are model-labelled, from each loss's source.

A loss that is not listed has none of the faults that the suite can name, so any cause named for it is false.
"""

TRUE_CAUSES = {}  # by name: a pattern for the causes that are true of it


def _label(pattern, *names):
    TRUE_CAUSES.update(dict.fromkeys(names, pattern))
