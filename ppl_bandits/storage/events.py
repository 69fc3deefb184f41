"""What a ledger records: events, and the entries that those make for decisions."""

from typing import Any, NamedTuple

from ppl_bandits.data.arms import Label

type Id = str | int
# A decision's id, or for each arm of a slate, that id and the arm.
type Key = Id | tuple[Id, Label]

# The kinds of event. docs/storage.md lists their bodies.
DECISION, REWARD, EXPIRY = "decision", "reward", "expiry"
ROW, ROWS, DECAY, ARM = "row", "rows", "decay", "arm"
UNSUITED = "unsuited"
WITH_DATA = (DECISION, ROW, ROWS)
BY_ID = (DECISION, REWARD, EXPIRY)


class Event(NamedTuple):
    """Its `body` is plain data. That of an event about a decision begins with the id.

    `rows` has one for each entry that it makes or settles, and is not stored. It saves the process
    that made the event from reading them again.
    """

    kind: str
    body: Any
    rows: Any = None

    @property
    def key(self) -> Key:
        """That of the entry which a reward or an expiry settles."""
        is_of_a_slate = len(self.body) > (3 if self.kind == REWARD else 1)
        return (self.body[0], self.body[-1]) if is_of_a_slate else self.body[0]


class Entry(NamedTuple):
    """A decision, or one arm of a slate. `request` is JSON text, which is compact and fixed.

    `number` counts entries, and `reported` is the time of its reward, if one came. Only the
    entries of a slate have a `position`.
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
    position: int | None = None

    @property
    def key(self) -> Key:
        return self.id if self.position is None else (self.id, self.arm)

    @property
    def length(self) -> int:
        """A slate's entries share one request."""
        return (0 if self.position else len(self.request)) + len(str(self.id))

    @classmethod
    def made_by(cls, decision: Event, first: int) -> list["Entry"]:
        """Numbered from `first` on. A slate's event has lists of arms and of probabilities."""
        id, time, arm, probability, request = decision.body
        if type(arm) is not list:
            return [cls(id, first, time, arm, probability, request)]
        return [
            cls(id, first + position, time, *own, request, position=position)
            for position, own in enumerate(zip(arm, probability, strict=True))
        ]

    def rewarded(self, time: float, reward: Any, row: Any) -> Event:
        return Event(REWARD, (self.id, time, reward, *self._arm_in_slate), [row])

    def expired(self) -> Event:
        return Event(EXPIRY, (self.id, *self._arm_in_slate))

    @property
    def _arm_in_slate(self) -> tuple[Label, ...]:
        return () if self.position is None else (self.arm,)

    def after(self, settlement: Event) -> "Entry":
        """One that expires has no reward of its own, so that the default can be changed."""
        if settlement.kind == EXPIRY:
            return Entry(*self[:6], None, "expired", None, self.position)
        time, reward = settlement.body[1:3]
        return Entry(*self[:6], reward, "reported", time, self.position)

    def as_made(self) -> "Entry":
        return Entry(*self[:6], position=self.position)


class Lesson(NamedTuple):
    """An event at its `number` in the ledger. One about a decision has the entry as its `body`.

    The making of a slate gives a lesson for each of its arms, and they all have one number.
    """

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
