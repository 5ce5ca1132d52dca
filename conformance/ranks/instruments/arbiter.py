"""Matching the ranks' collectives before any is sent.

A mismatch would be silent garbage on gloo and undefined on NCCL. So each rank waits until all members of its group have
announced the same collective. Once every rank is either waiting or done, nothing can release the waiting ones, so the
hang is detected without a time-out.
"""

from collections import Counter
from dataclasses import replace

from conformance.core.ids import Grouping
from conformance.ranks.instruments.observation import IN_THE_STEP, Collective, Traffic, Violation


class Arbiter:
    """The main process's record of the collectives in one call on all ranks. It decides when each rank may go on."""

    def __init__(self, grouping: Grouping) -> None:
        self.waiting: dict[int, Collective] = {}
        self._grouping = grouping
        self._done: dict[int, bool] = {}  # whether the rank raised
        self._violations: dict[tuple[int, str], Violation] = {}
        self._stuck: Violation | None = None
        self._counts: Counter[tuple[str, int]] = Counter()
        self._bytes: Counter[tuple[str, int]] = Counter()

    def announce(self, rank: int, collective: Collective) -> list[int]:
        """Record that ``rank`` is about to issue ``collective``, and return the ranks that may now go on."""
        if collective.phase != "suite":
            self._counts[collective.phase, rank] += 1
            self._bytes[collective.phase, rank] += collective.bytes
        given = self._grouping.members[self._grouping.locate(rank)[0]]
        if not set(collective.members) <= set(given):
            message = (
                f"rank {rank} issues {collective} among ranks {list(collective.members)}, but its group is {given}"
            )
            self._note(rank, Violation("a collective outside the given group", message))
        if broken := collective.violation:
            self._note(rank, replace(broken, message=f"rank {rank} issues {collective}, {broken.message}"))
        if collective.paired:
            return [rank]
        self.waiting[rank] = collective
        if any(self._difference(collective, member) for member in collective.members):
            return []
        for member in collective.members:
            del self.waiting[member]
        return list(collective.members)

    def finish(self, rank: int, raised: bool) -> None:
        self._done[rank] = raised

    def stranded(self) -> list[int]:
        """Return the waiting ranks and forget them, if no rank is left running to release them; else return []."""
        if not self.waiting or len(self.waiting.keys() | self._done.keys()) < self._grouping.world:
            return []
        # If a rank has raised, its exception is the root cause, so the waiting is not reported as a violation.
        if self._stuck is None and not any(self._done.values()):
            self._stuck = self._explain(min(self.waiting))
        ranks, self.waiting = sorted(self.waiting), {}
        return ranks

    def traffic(self) -> Traffic:
        """Return the violations, and the largest number of collectives and of bytes that any rank sent per phase."""

        def busiest(counter: Counter[tuple[str, int]]) -> dict[str, int]:
            ranks = range(self._grouping.world)
            return {
                phase: max(counter[phase, rank] for rank in ranks) for phase in ("forward", "backward", IN_THE_STEP)
            }

        violations = [violation for _, violation in sorted(self._violations.items())]
        return Traffic(
            (*violations, *([self._stuck] if self._stuck else [])),
            busiest(self._counts),
            busiest(self._bytes),
        )

    def _note(self, rank: int, violation: Violation) -> None:
        self._violations.setdefault((rank, violation.cause), violation)

    def _difference(self, collective: Collective, member: int) -> str | None:
        """Name what differs between ``collective`` and the one that ``member`` waits in, or return None if they match.

        The name is "number" if ``member`` is in no collective, "group", or a key of the signature such as "dtype".
        """
        theirs = self.waiting.get(member)
        if theirs is None:
            return "number"
        if (theirs.group, theirs.members) != (collective.group, collective.members):
            return "group"
        pairs = zip(collective.signature, theirs.signature, strict=False)
        return next((ours[0] for ours, other in pairs if ours != other), None)

    def _explain(self, rank: int) -> Violation:
        """Describe why the collective that ``rank`` waits in can never finish."""
        ours = self.waiting[rank]
        member, what = next((m, found) for m in ours.members if (found := self._difference(ours, m)))
        theirs = self.waiting.get(member)
        if theirs is None:
            message = f"rank {rank} issues {ours}, but rank {member} has finished without it"
            return Violation("a collective that only some ranks issue", message)
        where = [f" among ranks {list(c.members)}" if what == "group" else "" for c in (ours, theirs)]
        return Violation(
            f"collectives that differ in {what}",
            f"the collectives differ in {what}\nrank {rank}: {ours}{where[0]}\nrank {member}: {theirs}{where[1]}",
        )
