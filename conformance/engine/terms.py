"""Words of ``-k`` that match no case. A typo would otherwise shrink a run without a word."""

import functools
import re
from collections.abc import Iterable
from dataclasses import replace

from conformance.core import ids, selection
from conformance.core.declaration import DTYPES, Adapter
from conformance.core.errors import UsageError, suggest
from conformance.core.settings import Settings
from conformance.losses import planning
from conformance.losses.checks import CHECKS
from conformance.losses.decorator import adapter
from conformance.losses.heads import HEADS
from conformance.losses.layouts import LAYOUTS
from conformance.losses.operations import OPERATIONS
from conformance.training.declaration import trainer


def unmatched(adapters: Iterable[Adapter], settings: Settings) -> list[str]:
    """Return a phrase for the report for each word of the ``-k`` filter that is in no case id of these adapters.

    Raises ``UsageError`` if such a word is not negated and no case id of any loss could contain it, as with a typo. A
    word that only other kinds of loss match is no error, so that one filter can serve several kinds.
    """
    if not (words := selection.terms(settings.select or "")):
        return []
    everything = replace(settings, select=None)
    own = " ".join(str(problem.id) for each in adapters for problem in planning.problems(each, everything))
    missing = [word for word in words if word not in own]
    for word in (word for word in missing if words[word]):
        for part in word.split("-"):
            if not any(_unnumbered(part) in _unnumbered(known) for known in _vocabulary()):
                hint = suggest(part, {piece for known in _vocabulary() for piece in (known, *known.split("_"))})
                raise UsageError(f"-k has the word {word!r}, which selects no case of any loss{hint}")
    return [f"-k's {word!r}, which matches no case of this run" for word in missing]


def _unnumbered(word: str) -> str:
    """Replace each run of digits by "0", so that words of case ids compare equal whatever their sizes and indices."""
    return re.sub(r"\d+", "0", word)


@functools.cache
def _vocabulary() -> frozenset[str]:
    """Return the words that case ids are made of: layout prefixes, dtypes, family names and sample numbered words."""
    some_loss = adapter()(lambda logits, target, shard: None)
    some_step = trainer()(lambda model, batch, shard: None)
    families = [each for table in (OPERATIONS, HEADS) for kind in table.values() for each in kind.families]
    families += [each for layout in LAYOUTS.values() for each in layout.families(2)]
    families += [each for check in CHECKS.values() for each in check.families(some_loss)]
    steps = planning.of_any_declaration(some_step, Settings("full", (8,)))
    prefixes = [ids.TRAINER, *(ids.prefix(layout, head) for layout in LAYOUTS for head in HEADS)]
    return frozenset(
        [
            *(each.problem.name for each in families),
            *(each.name for each in steps),
            *prefixes,
            *DTYPES,
            "w2of4s",
            "file_0",
        ]
    )
