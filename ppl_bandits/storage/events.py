"""What a ledger records: events, and the entries that those make for decisions."""

from typing import Any, NamedTuple

from ppl_bandits.data.arms import Label

type Id = str | int

# The kinds of event. docs/storage.md lists their bodies.
DECISION, REWARD, EXPIRY = "decision", "reward", "expiry"
ROW, ROWS, DECAY, ARM = "row", "rows", "decay", "arm"
UNSUITED = "unsuited"
WITH_DATA = (DECISION, ROW, ROWS)
BY_ID = (DECISION, REWARD, EXPIRY)


class Event(NamedTuple):
    """Its `body` is plain data. That of an event about a decision begins with the id.

    `row` is not stored. It saves the process that made the event from reading it again.
    """

    kind: str
    body: Any
    row: Any = None


class Entry(NamedTuple):
    """A decision. `request` is JSON text, which is compact and cannot change.

    `number` counts decisions, and `reported` is the time of its reward, if one came.
    """

    id: Id
    number: int
    time: float
    arm: Label
    probability: float
    request: str
    reward: Any = None
    status: str = "waiting"
    reported: float | None = None

    @property
    def length(self) -> int:
        return len(self.request) + len(str(self.id))

    @classmethod
    def of(cls, decision: Event, number: int) -> "Entry":
        id, time, arm, probability, request = decision.body
        return cls(id, number, time, arm, probability, request)

    def after(self, settlement: Event) -> "Entry":
        """One that expires has no reward of its own, so that the default can be changed."""
        if settlement.kind == EXPIRY:
            return Entry(*self[:6], None, "expired")
        _, time, reward = settlement.body
        return Entry(*self[:6], reward, "reported", time)

    def as_made(self) -> "Entry":
        return Entry(*self[:6])


class Lesson(NamedTuple):
    """An event at its `number` in the ledger. One about a decision has the entry as its `body`."""

    number: int
    kind: str
    body: Any
    row: Any = None

    @property
    def subject(self) -> str:
        """A name that all the events about one decision share."""
        return f"decision {self.body.number}" if self.kind in BY_ID else f"event {self.number}"


class Terms(NamedTuple):
    """The agent's arguments of these names."""

    timeout: float | None = None
    default_reward: Any = None
    max_waiting: int = 1_000_000
    max_log: int = 1_000_000
