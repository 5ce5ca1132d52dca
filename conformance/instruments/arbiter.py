"""Matching the ranks' collectives before any is sent.

A mismatch would be silent garbage on gloo and undefined on NCCL. Here each rank waits until all members
of its group have announced the same collective. Once every rank is waiting or done, those that wait never
could go on: that is a hang, known without a time-out.
"""

from collections import Counter

from conformance.core.ids import Grouping
from conformance.instruments.observation import Collective, Traffic, Violation


class Arbiter:
    def __init__(self, grouping: Grouping) -> None:
        self.waiting: dict[int, Collective] = {}
        self._grouping = grouping
        self._done: dict[int, bool] = {}  # whether the rank raised
        self._violations: dict[tuple[int, str], Violation] = {}
        self._stuck: Violation | None = None
        self._counts: Counter[tuple[str, int]] = Counter()
        self._bytes: Counter[tuple[str, int]] = Counter()

    def announce(self, rank: int, collective: Collective) -> list[int]:
        """The ranks that may now go on."""
        if collective.phase != "suite":
            self._counts[collective.phase, rank] += 1
            self._bytes[collective.phase, rank] += collective.bytes
        given = self._grouping.members[self._grouping.locate(rank)[0]]
        if not set(collective.members) <= set(given):
            self._note(
                rank,
                "a collective outside the given group",
                f"rank {rank} issues {collective} among ranks {list(collective.members)}, but its group is {given}",
            )
        if broken := collective.violation:
            self._note(rank, broken.cause, f"rank {rank} issues {collective}, {broken.message}", broken.edition)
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
        """The waiting ranks, once nobody is left who could release them."""
        if not self.waiting or len(self.waiting.keys() | self._done.keys()) < self._grouping.world:
            return []
        # After an exception, that is the first cause, and the waiting only its effect.
        if self._stuck is None and not any(self._done.values()):
            self._stuck = self._explain(min(self.waiting))
        ranks, self.waiting = sorted(self.waiting), {}
        return ranks

    def traffic(self) -> Traffic:
        def busiest(counter: Counter[tuple[str, int]]) -> dict[str, int]:
            ranks = range(self._grouping.world)
            return {phase: max(counter[phase, rank] for rank in ranks) for phase in ("forward", "backward")}

        violations = [violation for _, violation in sorted(self._violations.items())]
        return Traffic(
            (*violations, *([self._stuck] if self._stuck else [])),
            busiest(self._counts),
            busiest(self._bytes),
        )

    def _note(self, rank: int, cause: str, message: str, edition: int = 1) -> None:
        self._violations.setdefault((rank, cause), Violation(cause, message, edition))

    def _difference(self, collective: Collective, member: int) -> str | None:
        theirs = self.waiting.get(member)
        if theirs is None:
            return "number"
        if (theirs.group, theirs.members) != (collective.group, collective.members):
            return "group"
        pairs = zip(collective.signature, theirs.signature, strict=False)
        return next((ours[0] for ours, other in pairs if ours != other), None)

    def _explain(self, rank: int) -> Violation:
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
