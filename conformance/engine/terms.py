"""Finding the words of ``-k`` that match no case. A typo would otherwise shrink a run silently."""

import re
from collections.abc import Sequence
from dataclasses import replace

from conformance.core import selection
from conformance.core.declaration import DTYPES
from conformance.core.errors import UsageError, suggest
from conformance.core.settings import Settings
from conformance.engine.subject import AnySubject


def unmatched(subjects: Sequence[AnySubject], settings: Settings, wings: Sequence[type[AnySubject]]) -> list[str]:
    """Return a phrase for the report for each word of the ``-k`` filter that is in no case id of these subjects.

    Raises ``UsageError`` if such a word is not negated and no case id of any wing could contain it, as with a typo. A
    word that only other kinds of loss match is no error, so that one filter can serve several kinds.
    """
    words = selection.terms(settings.select or "")
    if not words:
        return []
    everything = replace(settings, select=None)
    own_ids = " ".join(str(problem.id) for subject in subjects for problem in subject.problems(everything))
    missing = [word for word in words if word not in own_ids]
    for word in missing:
        if words[word]:
            _refuse_a_typo(word, {*DTYPES, "w2of4s"}.union(*(wing.case_words() for wing in wings)))
    return [f"-k's {word!r}, which matches no case of this run" for word in missing]


def _refuse_a_typo(word: str, known: set[str]) -> None:
    """Raise unless each part of ``word`` between hyphens occurs in a ``known`` word. Any number matches any other."""
    text = re.sub(r"\d+", "0", " ".join(known))
    for part in word.split("-"):
        if re.sub(r"\d+", "0", part) not in text:
            hint = suggest(part, {piece for name in known for piece in (name, *name.split("_"))})
            raise UsageError(f"-k has the word {word!r}, which selects no case of any loss or trainer{hint}")
