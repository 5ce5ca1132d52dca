"""How long to wait for the implementation under test, and after how many hangs or crashes to stop testing it."""

from collections import Counter

from conformance.ranks.instruments.observation import Lost, LostKind

WARM_UP_TIMEOUTS = 4
INTERPRETED_TIMEOUTS = 5
HANGS_IN_A_ROW = 3
CRASHES_IN_A_ROW = 10
HANGS_PER_WORLD = 8


def import_timeout(timeout: float) -> float:
    """Return the seconds allowed for importing a library, which is slow on a busy machine however fast the loss is."""
    return max(10, (1 + WARM_UP_TIMEOUTS) * timeout)


class Timeouts:
    """The time-outs of one implementation, and its count of hangs and crashes at each world size."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._warm_up: float | None = None  # the slowest first call so far
        self._in_a_row: Counter[str] = Counter()
        self._hangs: Counter[int] = Counter()
        self._given_up: dict[int, str] = {}

    def allowed(self, first_call: bool) -> float:
        """Return the seconds allowed for one task on the ranks.

        The first call on new ranks may compile kernels, so it gets extra time: twice the slowest first call so far, or
        ``WARM_UP_TIMEOUTS`` more time-outs if none has been timed.
        """
        if not first_call:
            return self._timeout
        return self._timeout + (WARM_UP_TIMEOUTS * self._timeout if self._warm_up is None else 2 * self._warm_up)

    def first_call_took(self, seconds: float, lost: Lost | None) -> None:
        """Record the duration of a first call on new ranks. A hang counts as 0 seconds, and a crash is not counted."""
        if lost is None or lost.kind == "hang":
            self._warm_up = max(self._warm_up or 0, 0 if lost else seconds)

    def record(self, world: int, kind: LostKind | None) -> None:
        """Record a case's hang or crash (None if it had neither), and give up on this world size after too many."""
        if kind is None:
            self._in_a_row.clear()
            return
        # The count carries over to the next world size, which thus gets one try.
        self._in_a_row[kind] += 1
        self._hangs[world] += kind == "hang"
        if self._in_a_row["hang"] >= HANGS_IN_A_ROW or self._hangs[world] >= HANGS_PER_WORLD:
            self._given_up[world] = "not run, after repeated hangs"
        elif self._in_a_row["crash"] + self._in_a_row["device assert"] >= CRASHES_IN_A_ROW:
            self._given_up[world] = "not run, after repeated crashes"

    def given_up(self, world: int) -> str | None:
        """Return why no more cases are run at this world size, or None if they still are."""
        return self._given_up.get(world)
