"""How long to wait for an implementation, and when to stop trying."""

from collections import Counter

from conformance.instruments.observation import Lost, LostKind

WARM_UP_TIMEOUTS = 4
INTERPRETED_TIMEOUTS = 5
HANGS_IN_A_ROW = 3
CRASHES_IN_A_ROW = 10
HANGS_PER_WORLD = 8


def import_timeout(timeout: float) -> float:
    """For importing a library, which on a busy machine takes seconds however quick its loss is."""
    return max(10, (1 + WARM_UP_TIMEOUTS) * timeout)


class Timeouts:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._warm_up: float | None = None  # the slowest first call so far
        self._in_a_row: Counter[str] = Counter()
        self._hangs: Counter[int] = Counter()
        self._given_up: dict[int, str] = {}

    def allowed(self, first_call: bool) -> float:
        """New ranks may compile kernels. Until a first call has been timed, allow it several time-outs."""
        if not first_call:
            return self._timeout
        return self._timeout + (WARM_UP_TIMEOUTS * self._timeout if self._warm_up is None else 2 * self._warm_up)

    def first_call_took(self, seconds: float, lost: Lost | None) -> None:
        if lost is None or lost.kind == "hang":
            self._warm_up = max(self._warm_up or 0, 0 if lost else seconds)

    def record(self, world: int, kind: LostKind | None) -> None:
        """Count a case that lost its ranks in this way, or none."""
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
        return self._given_up.get(world)
