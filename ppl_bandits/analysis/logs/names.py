"""What a column's name says about it."""

import re

_PEOPLE = "user|customer|visitor|session|account|client|member|player|patient|person|subscriber"
# As in user, UserID, fullVisitorId and user_pseudo_id. A bare "device" is a kind of device.
_UNIT = re.compile(
    rf"(?:{_PEOPLE}|email|cookie|uid|ip)(?: ?name| address)?"
    rf"|.*(?:{_PEOPLE}|email|cookie|device|anonymous|pseudo|distinct) ?(?:id|uuid|key|hash)"
)


def words_of(name: object) -> str:
    """A column's name as lower-case words, such as "user id" for "UserID"."""
    return " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(name))).lower()


def names_a_unit(name: object) -> bool:
    """Whether it is a name for users' ids. With only a few values it is a feature all the same."""
    return bool(_UNIT.fullmatch(words_of(name)))
